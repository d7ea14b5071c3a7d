"""Changes that move a run of a graph's nodes into the body of an If, a Loop or a Scan.

The run may begin or end inside a pattern, and may hold control flow already.
"""

import copy

import numpy as np
from onnx import TensorProto, helper

from generated.growing import Unfit
from generated.variations import reads_of


def rename(nodes, names):
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                rename(attribute.g.node, names)
                for each in (*attribute.g.input, *attribute.g.output, *attribute.g.initializer):
                    each.name = names.get(each.name, each.name)


class Run:
    """Consecutive nodes, and those of their results that something else needs."""

    def __init__(self, d):
        self.d = d
        self.begin = d.random.randrange(len(d.nodes))
        self.end = d.random.randint(self.begin + 1, len(d.nodes))
        self.nodes = d.nodes[self.begin : self.end]
        self.defined = [name for node in self.nodes for name in node.output if name]
        needed = {*d.outputs, *(name for node in d.nodes[self.end :] for name in reads_of(node))}
        self.results = [name for name in self.defined if name in needed]
        if not self.results:
            raise Unfit
        read = dict.fromkeys(name for node in self.nodes for name in node.input)
        self.data = [name for name in read if d.is_float(name) and name not in (*self.defined, *d.constants)]

    def copy(self, replaced=()):
        """The nodes and their results under new names."""
        names = {name: self.d.name() for name in self.defined} | dict(replaced)
        nodes = copy.deepcopy(self.nodes)
        rename(nodes, names)
        return nodes, [names[name] for name in self.results]

    def become(self, *nodes):
        self.d.nodes[self.begin : self.end] = nodes


def body(nodes, inputs, outputs):
    return helper.make_graph(
        nodes, "body", inputs, [helper.make_empty_tensor_value_info(name) for name in outputs]
    )


def typed_like(name, example):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), None)


def rows_of(d, stacks, results, steps):
    """Nodes that give each result as one row of its stack."""
    row = d.constant(np.int64(d.random.randrange(-steps, steps)))
    return [
        helper.make_node("Gather", [stack, row], [name]) for stack, name in zip(stacks, results, strict=True)
    ]


def into_a_branch(d):
    """The other branch negates what the nodes read."""
    run = Run(d)
    x, negated = d.choose(run.data), d.name()
    taken, taken_results = run.copy()
    other, other_results = run.copy({x: negated})
    branches = [
        body(taken, [], taken_results),
        body([helper.make_node("Neg", [x], [negated]), *other], [], other_results),
    ]
    flag = d.choose([True, False])
    then_branch, else_branch = branches if flag else branches[::-1]
    condition = d.choose([d.input, d.constant])(np.array(flag))
    run.become(
        helper.make_node("If", [condition], run.results, then_branch=then_branch, else_branch=else_branch)
    )


def into_a_loop(d):
    """A state is one of the values that the nodes read, and changes sign at each step."""
    run = Run(d)
    x, steps = d.choose(run.data), d.choose([1, 3, 3, 5])
    step, going, still_going, state, next_state, last = (d.name() for _ in range(6))
    nodes, results = run.copy({x: state})
    nodes += [
        helper.make_node("Neg", [state], [next_state]),
        helper.make_node("Identity", [going], [still_going]),
    ]
    inputs = [
        helper.make_tensor_value_info(step, TensorProto.INT64, []),
        helper.make_tensor_value_info(going, TensorProto.BOOL, []),
        typed_like(state, d.seen[x]),
    ]
    stacks = [d.name() for _ in results]
    operands = [d.constant(np.int64(steps)), d.constant(np.array(True)), x]
    loop = helper.make_node(
        "Loop", operands, [last, *stacks], body=body(nodes, inputs, [still_going, next_state, *results])
    )
    row = d.constant(
        np.int64(2 * d.random.randrange(steps // 2 + 1))
    )  # a step in which the state is x itself
    run.become(
        loop,
        *(helper.make_node("Gather", [s, row], [name]) for s, name in zip(stacks, run.results, strict=True)),
    )


def into_a_scan(d):
    """Each step reads its own copy of a value."""
    run = Run(d)
    x, steps = d.choose(run.data), d.choose([2, 3, 4])
    lifted, copies, row = (d.name() for _ in range(3))
    nodes, results = run.copy({x: row})
    stacks, backwards = [d.name() for _ in results], d.random.randint(0, 1)
    scan_body = body(nodes, [typed_like(row, d.seen[x])], results)
    run.become(
        helper.make_node("Unsqueeze", [x, d.constant(np.int64([0]))], [lifted]),
        helper.make_node("Concat", [lifted] * steps, [copies], axis=0),
        helper.make_node(
            "Scan", [copies], stacks, body=scan_body, num_scan_inputs=1, scan_input_directions=[backwards]
        ),
        *rows_of(d, stacks, run.results, steps),
    )


CONTROL_FLOW = [into_a_branch, into_a_loop, into_a_scan]
