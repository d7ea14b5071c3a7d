"""The patterns that passes fuse, as exporters write them, and with small changes that forbid it."""

import numpy as np

from generated.layer_moves import (
    SINGLE,
    channel_norm,
    convolution,
    pooling,
    resize,
    transposed_convolution,
    wide_convolution,
)
from generated.tensor_moves import matmul


def either_order(g, op, x, y):
    return g.add(op, *[x, y][:: g.one_of(1, -1)])


def nearly(g, number):
    return number * 1.25 if g.sometimes(8) else number


def written_activation(g, x=None):
    x = x or g.tensor()
    kind = g.one_of("erf", "tanh", "sigmoid", "hard")
    if kind == "sigmoid":
        return either_order(g, "Mul", x, g.add("Sigmoid", g.add("Mul", x, 1.702) if g.sometimes(4) else x))
    if kind == "hard":
        gate = g.add("Clip", g.add("Add", x, nearly(g, 3.0)), 0.0, nearly(g, 6.0), rounds=False)
        return g.add("Div", either_order(g, "Mul", x, gate), 6.0)
    if kind == "erf":
        gate = g.add("Erf", g.add("Div", x, nearly(g, 2**0.5)))
    else:
        cubic = g.add("Add", x, g.add("Mul", g.add("Pow", x, 3.0), nearly(g, 0.044715)))
        gate = g.add("Tanh", g.add("Mul", cubic, (2 / np.pi) ** 0.5))
    factors = [x, g.add("Add", gate, nearly(g, 1.0)), nearly(g, 0.5)]
    first, second, third = (factors[i] for i in g.axes(3, 3))
    return either_order(g, "Mul", g.add("Mul", first, second), third)


def written_norm(g):
    x = g.tensor(ranks=(1, 5), empty=False)
    axes = g.one_of([-1], [-1], list(range(g.integer(0, x.rank - 1), x.rank)), g.axes(x.rank, 1))
    if g.sometimes():
        x = g.add("Sub", x, g.add("ReduceMean", x, axes))
    squares = g.add("Pow", x, 2.0) if g.sometimes() else g.add("Mul", x, x)
    mean = g.add("ReduceMean", squares, g.axes(x.rank, 1) if g.sometimes(8) else axes)
    root = g.add("Sqrt", either_order(g, "Add", mean, g.one_of(1e-2, 1e-5)))
    y = g.add("Div", x, root) if g.sometimes() else either_order(g, "Mul", x, g.add("Reciprocal", root))
    for op in g.one_of(["Mul", "Add"], ["Mul"], ["Add", "Mul"], []):
        y = either_order(g, op, y, g.weight(g.one_of(x.shape[axes[0] :], g.broadcastable(x.shape)), x.dtype))


def written_attention(g):
    batch, heads, width = g.one_of(1, 2), g.one_of(2, 1, 3), g.one_of(4, 1, 16, 17)
    length = g.size()
    keys = g.one_of(length, g.size())
    source = g.like((batch, length, g.one_of(9, 33)), np.float32) if g.sometimes() else None

    def split_heads(count, perm):
        if source and count == length:
            x = g.add("MatMul", source, g.weight((source.shape[2], heads * width), np.float32))
            x = either_order(g, "Add", x, g.weight([heads * width], np.float32)) if g.sometimes() else x
        else:
            x = g.like((batch, count, heads * width), np.float32)
        return g.add(
            "Transpose", g.add("Reshape", x, [0, 0, heads, width], rounds=False), perm=perm, rounds=False
        )

    query, key = split_heads(length, [0, 2, 1, 3]), split_heads(keys, [0, 2, 3, 1])
    value = split_heads(keys, [0, 2, 1, 3])
    scores = g.add("MatMul", g.add("Mul", query, 0.5) if g.sometimes(3) else query, key)
    for _ in range(g.integer(0, 3)):
        step, shape = g.one_of("scale", "add", "hide"), g.broadcastable(scores.shape)
        if step == "scale":
            scores = g.add(g.one_of("Div", "Mul"), scores, g.one_of(4.0, 0.5, -2.0))
        elif step == "add":
            scores = either_order(g, "Add", scores, g.like(shape, np.float32))
        else:
            branches = [scores, g.one_of(-np.inf, -10000.0, -3.0)][:: g.one_of(1, -1)]
            branches = [
                g.constant(each, np.float32) if isinstance(each, float) else each for each in branches
            ]
            scores = g.add("Where", g.like(shape, np.bool_), *branches, rounds=False)
    mixed = g.add("MatMul", g.add("Softmax", scores, axis=-2 if g.sometimes(8) else -1), value)
    g.add("Reshape", g.add("Transpose", mixed, perm=[0, 2, 1, 3], rounds=False), [0, 0, -1], rounds=False)


def layer_with_epilogue(g):
    layer = g.one_of(convolution, matmul, matmul, wide_convolution, transposed_convolution)
    layer(g)
    y = g.results[-1]
    channels = y.shape[-1:] if layer is matmul else (y.shape[1], *[1] * (y.rank - 2))
    for _ in range(g.integer(1, 4) if y.dtype in SINGLE else 0):
        step = g.one_of("bias", "residual", "Relu", "scale", "HardSwish", "written")
        if step in ("bias", "scale"):
            parameter = g.weight(g.one_of(channels, channels, g.broadcastable(y.shape)), y.dtype)
            y = either_order(g, "Add" if step == "bias" else "Mul", y, parameter)
        elif step == "residual":
            y = either_order(g, "Add", y, g.like(y.shape, y.dtype))
        else:
            y = written_activation(g, y) if step == "written" else g.add(step, y)


def convolutional_region(g):
    """Layers that can all keep their channels last."""
    y = convolution(g)
    for _ in range(g.integer(1, 4)):
        step = g.one_of(pooling, channel_norm, resize, convolution, "join", "gate")
        if step == "join":
            joined = g.add("Concat", y, g.add("Relu", y, rounds=False), axis=1, rounds=False)
            g.add("Conv", joined, g.weight((g.integer(1, 4), joined.shape[1], *[1] * (y.rank - 2)), y.dtype))
        elif step == "gate":
            either_order(g, "Mul", y, g.add("Sigmoid", g.add("GlobalAveragePool", y)))
        else:
            step(g)
        y = g.results[-1]


def expanded_mask(g):
    x = g.tensor(SINGLE, (1, 5), empty=False)
    mask = g.add("Expand", g.like(g.broadcastable(x.shape), np.bool_), list(x.shape), rounds=False)
    penalty = g.add("Mul", g.add("Sub", 1.0, g.add("Cast", mask, to=1, rounds=False)), -3.0)
    either_order(g, "Add", x, penalty)


MOVES = [
    written_activation,
    written_norm,
    written_attention,
    layer_with_epilogue,
    layer_with_epilogue,
    convolutional_region,
    expanded_mask,
]
