"""A random graph that is valid at every size of one size class.

The moves see the smallest size. A size that varies is an int that also knows its other values, and the nodes
that compute it. So a weight of such a shape becomes a slice of a table, and a list becomes a computed shape.
"""

import functools
import itertools
import operator
from dataclasses import dataclass

import numpy as np
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from generated.growing import MAX_OUTPUT, Case, Graph, Tensor, Unfit, declare

# The values of each variable: classes of the default ladder.
CLASSES = [
    *[{"n": range(5, 9)}] * 3,
    {"n": range(2, 5)},
    {"n": range(9, 17)},
    {"n": range(5, 9), "b": range(2, 5)},
]
FIXED_SIZES = (1, 2, 3, 4, 1, 2, 3, 4, 5, 8, 9)  # small, since each graph runs at every size
INVALID = (runtime.Fail, runtime.InvalidArgument, runtime.RuntimeException)


def _arithmetic(op, function, reflected=False):
    def method(self, other):
        if not isinstance(other, int):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        graph = self.graph
        values = function(*(each.values if isinstance(each, Size) else each for each in operands))
        return graph.size_of(values, lambda: graph.aside(op, *map(graph.vector, operands)))

    return method


class Size(int):
    def __new__(cls, graph, values, compute):
        size = super().__new__(cls, values[0])
        size.graph, size.values, size.compute = graph, values, functools.cache(compute)
        return size

    __add__ = __radd__ = _arithmetic("Add", operator.add)
    __mul__ = __rmul__ = _arithmetic("Mul", operator.mul)
    __sub__ = _arithmetic("Sub", operator.sub)
    __rsub__ = _arithmetic("Sub", operator.sub, reflected=True)
    __floordiv__ = _arithmetic("Div", operator.floordiv)


@dataclass(eq=False)
class VaryingTensor(Tensor):
    graph: "VaryingGraph" = None
    arrays: list = None  # at each size
    reads_varying_input: bool = False

    @functools.cached_property
    def shape(self):
        def size(axis, values):
            compute = functools.partial(self.graph.aside, "Shape", self, start=axis, end=axis + 1)
            return self.graph.size_of(np.array(values), compute)

        return tuple(itertools.starmap(size, enumerate(zip(*(a.shape for a in self.arrays), strict=True))))

    @property
    def varies(self):
        return any(isinstance(size, Size) for size in self.shape)

    @functools.cached_property
    def is_finite(self):
        return all(np.isfinite(array).all() for array in self.arrays)

    def at(self, index):
        return Tensor(self.name, self.arrays[index], (), self.tolerance)


class Table(np.ndarray):
    """Numbers for the smallest size, in a corner of those for all sizes."""

    whole = sizes = None


def _corner(array, shape):
    return np.array(array[tuple(map(slice, shape))])


