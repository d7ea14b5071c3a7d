"""Windows over more spatial axes than MIL has."""

import numpy as np
import pytest


def window(rng, axes):
    """Sizes, a kernel that fits them, and the other attributes."""
    kernel, dilations = rng.integers(1, 3, (2, axes))
    attributes = {
        "dilations": dilations.tolist(),
        "strides": rng.integers(1, 3, axes).tolist(),
        "pads": rng.integers(0, np.tile(kernel, 2)).tolist(),
    }
    return ((kernel - 1) * dilations + rng.integers(1, 4, axes)).tolist(), kernel.tolist(), attributes


@pytest.mark.parametrize("seed", range(4))
def test_col2im(check_node, seed):
    axes = 4 + seed % 2
    sizes, kernel, attributes = window(np.random.default_rng(seed), axes)
    padded = np.reshape(attributes["pads"], (2, axes)).sum(0) + sizes
    blocks = (padded - np.subtract(kernel, 1) * attributes["dilations"] - 1) // attributes["strides"] + 1
    # ONNX Runtime misplaces dilated blocks from three axes on.
    check_node("Col2Im", (2, 2 * np.prod(kernel), np.prod(blocks)), sizes, kernel, by_onnx=True, **attributes)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_convolutions(check_node, op, seed):
    sizes, kernel, attributes = window(np.random.default_rng(seed), 4 + seed % 2)
    weight = (6, 2, *kernel) if op == "Conv" else (4, 3, *kernel)
    check_node(op, (2, 4, *sizes), weight, (6,), group=2, constants=[1, 2][: 2 * seed], **attributes)


def test_a_transposed_convolution_pads_its_output(check_node):
    check_node(
        "ConvTranspose", (1, 2, 2, 2, 1, 2), (2, 1, 2, 1, 2, 2), strides=[3] * 4, output_padding=[2] * 4
    )


@pytest.mark.parametrize("constant", [False, True])
def test_convolutions_of_bytes_pad_with_the_zero_point(check_node, constant):
    rng = np.random.default_rng(constant)
    sizes, kernel, _ = window(rng, 4)
    x, weight = (rng.integers(0, 256, shape, np.uint8) for shape in [(2, 2, *sizes), (3, 2, *kernel)])
    zero, scale = np.uint8(100), np.float32(1 / 64)
    constants = range(1, 8) if constant else ()
    check_node("ConvInteger", x, weight, zero, zero, pads=[1] * 8, constants=constants)
    operands = x, scale, zero, weight, scale, zero, np.float32(0.37), zero
    check_node("QLinearConv", *operands, pads=[1] * 8, constants=constants)


def test_a_pool_of_bytes(check_node):
    x = np.random.default_rng(0).integers(0, 256, (2, 3, 4, 3, 4, 2), np.uint8)
    check_node("com.microsoft.NhwcMaxPool", x, kernel_shape=[2, 3, 1, 2], pads=[1, 1, 0, 0] * 2)
