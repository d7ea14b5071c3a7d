"""A random graph that grows node by node, and is valid and well conditioned at every step.

ONNX Runtime evaluates each node as it is added, which gives later nodes real shapes and values to fit.
It also evaluates two shadows of the graph, with rounding errors of opposite signs. A node whose shadows
stray is left out, so that a difference from the provider is more than amplified rounding.
"""

import functools
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from harness import open_reference, session_options

OPSET = 23
FLOATS = (np.float32, np.float16)
WIDE = (np.float32, np.float16, np.int64, np.int32)
NUMBERS = (*WIDE, np.int8, np.uint8)
ANY = (*NUMBERS, np.bool_)
# Odd sizes, and those just past a vector or a tile.
SIZES = (1, 2, 3, 4, 1, 2, 3, 5, 6, 7, 8, 9, 16, 17, 33, 65, 0)
MAX_RANK = 7
MAX_INPUT, MAX_OUTPUT = 6000, 40000  # elements
MAX_MAGNITUDE = 2**14  # below fp16's limit, and far from int32's
# Relative to the largest element, or to 1.
ROUNDING = {np.float64: 1e-15, np.float32: 3e-7, np.float16: 1e-3}
TOLERANCE = {np.float64: 1e-12, np.float32: 1e-4, np.float16: 3e-2}


class Unfit(Exception):
    """The move cannot go on. The nodes that it added so far stay."""


@dataclass(eq=False)
class Tensor:
    name: str
    array: np.ndarray
    shadows: tuple[np.ndarray, np.ndarray]
    tolerance: float = 0

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim

    @property
    def dtype(self):
        return self.array.dtype.type

    @property
    def is_rounded(self):
        return (self.shadows[0] != self.array).any()


def scale_of(array):
    return float(np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=1))


def are_near(actual, expected, tolerance):
    if expected.dtype.kind != "f":
        return actual == expected
    return np.isclose(actual, expected, rtol=0, atol=tolerance * scale_of(expected), equal_nan=True)


def is_near(actual, expected, tolerance):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind != "f" or actual.tobytes() == expected.tobytes():
        return actual.tobytes() == expected.tobytes()
    with np.errstate(all="ignore"):
        if np.abs(actual - expected).max() <= tolerance:  # the usual case, and much quicker
            return True
    return are_near(actual, expected, tolerance).all()


def declare(name, array, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def model_of(nodes, inputs, outputs, constants):
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "generated", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=opsets, ir_version=11)


