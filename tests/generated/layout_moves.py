"""Ways to extend a graph with operators on blocked channels and on packed weights."""

import ml_dtypes
import numpy as np

from generated.growing import ANY, FLOATS, Unfit
from generated.layer_moves import SINGLE, image, window
from harness.layouts import GGML_FORMATS, NCHWC, block_size, fpq4_weight, ggml_table, has_kernel, runs_fpq4
from harness.releases import released_before

SHORT_FLOATS = (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz, ml_dtypes.float4_e2m1fn)
ACTIVATIONS = {
    "Relu": [],
    "Tanh": [],
    "Sigmoid": [],
    "LeakyRelu": [0.25],
    "Clip": [0.5, 6.0],
    "HardSigmoid": [0.25, 0.5],
}


def blocked(g):
    """A tensor whose channels fill blocks. Any such tensor will do, whatever made it."""
    if not block_size():
        raise Unfit
    x = image(g, SINGLE, (4, 4))
    if x.shape[1] % block_size() == 0 and not g.sometimes(4):
        return x
    last = g.sometimes(3)
    if x.shape[3 if last else 1] % 4:  # ReorderInput's kernel demands this
        sizes, channels = [g.integer(1, 7), g.integer(1, 7)], 4 * g.integer(1, 9)
        x = g.input(
            g.numbers((g.one_of(1, 2), *([*sizes, channels] if last else [channels, *sizes])), np.float32)
        )
    return g.add(f"{NCHWC}.ReorderInput", x, channels_last=int(last), rounds=False)


