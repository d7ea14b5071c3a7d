"""Ways to extend a graph with rare forms: many axes, antialiased integers, routers, experts and scores."""

import numpy as np

from generated.growing import FLOATS, Unfit
from generated.layer_moves import SINGLE, image, window
from harness.releases import released_before


def volume(g, dtype=np.float32):
    """A tensor with four or five spatial axes, and a window that fits it."""
    sizes = [g.integer(1, 4) for _ in range(g.one_of(4, 4, 5))]
    x = g.like((g.integer(1, 2), g.integer(1, 2), *sizes), dtype)
    return x, window(g, x)


def convolution_over_many_axes(g):
    x, attributes = volume(g)
    group, kernel = g.one_of(1, x.shape[1]), attributes["kernel_shape"]
    bias = g.weight([2 * group], x.dtype) if g.sometimes() else None
    if g.sometimes():
        weight = g.weight((2 * group, x.shape[1] // group, *kernel), x.dtype)
        return g.add("Conv", x, weight, bias, group=group, **attributes)
    attributes["pads"] = [
        min(pad, (size - 1) // 2) for pad, size in zip(attributes["pads"], 2 * kernel, strict=True)
    ]
    return g.add(
        "ConvTranspose", x, g.weight((x.shape[1], 2, *kernel), x.dtype), bias, group=group, **attributes
    )


def integer_convolution_over_many_axes(g):
    x, attributes = volume(g, np.uint8)
    weight = g.weight((g.integer(1, 3), x.shape[1], *attributes["kernel_shape"]), np.uint8)
    g.add(
        "ConvInteger", x, weight, g.weight((), np.uint8), g.weight((), np.uint8), rounds=False, **attributes
    )


def blocks_in_many_axes(g):
    sizes = [g.integer(1, 4) for _ in range(g.one_of(4, 5))]
    kernel, strides = [g.integer(1, min(size, 2)) for size in sizes], [g.integer(1, 2) for _ in sizes]
    pads = [g.integer(0, 1) for _ in 2 * sizes]
    blocks = (np.reshape(pads, (2, -1)).sum(0) + sizes - kernel) // strides + 1
    x = g.like((g.integer(1, 2), g.integer(1, 2) * int(np.prod(kernel)), int(np.prod(blocks))), np.float32)
    g.add("Col2Im", x, sizes, kernel, strides=strides, pads=pads)


def pooling_to_the_same_size(g):
    x, op = image(g, SINGLE), g.one_of("MaxPool", "AveragePool", "LpPool")
    if min(x.shape[2:]) < 2:
        raise Unfit
    attributes = {
        "kernel_shape": [g.integer(1, min(3, (size + 1) // 2)) for size in x.shape[2:]],
        "dilations": [2] + [g.integer(1, 2) for _ in x.shape[3:]],
        "strides": [g.integer(1, 5) for _ in x.shape[2:]],
        "auto_pad": g.one_of("SAME_UPPER", "SAME_LOWER"),
        "ceil_mode": g.integer(0, 1),
    }
    if op == "AveragePool":
        attributes["count_include_pad"] = g.integer(0, 1)
    g.add(op, x, outputs=g.integer(1, 2) if op == "MaxPool" else 1, **attributes)


def antialiased_integers(g):
    x = image(g, (np.uint8, np.int32, np.int8), (4, 5))
    if x.dtype == np.float32:
        x = g.input(g.numbers(x.shape, np.uint8) * 13)
    mapping = g.one_of(
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    )
    g.add(
        "Resize",
        x,
        None,
        None,
        [*x.shape[:2], *(g.integer(1, 2 * size) for size in x.shape[2:])],
        antialias=1,
        mode=g.one_of("linear", "cubic") if x.rank == 4 else "linear",
        exclude_outside=g.integer(0, 1),
        coordinate_transformation_mode=mapping,
        rounds=False,
    )


def group_router(g):
    x = g.tensor(FLOATS, (2, 4))
    experts = x.shape[-1]
    if experts == 0:
        raise Unfit
    groups = g.one_of(*(count for count in range(1, experts + 1) if experts % count == 0))
    g.add(
        "com.microsoft.MoEGroupRouter",
        x,
        g.given(g.random.normal(0, 0.2, experts).astype(np.float32)),
        top_k=g.integer(1, experts),
        n_group=groups,
        topk_group=g.integer(1, groups),
        group_topk=g.integer(1, 3),
        router_sentinel=-20.0,
    )


def routed_tokens(g, x):
    """Distinct scores for each token, and how to choose by them."""
    tokens, experts = int(np.prod(x.shape[:-1])), g.integer(1, 5)
    scores = g.input(g.random.normal(0, 1, (tokens, experts)).astype(np.float32))
    return scores, {"k": g.integer(1, experts), "normalize_routing_weights": g.integer(0, 1)}


def experts(g):
    x = g.tensor(SINGLE, (2, 3), empty=False)
    scores, attributes = routed_tokens(g, x)
    activation = g.one_of("relu", "silu", "swiglu")
    count, inner, gated = scores.shape[1], g.size(), activation == "swiglu"
    layers = []
    for columns, depth in ((inner * (1 + gated), x.shape[-1]), (x.shape[-1], inner)):
        bias = g.weight((count, columns), x.dtype) if g.sometimes() else None
        layers += [g.weight((count, columns, depth), x.dtype), bias]
    g.add(
        "com.microsoft.MoE",
        x,
        scores,
        *layers,
        activation_type=activation,
        swiglu_fusion=int(gated),
        **attributes,
    )


def quantized_experts(g):
    x = g.like((g.size(), 64), np.float32)
    scores, attributes = routed_tokens(g, x)
    bits, layers = g.one_of(2, 4), []
    for columns in (128, 64):
        rows = (scores.shape[1], columns)
        packed = g.random.integers(0, 256, (*rows, 8 * bits), np.uint8)
        layers += [g.given(packed), g.constant(g.numbers((*rows, 2), x.dtype) / 2 ** (bits + 3)), None]
    attributes |= {"expert_weight_bits": bits, "block_size": 32, "weights_prepacked": g.integer(0, 1)}
    g.add("com.microsoft.QMoE", x, scores, *layers, activation_type="swiglu", swiglu_fusion=1, **attributes)


def attention_with_scores(g):
    groups, count, earlier = g.integer(1, 2), g.integer(1, 9), g.one_of(0, 1, 7, 16)
    heads, total = groups * g.integer(1, 3), earlier + count
    fresh = [g.like((1, count, 8 * each), np.float32) for each in (heads, groups, groups)]
    past = [g.input(g.numbers((1, groups, earlier, 8), np.float32)) if earlier else None for _ in range(2)]
    options = {"softcap": 2.0, "local_window_size": g.integer(1, 9), "smooth_softmax": 1}
    g.add(
        "com.microsoft.GroupQueryAttention",
        *fresh,
        *past,
        g.given(np.int32([total - 1])),
        g.constant(total, np.int32),
        outputs=4,
        num_heads=heads,
        kv_num_heads=groups,
        qk_output=g.integer(1, 2),
        **{name: value for name, value in options.items() if g.sometimes(3)},
    )


MOVES = [
    convolution_over_many_axes,
    integer_convolution_over_many_axes,
    blocks_in_many_axes,
    pooling_to_the_same_size,
    antialiased_integers,
    *([] if released_before(1, 32) else [group_router, experts, quantized_experts, attention_with_scores]),
]