class OneNode:
    """A node on ONNX Runtime. Operands of a type that it cannot be fed, such as int4, are constants."""

    def __init__(self, node, operands):
        self.constants = {name: array for name, array in operands.items() if array.dtype.kind == "V"}
        needs_shapes = node.op_type == "MatMulNBits"  # its schema demands the bias's
        inputs = [
            declare(name, array, array.shape if needs_shapes else None)
            for name, array in operands.items()
            if name not in self.constants
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
        self.model = model_of([node], inputs, outputs, self.constants)
        self.session = open_reference(self.model, session_options(optimize=False, threads=1))

    def run(self, _, operands):
        return self.session.run(None, {name: x for name, x in operands.items() if name not in self.constants})


class Graph:
    def __init__(self):
        self.reseed(0)
        self.nodes, self.feeds, self.constants = [], {}, {}
        self.pool = []  # inputs and results that later nodes may read
        self.results = []
        self.count = 0
        self.limit = MAX_MAGNITUDE  # for the results of the node that is being added

    def reseed(self, *key):
        self.random = np.random.default_rng(key)

    def integer(self, low, high):
        return low + int(self.random.random() * (high - low + 1))

    def one_of(self, *choices):
        return choices[self.integer(0, len(choices) - 1)]

    def sometimes(self, one_in=2):
        return self.integer(1, one_in) == one_in

    def axis(self, rank):
        return self.integer(-rank, rank - 1)

    def axes(self, rank, least=0):
        chosen = self.random.permutation(rank).tolist()[: self.integer(least, rank)]
        return [axis - self.one_of(0, rank) for axis in chosen]

    def size(self, empty=False):
        return self.one_of(*(SIZES if empty else SIZES[:-1]))

    def shape(self, rank, empty=False):
        shape = [self.size(empty) for _ in range(rank)]
        while np.prod([max(size, 1) for size in shape]) > MAX_INPUT:
            shape[shape.index(max(shape))] //= 2
        return tuple(shape)

    def broadcastable(self, shape):
        """A shape that broadcasts to `shape`."""
        if not self.sometimes():
            return shape
        return tuple(self.one_of(size, 1) for size in shape[self.integer(0, len(shape)) :])

    def numbers(self, shape, dtype, special=False):
        """Floats are eighths, so that ties occur."""
        if np.prod(shape) > MAX_OUTPUT:
            raise Unfit
        if dtype not in FLOATS:
            low, high = {np.bool_: (0, 2), np.uint8: (0, 20)}.get(dtype, (-9, 10))
            return np.asarray(self.random.integers(low, high, shape), dtype)
        array = np.asarray(self.random.integers(-16, 17, shape) / 8, dtype)
        if special and array.size:
            array.flat[self.random.integers(0, array.size, 3)] = [np.nan, np.inf, -np.inf]
        return array

    def _named(self, array, shadows=None, tolerance=0):
        self.count += 1
        return Tensor(f"v{self.count}", array, shadows or (array, array), tolerance)

    def constant(self, value, dtype=None):
        tensor = self._named(np.asarray(value, dtype))
        self.constants[tensor.name] = tensor.array
        return tensor

    def input(self, array):
        tensor = self._named(np.asarray(array))
        self.feeds[tensor.name] = tensor.array
        self.pool.append(tensor)
        return tensor

    def given(self, array):
        return self.input(array) if self.sometimes() else self.constant(array)

    def weight(self, shape, dtype):
        """Mostly a constant."""
        array = self.numbers(shape, dtype)
        array = np.asarray(array / 4, dtype) if dtype in FLOATS else array
        return self.input(array) if self.sometimes(6) else self.constant(array)

    def _earlier(self, fits, special):
        found = [
            each for each in reversed(self.pool) if fits(each) and (special or np.isfinite(each.array).all())
        ]
        return (self.one_of(*found) if self.sometimes(3) else found[0]) if found else None

    def tensor(self, dtypes=FLOATS, ranks=(0, MAX_RANK), *, special=False, empty=True):
        """Mostly the latest tensor that fits. With `special`, it may hold NaN and infinity."""

        def fits(each):
            return each.dtype in dtypes and ranks[0] <= each.rank <= ranks[1] and (empty or each.array.size)

        if earlier := self._earlier(fits, special):
            return earlier
        dtype = self.one_of(*dtypes) if self.sometimes() else dtypes[0]
        shape = self.shape(self.integer(*ranks), empty)
        return self.input(self.numbers(shape, dtype, special and dtype is np.float32 and self.sometimes(4)))

    def like(self, shape, dtype, *, special=False):
        """An earlier tensor, an input or a constant."""
        earlier = self._earlier(lambda each: (each.shape, each.dtype) == (tuple(shape), dtype), special)
        return earlier if earlier and self.sometimes() else self.given(self.numbers(shape, dtype))

    def add(self, op, *inputs, outputs=1, rounds=True, limit=MAX_MAGNITUDE, **attributes):
        """Add a node and return its results. A list is an int64 constant; a float has the tensors' type.

        `rounds` scales its rounding error. Without any, equal inputs give all implementations equal results.
        Results may be as large as `limit`. If that is not the usual one, other moves do not read them.
        """
        first = next((each for each in inputs if isinstance(each, Tensor)), None)
        inputs = [self._operand(each, first) for each in inputs]
        domain, _, op_type = op.rpartition(".")
        names = [f"v{self.count + 1 + i}" for i in range(outputs)]
        sources = [each.name if each else "" for each in inputs]
        node = helper.make_node(op_type, sources, names, domain=domain or None, **attributes)
        present = [each for each in inputs if each]
        self.limit = limit
        with np.errstate(all="ignore"):
            results = self._evaluate(self._open(node, present), present, rounds)
        self.nodes.append(node)
        self.pool += results if limit == MAX_MAGNITUDE else []
        self.results += results
        return results[0] if outputs == 1 else results

    def _operand(self, value, first):
        if isinstance(value, list):
            return self.constant(value, np.int64)
        return self.constant(value, first.dtype) if isinstance(value, float) else value

    def _open(self, node, inputs):
        try:
            return OneNode(node, {each.name: each.array for each in inputs})
        except runtime.NotImplemented:  # it has no kernel for these types
            raise Unfit from None

    def _run(self, session, feeds):
        try:
            arrays = session.run(None, feeds)
        except runtime.NotImplemented:
            raise Unfit from None
        for array in arrays:
            too_large = array.size > MAX_OUTPUT or array.ndim > MAX_RANK or scale_of(array) > self.limit
            if too_large or (array.dtype == np.float16 and not np.isfinite(array).all()):
                raise Unfit
        return arrays

    def _evaluate(self, session, inputs, rounds):
        arrays = self._run(session, {each.name: each.array for each in inputs})
        tolerance = max(
            [each.tolerance for each in inputs] + [TOLERANCE.get(a.dtype.type, 0) for a in arrays]
        )
        shadows = [arrays, arrays]
        if rounds or any(each.shadows[0] is not each.array for each in inputs):
            seed = self.random.integers(2**32)
            shadows = [self._shadow(session, inputs, side, rounds, seed) for side in (0, 1)]
        if not all(
            is_near(s, a, tolerance / 4) for side in shadows for s, a in zip(side, arrays, strict=True)
        ):
            raise Unfit
        return [self._named(array, pair, tolerance) for array, *pair in zip(arrays, *shadows, strict=True)]

    @staticmethod
    def _shadow(session, inputs, side, rounds, seed):
        random = np.random.default_rng(seed)

        def rounded(array, scale):
            if not rounds or array.dtype.type not in ROUNDING:
                return array
            error = rounds * random.uniform(0.6, 1, array.shape) * random.choice([-1, 1], array.shape)
            return np.asarray(
                array + (1 - 2 * side) * ROUNDING[array.dtype.type] * error * scale, array.dtype
            )

        # The smallest are mostly parameters, such as an exponent or Resize's scales, which are read exactly.
        feeds = {each.name: each.shadows[side] for each in inputs}
        feeds = {name: rounded(a, np.nan_to_num(a)) if a.size > 4 else a for name, a in feeds.items()}
        return [rounded(array, scale_of(array)) for array in session.run(None, feeds)]

    def finish(self):
        """The model, its feeds and its outputs. Some results are both read and outputs, and some neither."""
        read = {name for node in self.nodes for name in node.input}
        outputs = [each for each in self.results[:-1] if self.sometimes(6) == (each.name in read)]
        outputs += self.results[-1:]
        style = self.one_of("fixed", "symbolic", "fixed", "unknown")
        inputs = [
            declare(name, array, {"fixed": array.shape, "symbolic": [None] * array.ndim}.get(style))
            for name, array in self.feeds.items()
        ]
        constants = {name: array for name, array in self.constants.items() if name in read}
        model = model_of(
            self.nodes, inputs, [declare(each.name, each.array, None) for each in outputs], constants
        )
        return Case(model, self.feeds, outputs, self.results)


@dataclass(repr=False)
class Case:
    model: onnx.ModelProto
    feeds: dict[str, np.ndarray]
    outputs: list[Tensor]
    results: list[Tensor]  # of every node

    @functools.cached_property
    def values(self):
        """The array of every name."""
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.model.graph.initializer}
        return constants | self.feeds | {each.name: each.array for each in self.results}

    def __repr__(self):
        shapes = {name: array.shape for name, array in self.feeds.items()}
        return f"{onnx.printer.to_text(self.model)}\nwith inputs of shapes {shapes}"