def blocked_filters(g, outputs, inputs, kernel):
    """A weight and a bias. As the optimiser writes them, their last channels may be zeros."""
    block = block_size()
    inner = block if inputs >= block else 1
    weight, bias = g.numbers((outputs, inputs, *kernel), np.float32) / 4, g.numbers([outputs], np.float32)
    real = outputs - g.one_of(0, block // 2, block - 4, g.integer(0, block))
    weight[real:], bias[real + g.one_of(0, 0, 0, 1) :] = 0, 0
    weight[:, inputs - g.one_of(0, inner // 2, max(inner - 4, 0)) :] = 0
    stored = weight.reshape(outputs // block, block, inputs // inner, inner, -1).transpose(0, 2, 4, 3, 1)
    arrays = [stored.reshape(weight.shape), bias]
    return [g.input(each) if g.sometimes(8) else g.constant(each) for each in arrays]


def blocked_convolution(g, x=None):
    block = block_size()
    x = x or (image(g, SINGLE, (4, 4)) if block and g.sometimes(4) else blocked(g))
    channels = x.shape[1]
    if channels > block and channels % block:
        raise Unfit
    group = g.one_of(1, 1, channels, channels // block) if channels >= block else 1
    outputs = channels if group > 1 or (channels >= block and g.sometimes()) else block * g.integer(1, 3)
    attributes = window(g, x) | {"group": group}
    weight, bias = blocked_filters(g, outputs, channels // group, attributes["kernel_shape"])
    operands = [x, weight, g.one_of(bias, None)]
    if g.sometimes(3):
        operands.append(g.like(g.add(f"{NCHWC}.Conv", *operands, **attributes).shape, np.float32))
    if g.sometimes():
        name = g.one_of(*ACTIVATIONS)
        attributes |= {"activation": name} | (
            {"activation_params": ACTIVATIONS[name]} if ACTIVATIONS[name] else {}
        )
    return g.add(f"{NCHWC}.Conv", *operands, **attributes)


def blocked_pool(g, x=None):
    x = x or blocked(g)
    op = g.one_of("MaxPool", "AveragePool", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
    attributes = {} if "Global" in op else window(g, x) | {"ceil_mode": g.integer(0, 1)}
    attributes |= {"count_include_pad": g.integer(0, 1)} if op == "AveragePool" else {}
    return g.add(f"{NCHWC}.{op}", x, rounds="Average" in op, **attributes)


def blocked_upsample(g, x=None):
    attributes = {"scales": [1, 1, g.integer(1, 3), g.integer(1, 3)]}
    if g.sometimes():
        mapping = g.one_of("asymmetric", "half_pixel", "align_corners")
        attributes |= {"mode": "linear", "coordinate_transformation_mode": mapping}
    return g.add(f"{NCHWC}.Upsample", x or blocked(g), **attributes)


def blocked_arithmetic(g, x):
    """The ordinary operators that the optimiser leaves between blocked ones."""
    op = g.one_of("Relu", "Sigmoid", "HardSwish", "Gelu", "com.microsoft.QuickGelu", "Add", "Mul", "Concat")
    if op not in ("Add", "Mul", "Concat"):
        return g.add(op, x)
    if op == "Concat":
        return g.add(op, x, g.like(x.shape, x.dtype), axis=g.one_of(1, 1, 1, 0, 2), rounds=False)
    if g.sometimes():
        return g.add(op, x, g.like(g.broadcastable(x.shape), x.dtype))
    stored = [0, x.shape[1] // block_size(), 0, 0, block_size()]
    pooled = g.add(f"{NCHWC}.GlobalAveragePool", x)
    views = [g.add("Reshape", each, stored, rounds=False) for each in (x, pooled)]
    return g.add("Reshape", g.add(op, *views), list(x.shape), rounds=False)


def blocked_layers(g):
    x = blocked(g)
    for _ in range(g.integer(0, 4)):
        layers = (blocked_convolution, blocked_arithmetic) * 2 + (blocked_pool, blocked_upsample)
        x = g.one_of(*layers)(g, x)
    channels = x.shape[1] - g.one_of(0, block_size() // 2, g.integer(0, block_size() - 1))
    g.add(f"{NCHWC}.ReorderOutput", x, channels=channels, channels_last=g.integer(0, 1), rounds=False)


def ids(g, size):
    """Some are out of range."""
    shape = [g.integer(0, 4) for _ in range(g.integer(0, 2))]
    return g.given(np.asarray(g.random.integers(-size - 1, size + 1, shape), g.one_of(np.int32, np.int64)))


def packed_table(g):
    if not has_kernel("com.microsoft.GatherPacked"):
        raise Unfit
    table, attributes = ggml_table(g.random, g.one_of(*GGML_FORMATS), g.integer(1, 9), g.integer(1, 2))
    table = g.input(table) if g.sometimes(4) else g.constant(table)
    g.add(
        "com.microsoft.GatherPacked",
        table,
        ids(g, table.shape[0]),
        output_dtype=g.one_of(1, 10),
        **attributes,
    )


def quantized_table(g):
    if released_before(1, 32):  # they reject an index that is out of range
        raise Unfit
    op = "com.microsoft.GatherBlockQuantized"
    dtype = g.one_of(np.uint8, ml_dtypes.int4, ml_dtypes.uint4, *SHORT_FLOATS * has_kernel(op, "float4e2m1"))
    shape, is_float = g.shape(g.integer(2, 3)), dtype in SHORT_FLOATS
    axis, block_axis = (0, -1) if dtype is np.uint8 else (g.axis(len(shape)), g.axis(len(shape)))
    bits, block = g.one_of(4, 8) if dtype is np.uint8 else 4, g.one_of(16, 32, *[0] * is_float)
    per_byte = 8 // bits if dtype is np.uint8 else 1
    blocks = [g.one_of(size, size, 1) if is_float else size for size in shape]
    blocks[block_axis] = -(-shape[block_axis] * per_byte // block) if block else 1

    def codes(shape):
        array = (g.numbers(shape, np.float32) if is_float else g.random.integers(0, 256, shape)).astype(dtype)
        return g.given(array) if dtype is np.uint8 else g.constant(array)

    operands = [codes(shape), ids(g, shape[axis]), g.weight(blocks, g.one_of(*FLOATS))]
    if not is_float and g.sometimes():
        operands.append(codes([*blocks[:-1], -(-blocks[-1] // per_byte)]))
    g.add(op, *operands, gather_axis=axis, quantize_axis=block_axis, block_size=block, bits=bits)


def blob_product(g):
    if not runs_fpq4():
        raise Unfit
    x, columns, kind = g.tensor(SINGLE, (2, 4), empty=False), g.size(), g.integer(0, 2)
    weight, _ = fpq4_weight(g.random, x.shape[-1], columns, with_zero_points=kind > 0)
    weight = g.input(weight) if g.sometimes(4) else g.constant(weight)
    g.add("com.microsoft.MatMulFpQ4", x, weight, [x.shape[-1], columns], blk_quant_type=kind)


def copy(g):
    g.add(g.one_of("MemcpyFromHost", "MemcpyToHost"), g.tensor(ANY, special=True), rounds=False)


MOVES = [
    *(blocked_layers, blocked_layers, blocked_convolution, blocked_pool, blocked_upsample),
    *(packed_table, quantized_table, blob_product, copy),
]
