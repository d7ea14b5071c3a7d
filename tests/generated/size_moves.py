"""Ways to extend a varying graph with arithmetic on its sizes, as exporters write it."""

import numpy as np

from generated import layer_moves, pattern_moves
from generated.growing import ANY, FLOATS, NUMBERS, WIDE, Unfit
from generated.layer_moves import SINGLE
from generated.tensor_moves import RANKED, resized
from generated.varying import Size

END = 2**63 - 1


def varying_axis(g, dtypes=FLOATS, ranks=RANKED, special=True):
    x = g.tensor(dtypes, ranks, special=special, empty=False)
    if not x.varies:
        raise Unfit
    return x, g.one_of(*(axis for axis, size in enumerate(x.shape) if isinstance(size, Size)))


def positions(g, size):
    return g.aside("Range", g.constant(np.int64(0)), g.scalar(size), g.constant(np.int64(1)))


def along(g, vector, x, axis):
    return g.aside("Reshape", vector, resized([1] * x.rank, axis, -1))


def length_as_a_number(g):
    x, axis = varying_axis(g, SINGLE)
    length = g.aside("Cast", g.vector(x.shape[axis]), to=1)
    g.add(g.one_of("Div", "Mul", "Add"), x, g.add("Sqrt", length) if g.sometimes() else length)


def position_numbers(g):
    x, axis = varying_axis(g, SINGLE)
    steps = positions(g, x.shape[axis])
    if g.sometimes():
        steps = g.aside(g.one_of("Add", "Sub"), g.vector(g.variable()), steps)
    if g.sometimes():
        numbers = g.aside("Gather", g.weight([256], x.dtype), steps)
    else:
        numbers = g.aside("Cast", steps, to=1)
    g.add(g.one_of("Add", "Mul"), x, along(g, numbers, x, axis))


def quantized_positions(g):
    x, axis = varying_axis(g, SINGLE)
    table = g.constant(g.numbers(resized([1] * x.rank, axis, x.shape[axis]), np.int8))
    g.add("Add", x, g.aside("DequantizeLinear", table, g.constant(0.25, np.float32)))


def length_mask(g):
    x, axis = varying_axis(g, WIDE)
    limit = g.vector(x.shape[axis] - g.integer(0, 2)) if g.sometimes() else g.input(np.int64([3]))
    inside = along(g, g.aside("Less", positions(g, x.shape[axis]), limit), x, axis)
    g.add("Where", inside, x, g.constant(g.one_of(0, -3), x.dtype), rounds=False)


