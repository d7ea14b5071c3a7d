"""Ways to extend a graph with layers: windows, norms, sampling, recurrence and signals."""

import numpy as np

from generated.growing import FLOATS, Unfit
from harness.releases import released_before

SINGLE = (np.float32,)


def image(g, dtypes=FLOATS, ranks=(3, 5)):
    """An earlier tensor, or a new one with room for windows."""
    if g.sometimes(4) or not any(
        each.dtype in dtypes and ranks[0] <= each.rank <= ranks[1] for each in g.pool
    ):
        rank = 4 if g.sometimes() else g.integer(*ranks)
        sizes = [g.integer(1, {3: 40, 4: 13, 5: 5}[rank]) for _ in range(rank - 2)]
        g.input(g.numbers((g.one_of(1, 1, 2), g.size(), *sizes), g.one_of(np.float32, *dtypes)))
    return g.tensor(dtypes, ranks, empty=False)


def window(g, x, dilate=True):
    """Attributes of a window that fits x, with pads smaller than the kernel."""
    rank = x.rank - 2
    if g.sometimes(3):
        size = g.one_of(3, 1)
        return {
            "kernel_shape": [size] * rank,
            "pads": [size // 2] * 2 * rank,
            "strides": [g.one_of(1, 1, 2)] * rank,
        }
    dilations = [g.one_of(1, 1, 2) if dilate else 1 for _ in range(rank)]
    kernel = [
        g.integer(1, min(5, (size - 1) // d + 1)) for size, d in zip(x.shape[2:], dilations, strict=True)
    ]
    pads = [g.integer(0, size - 1) for size in kernel * 2]
    return {
        "kernel_shape": kernel,
        "pads": pads,
        "dilations": dilations,
        "strides": [g.integer(1, 3) for _ in kernel],
    }


def groups(g, x):
    """The number of groups, and of output channels in each."""
    count = g.one_of(1, x.shape[1], 1, 2 - x.shape[1] % 2)
    return count, g.size() if count <= 2 else g.one_of(1, 1, 2)


def convolution(g):
    x = image(g)
    attributes, (group, width) = window(g, x), groups(g, x)
    weight = g.weight((group * width, x.shape[1] // group, *attributes["kernel_shape"]), x.dtype)
    return g.add(
        "Conv", x, weight, *[g.weight([group * width], x.dtype)][: g.integer(0, 1)], group=group, **attributes
    )


def wide_convolution(g):
    """Enough channels and positions for Winograd's transforms to pay."""
    rank, size, dilation = g.one_of(2, 2, 1), g.one_of(3, 3, 5), g.one_of(1, 1, 2)
    inputs, outputs = g.one_of(32, 33, 24, 48), g.one_of(32, 17, 24)
    sizes = [g.integer(9, 20) if rank == 2 else g.integer(60, 200) for _ in range(rank)]
    x = g.input(g.numbers((1, inputs, *sizes), np.float32))
    weight, bias = g.weight((outputs, inputs, *[size] * rank), x.dtype), g.weight([outputs], x.dtype)
    pads = [g.one_of(size // 2, size // 2, 0) for _ in range(2 * rank)]
    return g.add("Conv", x, weight, bias, pads=pads, dilations=[dilation] * rank, rounds=8)


def transposed_convolution(g):
    x = image(g)
    (group, width), rank = groups(g, x), x.rank - 2
    kernel, strides, dilations = ([g.integer(1, most) for _ in range(rank)] for most in (4, 3, 2))
    attributes = {
        "strides": strides,
        "dilations": dilations,
        "pads": [g.integer(0, (size - 1) // 2) for size in kernel * 2],
        "output_padding": [g.integer(0, stride - 1) for stride in strides],
    }
    weight, bias = g.weight((x.shape[1], width, *kernel), x.dtype), g.weight([group * width], x.dtype)
    return g.add("ConvTranspose", x, weight, *[bias][: g.integer(0, 1)], group=group, **attributes)


def pooling(g):
    x = image(g)
    op = g.one_of("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LpPool")
    attributes = {} if op.startswith("Global") else window(g, x, dilate=op == "MaxPool")
    if op in ("MaxPool", "AveragePool") and max(attributes.get("dilations", [1])) == 1:
        attributes["ceil_mode"] = g.integer(0, 1)
    if op == "AveragePool":
        attributes["count_include_pad"] = g.integer(0, 1)
    g.add(op, x, rounds="Max" not in op, **attributes)


def channel_norm(g):
    x = image(g)
    channels = x.shape[1]
    scale, bias = g.weight([channels], x.dtype), g.weight([channels], x.dtype)
    op = g.one_of("BatchNormalization", "InstanceNormalization", "GroupNormalization")
    if op == "BatchNormalization":
        variance = g.constant(abs(g.numbers([channels], x.dtype)) + x.dtype(0.5))
        g.add(op, x, scale, bias, g.weight([channels], x.dtype), variance)
    else:
        attributes = {"num_groups": groups(g, x)[0]} if op == "GroupNormalization" else {}
        g.add(op, x, scale, bias, epsilon=0.01, **attributes)


def layer_norm(g):
    x = g.tensor(ranks=(1, 7), empty=False)
    axis = g.one_of(-1, g.axis(x.rank))
    parameters = [g.weight(x.shape[axis:], x.dtype) for _ in range(g.integer(1, 2))]
    op = g.one_of("LayerNormalization", "RMSNormalization") if len(parameters) == 1 else "LayerNormalization"
    g.add(op, x, *parameters, axis=axis, epsilon=g.one_of(1e-5, 0.01))


def resize(g):
    x = image(g, SINGLE, (4, 4))
    scales = g.constant(
        [1, 1, *(g.one_of(2, 1, 0.5, 4) if size % 2 == 0 else g.one_of(2, 1) for size in x.shape[2:])],
        np.float32,
    )
    mode = g.one_of("nearest", "linear", "cubic")
    coordinates = g.one_of("asymmetric", "half_pixel", *([] if mode == "nearest" else ["align_corners"]))
    nearest = g.one_of("floor", "round_prefer_floor", "ceil")
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": nearest}
    g.add("Resize", x, None, scales, rounds=mode != "nearest", **attributes)


def grid_sample(g):
    x = image(g, SINGLE, (4, 4))
    grid = g.given(g.numbers((x.shape[0], g.integer(1, 5), g.integer(1, 5), 2), np.float32) * np.float32(0.7))
    padding = g.one_of("zeros", "border", *(["reflection"] if min(x.shape[2:]) > 1 else []))
    g.add("GridSample", x, grid, padding_mode=padding, align_corners=g.integer(0, 1))


def blocks(g):
    x = image(g, SINGLE, (4, 4))
    if x.shape[1] % 4 == 0:
        g.add("DepthToSpace", x, blocksize=2, mode=g.one_of("DCR", "CRD"), rounds=False)
    elif x.shape[2] % 2 == x.shape[3] % 2 == 0:
        g.add("SpaceToDepth", x, blocksize=2, rounds=False)


def recurrent(g):
    x = g.tensor(SINGLE, (3, 3), empty=False)
    if x.shape[0] > 9:
        raise Unfit  # Core ML's form grows with the steps
    (op, gates), hidden = g.one_of(("LSTM", 4), ("GRU", 3), ("RNN", 1)), g.one_of(1, 3, 8, 17)
    direction = g.one_of("forward", "reverse", "bidirectional")
    sides = 1 + (direction == "bidirectional")
    weights = [g.weight((sides, gates * hidden, size), x.dtype) for size in (x.shape[2], hidden)]
    bias = g.weight((sides, 2 * gates * hidden), x.dtype) if g.sometimes() else None
    state = g.like((sides, x.shape[1], hidden), x.dtype) if g.sometimes() else None
    attributes = {"linear_before_reset": g.integer(0, 1)} if op == "GRU" else {}
    g.add(
        op, x, *weights, bias, None, state, hidden_size=hidden, direction=direction, outputs=2, **attributes
    )


def fourier(g):
    x = g.tensor(SINGLE, (2, 2), empty=False)
    if x.shape[1] > 65:
        raise Unfit  # ONNX Runtime's own error grows too large
    signal = g.add("Unsqueeze", x, [-1], rounds=False)
    g.add("DFT", signal, None, g.constant(1), onesided=g.integer(0, 1), rounds=8)


def attention(g):
    query = g.tensor(SINGLE, (4, 4), empty=False)
    batch, heads, length, width = query.shape
    shared, keys = g.one_of(heads, 1), g.one_of(length, g.size())
    key, value = (g.like((batch, shared, keys, size), np.float32) for size in (width, g.one_of(width, 3)))
    mask = g.like(g.one_of((length, keys), (batch, 1, length, keys)), np.float32) if g.sometimes() else None
    ignores_causal = length == 1 and released_before(1, 28)
    g.add("Attention", query, key, value, mask, is_causal=0 if ignores_causal else g.integer(0, 1))


def rotary(g):
    x = g.tensor(SINGLE, (4, 4), empty=False)
    if x.shape[3] % 2:
        x = g.add("Concat", x, x, axis=3, rounds=False)
    tables = [g.weight((x.shape[2] + 3, x.shape[3] // 2), x.dtype) for _ in range(2)]
    positions = g.given(g.random.integers(0, x.shape[2] + 3, (x.shape[0], x.shape[2])))
    g.add("RotaryEmbedding", x, *tables, positions, interleaved=g.integer(0, 1))


def grouped_query_attention(g):
    heads, width, past = g.one_of(2, 4), g.one_of(8, 16), g.one_of(0, 3, 17)
    shared, length = g.one_of(1, 2), 1 if past else g.size()
    query, key, value = (g.like((1, length, n * width), np.float32) for n in (heads, shared, shared))
    caches = [g.input(g.numbers((1, shared, past, width), np.float32)) for _ in range(2)]
    lengths = g.input(np.int32([past + length - 1])), g.constant(past + length, np.int32)
    op = "com.microsoft.GroupQueryAttention"
    g.add(op, query, key, value, *caches, *lengths, num_heads=heads, kv_num_heads=shared, outputs=3)


def fused_by_optimiser(g):
    x = g.tensor(SINGLE, (3, 3), empty=False)
    op, bias = g.one_of("BiasGelu", "FastGelu", "SkipLayerNormalization"), g.weight(x.shape[-1:], x.dtype)
    inputs = [g.like(x.shape, x.dtype), g.weight(x.shape[-1:], x.dtype)] if op.startswith("Skip") else []
    g.add(f"com.microsoft.{op}", x, *inputs, bias, **({"epsilon": 0.01} if inputs else {}))


MOVES = [
    *(
        convolution,
        wide_convolution,
        transposed_convolution,
        pooling,
        pooling,
        channel_norm,
        layer_norm,
        resize,
    ),
    *(
        grid_sample,
        blocks,
        recurrent,
        fourier,
        attention,
        rotary,
        grouped_query_attention,
        fused_by_optimiser,
    ),
]
