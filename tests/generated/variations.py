"""Small changes to a graph, which turn each pattern that a pass fuses into a near miss.

They know no pattern, so they reach those of new passes too. A change may make the graph invalid: ONNX Runtime
decides. Growing a graph costs a session for each node, and changing one costs none.
"""

import copy
import functools
import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from generated.growing import Unfit, declare

BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Where", "PRelu", "Equal", "Less", "Greater"}
SIBLINGS = [
    ["Add", "Sub", "Mul"],
    ["Sigmoid", "Tanh", "Erf", "HardSigmoid", "HardSwish", "Relu", "Gelu", "Softsign"],
    ["ReduceMean", "ReduceSum", "ReduceMax"],
    ["Softmax", "LogSoftmax"],
    ["GlobalAveragePool", "GlobalMaxPool"],
]
FLAGS = {
    "keepdims",
    "transA",
    "transB",
    "is_causal",
    "interleaved",
    "exclusive",
    "reverse",
    "count_include_pad",
}


def reads_of(node):
    """With what its bodies read."""
    inner = [
        name for each in node.attribute if each.HasField("g") for n in each.g.node for name in reads_of(n)
    ]
    return [name for name in (*node.input, *inner) if name]


class Draft:
    """A graph that is being changed. `seen` has an example of each value, from before the changes."""

    def __init__(self, case, seed):
        self.random = random.Random(seed)
        self.model, self.feeds = case.model, dict(case.feeds)
        self.nodes = list(onnx.GraphProto(node=case.model.graph.node).node)
        self.constants = {each.name: each for each in self.model.graph.initializer}
        self.outputs = [each.name for each in case.outputs]
        self.seen = case.values.copy()
        self.count = 0

    @functools.cached_property
    def numbers(self):
        return np.random.default_rng(self.random.getrandbits(32))

    def choose(self, items):
        if not (items := list(items)):
            raise Unfit
        return self.random.choice(items)

    def name(self, example=None):
        self.count += 1
        name = f"w{self.count}"
        if example is not None:
            self.seen[name] = example
        return name

    def constant(self, array):
        name = self.name(np.asarray(array))
        self.constants[name] = numpy_helper.from_array(self.seen[name], name)
        return name

    def input(self, array):
        name = self.name(np.asarray(array))
        self.feeds[name] = self.seen[name]
        return name

    def like(self, old, array):
        """A constant if `old` is one, and else an input."""
        return self.constant(array) if old in self.constants else self.input(array)

    def is_given(self, name):
        return name in self.constants or name in self.feeds

    def is_float(self, name):
        return name in self.seen and self.seen[name].dtype.kind == "f"

    def operand(self, fits):
        """A node, and the position of an input of it."""
        return self.choose(
            (node, i) for node in self.nodes for i, name in enumerate(node.input) if name and fits(node, name)
        )

    def results(self):
        return [name for node in self.nodes for name in node.output if name in self.seen]

    def finish(self):
        """The model and its feeds."""
        style = self.random.choice(["fixed", "symbolic", "unknown"])
        read = {name for node in self.nodes for name in reads_of(node)}
        feeds = {name: array for name, array in self.feeds.items() if name in read}
        inputs = [
            declare(name, array, {"fixed": array.shape, "symbolic": [None] * array.ndim}.get(style))
            for name, array in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(self.outputs)]
        constants = [tensor for name, tensor in self.constants.items() if name in read]
        model = onnx.ModelProto(ir_version=self.model.ir_version, opset_import=self.model.opset_import)
        model.graph.name = "varied"
        for listed, items in [
            (model.graph.node, self.nodes),
            (model.graph.input, inputs),
            (model.graph.output, outputs),
            (model.graph.initializer, constants),
        ]:
            listed.extend(items)
        return model, feeds


def show_an_intermediate(d):
    d.outputs.append(d.choose(name for name in d.results() if name not in d.outputs))


def hide_the_intermediates(d):
    """So that the patterns which an output had spoilt are whole."""
    read = {name for node in d.nodes for name in reads_of(node)}
    if not (last := [name for name in d.outputs if name not in read]):
        raise Unfit
    d.outputs = last


def read_an_intermediate_again(d):
    x, y = d.choose(d.results()), d.name()
    op = d.choose(["Transpose", "Flatten", "Abs", "Neg"] if d.is_float(x) else ["Transpose", "Flatten"])
    d.nodes.append(helper.make_node(op, [x], [y], **({"axis": 0} if op == "Flatten" else {})))
    d.outputs.append(y)


def use_another_axis(d):
    def has_axes(node):
        listed = node.op_type.startswith("Reduce") and len(node.input) > 1
        return listed or any(each.name in ("axis", "perm") for each in node.attribute)

    node = d.choose(each for each in d.nodes if has_axes(each) and each.input[0] in d.seen)
    rank = d.seen[node.input[0]].ndim
    axes = d.random.sample(range(rank), rank)
    if not axes:
        raise Unfit
    if node.op_type.startswith("Reduce"):
        node.input[1] = d.constant(np.int64(axes[: d.random.randint(1, rank)]))
    for attribute in node.attribute:
        if attribute.name == "perm":
            attribute.ints[:] = axes
        elif attribute.name == "axis":
            attribute.i = axes[0] - d.choose([0, rank])


def flip_a_flag(d):
    flag = d.choose(each for node in d.nodes for each in node.attribute if each.name in FLAGS)
    flag.i = 1 - flag.i