def from_the_end(g):
    x, axis = varying_axis(g, ANY)
    size = x.shape[axis]
    start, end = g.one_of((-2, END), (0, -1), (1, END), (size // 2, END), (0, size // 2), (size - 1, size))
    g.add("Slice", x, [start], [end], [axis], rounds=False)


def roll(g):
    x, axis = varying_axis(g, ANY)
    cut = g.one_of(1, -1)
    parts = [g.aside("Slice", x, [start], [end], [axis]) for start, end in ((cut, END), (0, cut))]
    g.add("Concat", *parts, axis=axis, rounds=False)


def windows(g):
    """A pad to a multiple, work within each window, and the way back."""
    x, axis = varying_axis(g, SINGLE, (1, 5), special=False)
    size, width = x.shape[axis], g.one_of(2, 4, 3)
    count = (size + (width - 1)) // width
    excess = count * width - size
    if g.sometimes(3):
        zeros = g.aside("ConstantOfShape", resized(x.shape, axis, excess))
        y = g.add("Concat", x, zeros, axis=axis, rounds=False)
    else:
        y = g.add("Pad", x, [0, excess], g.one_of(None, 1.5), [axis], rounds=False)
    if g.sometimes(3):
        return
    split = g.add("Reshape", y, [*x.shape[:axis], count, width, *x.shape[axis + 1 :]], rounds=False)
    joined = g.add("Reshape", g.add("Softmax", split, axis=axis + 1), list(y.shape), rounds=False)
    g.add("Slice", joined, [0], [size], [axis], rounds=False)


def merge_axes(g):
    x = g.tensor(ANY, (2, 7), special=True, empty=False)
    axis = g.integer(0, x.rank - 2)
    merged = g.add("Reshape", x, [*x.shape[:axis], -1, *x.shape[axis + 2 :]], rounds=False)
    if g.sometimes() and x.dtype in WIDE:
        y = g.add("CumSum", merged, g.constant(axis)) if g.sometimes() else g.add("Neg", merged, rounds=False)
        g.add("Reshape", y, list(x.shape), rounds=False)


def append(g):
    x, axis = varying_axis(g, ANY)
    past = g.input(g.numbers(resized(x.shape, axis, g.variable()), x.dtype))
    g.add("Concat", past, x, axis=axis, rounds=False)


def computed_indices(g):
    x, axis = varying_axis(g, NUMBERS, special=False)
    op = g.one_of("Gather", "GatherElements", "ScatterElements")
    shape = [g.variable()] if op == "Gather" else resized(x.shape, axis, g.one_of(2, g.variable()))
    numbers = g.input(g.numbers(shape, np.int64))
    indices = g.aside("Mod", numbers, g.vector(x.shape[axis]), fmod=1)  # some are negative
    if op == "ScatterElements":
        g.add(op, x, indices, g.like(shape, x.dtype), axis=axis, reduction=g.one_of("add", "max"))
    else:
        g.add(op, x, indices, axis=axis, rounds=False)


def integer_division(g):
    x = g.tensor((np.int64, np.int32))
    divisor = g.add("Add", g.add("Abs", g.like(x.shape, x.dtype), rounds=False), g.constant(1, x.dtype))
    g.add(g.one_of("Div", "Mod"), x, divisor, rounds=False)


def sort(g):
    x, axis = varying_axis(g, (np.int64, np.int32), special=False)
    g.add("TopK", x, [x.shape[axis] - g.integer(0, 1)], axis=axis, largest=g.integer(0, 1), outputs=2)


def same_padding(g):
    x = layer_moves.image(g, SINGLE)
    kernel, strides = ([g.integer(low, 3) for _ in x.shape[2:]] for low in (2, 1))
    strides = [min(pair) for pair in zip(kernel, strides, strict=True)]
    op = g.one_of("Conv", "MaxPool", "AveragePool")
    weight = [g.weight((2, x.shape[1], *kernel), x.dtype)] if op == "Conv" else []
    g.add(op, x, *weight, kernel_shape=kernel, strides=strides, auto_pad=g.one_of("SAME_UPPER", "SAME_LOWER"))


def resize_to_sizes(g):
    x = layer_moves.image(g, SINGLE, (4, 4))
    sizes = [g.one_of(size, size * 2, size + 1, 6, 8, g.variable()) for size in x.shape[2:]]
    mode = g.one_of("nearest", "linear")
    g.add("Resize", x, None, None, [*x.shape[:2], *sizes], mode=mode, rounds=mode != "nearest")


def attention_over_lengths(g):
    g.draws_lengths = True
    try:
        g.one_of(pattern_moves.written_attention, layer_moves.attention)(g)
    finally:
        g.draws_lengths = False


def cached_attention(g):
    """GroupQueryAttention, whose cache grows or has a fixed capacity."""
    heads, shared, width = g.one_of(2, 4), g.one_of(1, 2), 8
    past, length = g.variable(), g.one_of(1, 1, g.variable())
    total = past + length
    query, key, value = (g.like((1, length, n * width), np.float32) for n in (heads, shared, shared))
    rows = g.one_of(past, 40)
    caches = [g.input(g.numbers((1, shared, rows, width), np.float32)) for _ in range(2)]
    lengths = g.aside("Cast", g.vector(total - 1), to=6), g.aside("Cast", g.scalar(total), to=6)
    op = "com.microsoft.GroupQueryAttention"
    g.add(op, query, key, value, *caches, *lengths, num_heads=heads, kv_num_heads=shared, outputs=3)


MOVES = [
    *(length_as_a_number, position_numbers, quantized_positions, length_mask, from_the_end, from_the_end),
    *(roll, windows, merge_axes, append, computed_indices, integer_division, sort, same_padding),
    *(resize_to_sizes, attention_over_lengths, cached_attention),
]