class VaryingGraph(Graph):
    def __init__(self, seed):
        super().__init__()
        self.reseed(seed)
        ranges = self.one_of(*CLASSES)
        self.points = np.array(list(itertools.product(*ranges.values())))
        self.variables = dict(zip(ranges, self.points.T, strict=True))
        self.inputs = []
        self.draws_lengths = False  # whether size() gives a variable
        self._examples = {}  # an input's size, for each variable
        rank = self.one_of(2, 3, 3, 4, 4, 4, 5)
        shape = [self.size() for _ in range(rank)]
        for name, axis in zip(ranges, self.axes(rank, rank), strict=False):
            shape[axis] = Size(self, self.variables[name], lambda name=name: self._examples[name].compute())
        for size in self.input(self.numbers(self._bounded(shape), np.float32)).shape:
            if isinstance(size, Size):
                self._examples[self._name_of(size)] = size

    def size_of(self, values, compute):
        return Size(self, values, compute) if (values != values[0]).any() else int(values[0])

    def variable(self):
        return self.one_of(*self._examples.values())

    def size(self, empty=False):
        if self.draws_lengths:
            return self.variable()
        return 0 if empty and self.sometimes(20) else self.one_of(*FIXED_SIZES)

    def shape(self, rank, empty=False):
        shape = [self.size(empty) for _ in range(rank)]
        for axis in self.axes(rank, min(rank, 1))[:2]:
            shape[axis] = self.variable()
        return self._bounded(shape)

    @staticmethod
    def _bounded(shape):
        fixed = [axis for axis, size in enumerate(shape) if not isinstance(size, Size)]
        while np.prod([shape[axis] for axis in fixed]) > 64:
            shape[max(fixed, key=shape.__getitem__)] //= 2
        return tuple(shape)

    def _name_of(self, size):
        """Of a size that an input may have: a variable, or their sum, as of a mask over a cache."""
        named = self.variables | {"total": self.points.sum(1)}
        return next((name for name, values in named.items() if (values == size.values).all()), None)

    def numbers(self, shape, dtype, special=False):
        if not any(isinstance(size, Size) for size in shape):
            return super().numbers(shape, dtype, special)
        most = [size.values.max() if isinstance(size, Size) else size for size in shape]
        return self.table(super().numbers(most, dtype, special), shape)

    @staticmethod
    def table(whole, shape):
        table = _corner(whole, shape).view(Table)
        table.whole, table.sizes = whole, tuple(shape)
        return table

    def weight(self, shape, dtype):
        array = self.numbers(shape, dtype)
        if not isinstance(array, Table):
            return super().weight(shape, dtype)
        array = self.table(array.whole / dtype(4), shape) if array.dtype.kind == "f" else array
        return self.input(array) if self.sometimes(6) else self.constant(array)

    def constant(self, value, dtype=None):
        if getattr(value, "whole", None) is not None:
            return self._cut(super().constant(value.whole, dtype), value.sizes)
        if isinstance(value, list) and any(isinstance(each, Size) for each in value):
            return self.aside("Concat", *map(self.vector, value), axis=0)
        return super().constant(value, dtype)

    def input(self, array):
        if getattr(array, "whole", None) is None:
            return self.input_at([np.asarray(array)] * len(self.points))
        if not all(self._name_of(size) for size in array.sizes if isinstance(size, Size)):
            return self._cut(self.input(array.whole), array.sizes)
        shapes = np.array(
            [np.broadcast_to(getattr(size, "values", size), len(self.points)) for size in array.sizes]
        )
        return self.input_at([_corner(array.whole, shape) for shape in shapes.T])

    def input_at(self, arrays):
        tensor = super().input(arrays[0])
        tensor.arrays = arrays
        tensor.reads_varying_input = tensor.varies
        self.inputs.append(tensor)
        return tensor

    def _cut(self, table, shape):
        """From the start, as a position table is read, or from the end, as a causal mask may be."""
        axes = [axis for axis, size in enumerate(shape) if isinstance(size, Size)]
        sizes = [shape[axis] for axis in axes]
        if self.sometimes(4):
            starts = [table.shape[axis] - shape[axis] for axis in axes]
            return self.aside("Slice", table, starts, [MAX_OUTPUT] * len(axes), axes)
        return self.aside("Slice", table, [0] * len(axes), sizes, axes)

    def vector(self, size):
        return size.compute() if isinstance(size, Size) else self.constant([size], np.int64)

    def scalar(self, size):
        return self.aside("Squeeze", self.vector(size))

    def aside(self, op, *inputs, **attributes):
        """A node that later moves do not build on."""
        self.add(op, *inputs, rounds=False, **attributes)
        return self.pool.pop()

    def _named(self, array, shadows=None, tolerance=0):
        plain = super()._named(array, shadows, tolerance)
        return VaryingTensor(plain.name, array, plain.shadows, tolerance, self, [array] * len(self.points))

    def _earlier(self, fits, special):
        def suits(each):
            return fits(each) and (special or each.is_finite)

        varying = super()._earlier(lambda each: each.varies and suits(each), special=True)
        return varying or super()._earlier(suits, special=True)

    def add(self, op, *inputs, **keywords):
        divisor = inputs[1] if op in ("Div", "Mod") else None
        if isinstance(divisor, Tensor) and any((abs(a.astype(float)) < 1e-4).any() for a in divisor.arrays):
            raise Unfit
        if op == "RotaryEmbedding" and any(array.shape[-1] % 2 for array in inputs[0].arrays):
            raise Unfit  # ONNX demands an even head size, though ONNX Runtime does not check
        try:
            return super().add(op, *inputs, **keywords)
        except INVALID:  # ONNX Runtime rejects the node at one of the sizes
            raise Unfit from None

    def _evaluate(self, session, inputs, rounds):
        others = [
            self._run(session, {each.name: each.arrays[i] for each in inputs})
            for i in range(1, len(self.points))
        ]
        results = super()._evaluate(session, inputs, rounds)
        for result, *arrays in zip(results, *others, strict=True):
            if any(array.ndim != result.rank for array in arrays):
                raise Unfit
            result.arrays = [result.array, *arrays]
            result.reads_varying_input = any(each.reads_varying_input for each in inputs)
        return results

    def meets_padding(self):
        """Whether some node computes on the elements of a varying input."""
        return any(each.reads_varying_input and each.varies for each in self.pool if each in self.results)

    def finish(self):
        """One case for each size, all with the same model."""
        case = super().finish()
        for declared, tensor in zip(case.model.graph.input, self.inputs, strict=True):
            shape = [self._name_of(size) if isinstance(size, Size) else size for size in tensor.shape]
            declared.CopyFrom(declare(tensor.name, tensor.array, shape))
        return [
            Case(
                case.model,
                {each.name: each.arrays[i] for each in self.inputs},
                [each.at(i) for each in case.outputs],
                [each.at(i) for each in case.results],
            )
            for i in range(len(self.points))
        ]