def broadcast_another_way(d):
    node, i = d.operand(
        lambda node, name: node.op_type in BROADCASTING and d.is_given(name) and node.output[0] in d.seen
    )
    old, result = d.seen[node.input[i]], d.seen[node.output[0]].shape
    shape = [d.choose([size, 1]) for size in result]
    if result and d.random.random() < 0.5:  # a vector along one axis
        axis = d.random.randrange(len(result))
        shape = [result[axis], *[1] * (len(result) - axis - 1)]
    if d.random.random() < 0.2:  # it enlarges the result
        shape = [d.choose([1, 2]), *[1] * (len(result) - len(shape)), *shape]
    if not old.size:
        raise Unfit
    node.input[i] = d.like(node.input[i], np.resize(old, shape))


def share_a_weight(d):
    """Another node reads it: one that has its like, or a new one that sees it turned round."""
    node, i = d.operand(lambda _, name: name in d.constants and d.seen[name].size > 1)
    weight = d.seen[node.input[i]]
    alike = [
        name
        for name in d.constants
        if (d.seen[name].shape, d.seen[name].dtype) == (weight.shape, weight.dtype)
    ]
    if weight.dtype.kind == "f" and len(alike) > 1 and d.random.random() < 0.5:
        node.input[i] = d.choose(name for name in alike if name != node.input[i])
        return
    turned, y = d.name(), d.name()
    d.nodes.append(helper.make_node("Transpose", [node.input[i]], [turned]))
    if weight.dtype.kind == "f" and weight.ndim == 2:
        x = d.input((d.numbers.integers(-8, 9, (2, weight.shape[1])) / 8).astype(weight.dtype))
        d.nodes.append(helper.make_node("MatMul", [x, turned], [y]))
    d.outputs.append(y if weight.dtype.kind == "f" and weight.ndim == 2 else turned)


def repeat_a_layer(d):
    """A second node has the same weights and other data, so that nothing may be folded into them in place."""
    node = d.choose(
        each
        for each in d.nodes
        if set(each.input[1:]) & d.constants.keys() and each.input[0] in d.seen and each.op_type != "Loop"
    )
    twin, data = copy.deepcopy(node), d.seen[node.input[0]]
    twin.input[0] = d.input(d.numbers.permutation(data.flatten()).reshape(data.shape))
    twin.output[:] = [d.name() for _ in node.output]
    d.nodes.append(twin)
    d.outputs += twin.output


def exchange_constant_and_input(d):
    node, i = d.operand(lambda _, name: d.is_given(name))
    name = node.input[i]
    node.input[i] = d.input(d.seen[name]) if name in d.constants else d.constant(d.seen[name])


def change_a_number(d):
    node, i = d.operand(
        lambda node, name: node.op_type in BROADCASTING and name in d.constants and d.is_float(name)
    )
    old = d.seen[node.input[i]]
    factor = d.choose([-1, 2, 0.5] if node.op_type in ("Div", "Pow") else [-1, 2, 0.5, 0, 1.25])
    with np.errstate(all="ignore"):
        node.input[i] = d.constant(
            np.ones_like(old) if d.random.random() < 0.2 else old * old.dtype.type(factor)
        )


def swap_operands(d):
    node = d.choose(
        each for each in d.nodes if each.op_type in ("Add", "Sub", "Mul", "MatMul", "Where", "Concat")
    )
    node.input[-2:] = node.input[-2:][::-1]


def use_a_sibling(d):
    node, family = d.choose((node, each) for node in d.nodes for each in SIBLINGS if node.op_type in each)
    node.op_type = d.choose(op for op in family if op != node.op_type)


def read_another_value(d):
    """Of the same type and shape, as when a gate is computed from another tensor than it multiplies."""
    node, i = d.operand(
        lambda node, name: d.is_float(name) and name not in d.constants and node.op_type != "Div"
    )
    old = d.seen[node.input[i]]
    position = next(k for k, each in enumerate(d.nodes) if each is node)
    earlier = [*d.feeds, *(name for each in d.nodes[:position] for name in each.output)]
    node.input[i] = d.choose(
        name
        for name in earlier
        if name in d.seen
        and name != node.input[i]
        and (d.seen[name].shape, d.seen[name].dtype) == (old.shape, old.dtype)
    )


def spoil_an_element(d):
    """A fused kernel must pass a NaN or an infinity on to just the results that its nodes would."""
    node, i = d.operand(lambda _, name: name in d.feeds and d.is_float(name) and d.seen[name].size > 4)
    array = d.seen[node.input[i]].copy()
    array.flat[d.random.randrange(array.size)] = d.choose([np.nan, np.nan, np.inf, -np.inf])
    d.feeds[node.input[i]] = d.seen[node.input[i]] = array


NEAR_MISSES = [
    *(show_an_intermediate, hide_the_intermediates, hide_the_intermediates, read_an_intermediate_again),
    *(
        use_another_axis,
        flip_a_flag,
        broadcast_another_way,
        broadcast_another_way,
        share_a_weight,
        repeat_a_layer,
    ),
    *(exchange_constant_and_input, change_a_number, swap_operands, use_a_sibling, read_another_value),
    spoil_an_element,
]


def resized_feeds(feeds, chance):
    """Every axis of one size gets another. The feeds may no longer fit the graph."""
    old = chance.choice([size for array in feeds.values() for size in array.shape] or [0])
    new = chance.choice([old + 1, max(old - 1, 0), 1, min(2 * old + 3, old + 40)])
    first_only = chance.random() < 0.5

    def shape_of(array):
        at = array.shape.index(old) if old in array.shape else -1
        return [
            new if size == old and (i == at or not first_only) else size for i, size in enumerate(array.shape)
        ]

    return {name: np.resize(array, shape_of(array)) for name, array in feeds.items()}
