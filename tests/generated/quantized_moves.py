"""Ways to extend a graph with quantised operators."""

import numpy as np

from generated.layer_moves import SINGLE, groups, image, window


def quantisation(g, dtype, shape=()):
    """A scale and a zero point. Powers of two keep the arithmetic exact."""
    scale = np.float32(2) ** -g.random.integers(2, 6, shape)
    zero = g.random.integers(0, g.one_of(1, 9), shape) + (120 if dtype is np.uint8 else 0)
    return g.constant(scale, np.float32), g.constant(zero, dtype)


def fake_quantize(g, x=None, dtype=None):
    """Computed floats get an odd scale, which makes ties rare."""
    scale, zero = quantisation(g, dtype or g.one_of(np.uint8, np.int8))
    scale = g.constant(scale.array * g.random.uniform(1, 4), np.float32) if x else scale
    quantized = g.add("QuantizeLinear", x or g.tensor(SINGLE), scale, zero, rounds=bool(x))
    return g.add("DequantizeLinear", quantized, scale, zero, rounds=bool(x))


def dequantized_weight(g, shape, axis):
    parameters = quantisation(g, np.int8, g.one_of((), (shape[axis],)))
    return g.add(
        "DequantizeLinear", g.constant(g.numbers(shape, np.int8)), *parameters, axis=axis, rounds=False
    )


def quantized_layer(g):
    """QuantizeLinear and DequantizeLinear around a product and what follows it."""
    dtype = g.one_of(np.uint8, np.int8)
    if g.sometimes():
        x = fake_quantize(g, g.tensor(SINGLE, (2, 4), empty=False), dtype)
        y = g.add("MatMul", x, dequantized_weight(g, (x.shape[-1], g.size()), 1))
        y = g.add("Add", y, g.weight(y.shape[-1:], y.dtype)) if g.sometimes() else y
    else:
        x = fake_quantize(g, image(g, SINGLE), dtype)
        attributes, (group, width) = window(g, x), groups(g, x)
        weight = dequantized_weight(g, (group * width, x.shape[1] // group, *attributes["kernel_shape"]), 0)
        bias = [g.weight([group * width], x.dtype)][: g.integer(0, 1)]
        y = g.add("Conv", x, weight, *bias, group=group, **attributes)
    for _ in range(g.integer(0, 2)):
        y = fake_quantize(g, g.add("Relu", y, rounds=False) if g.sometimes() else y, dtype)
        step = g.one_of("Add", "Sigmoid", "HardSwish", "Transpose", "MaxPool")
        if step == "Add":
            y = g.add(step, y, fake_quantize(g, g.input(g.numbers(y.shape, y.dtype)), dtype))
        elif step != "MaxPool" or y.rank > 2:
            y = g.add(step, y, **(window(g, y) if step == "MaxPool" else {}))
    if g.sometimes():
        fake_quantize(g, y, dtype)


def dynamic_product(g):
    # Eighths would tie, and so would the zero point of a symmetric range.
    x = g.add("Mul", g.add("Sin", g.tensor(SINGLE, (2, 4), empty=False)), 9.0)
    x = g.add("Add", x, 1.3)
    a, scale, zero = g.add("DynamicQuantizeLinear", x, outputs=3)
    columns = g.size()
    weight_scale, weight_zero = quantisation(g, np.int8, g.one_of((), (columns,)))
    product = g.add("MatMulInteger", a, g.weight((x.shape[-1], columns), np.int8), zero, weight_zero)
    y = g.add("Mul", g.add("Cast", product, to=1), g.add("Mul", scale, weight_scale, rounds=False))
    g.add(g.one_of("Identity", "Gelu", "Relu"), g.add("Add", y, g.weight([columns], y.dtype)))


def integer_product(g):
    x = g.tensor(SINGLE, (2, 4), empty=False)
    scale, zero = quantisation(g, np.uint8)
    a = g.add("QuantizeLinear", x, scale, zero, rounds=False)
    weight = g.weight((x.shape[-1], g.size()), np.int8)
    weight_scale, weight_zero = quantisation(g, np.int8)
    if g.sometimes():
        result = quantisation(g, np.uint8)
        g.add("QLinearMatMul", a, scale, zero, weight, weight_scale, weight_zero, *result, rounds=False)
    else:
        product = g.add("MatMulInteger", a, weight, zero, weight_zero, rounds=False)
        g.add("Mul", g.add("Cast", product, to=1, rounds=False), scale)


def integer_convolution(g):
    x = image(g, SINGLE, (4, 4))
    scale, zero = quantisation(g, np.uint8)
    a = g.add("QuantizeLinear", x, scale, zero, rounds=False)
    attributes, (group, width) = window(g, x), groups(g, x)
    weight = g.constant(g.numbers((group * width, x.shape[1] // group, *attributes["kernel_shape"]), np.int8))
    attributes |= {"group": group, "rounds": False}
    if g.sometimes():
        # Core ML convolves in fp32, where a tie may go either way. Sevenths have none.
        parameters = quantisation(g, np.int8)
        result = g.constant(scale.array * parameters[0].array * 7, np.float32), zero
        g.add("QLinearConv", a, scale, zero, weight, *parameters, *result, **attributes)
    else:
        g.add("ConvInteger", a, weight, zero, **attributes)


def four_bit_product(g):
    x = g.tensor(SINGLE, (2, 4), empty=False)
    inner, columns, block = x.shape[-1], g.size(), g.one_of(16, 32)
    count = -(-inner // block)
    packed = g.constant(g.random.integers(0, 256, (columns, count, block // 2)), np.uint8)
    scales = g.constant(g.numbers((columns, count), np.float32) / 16)
    g.add("com.microsoft.MatMulNBits", x, packed, scales, K=inner, N=columns, bits=4, block_size=block)


MOVES = [
    *(fake_quantize, quantized_layer, quantized_layer, dynamic_product),
    *(integer_product, integer_convolution, four_bit_product),
]
