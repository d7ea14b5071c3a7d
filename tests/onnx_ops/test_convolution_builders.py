import random

import numpy as np
import pytest


def random_window(seed):
    """Spatial sizes, a kernel and attributes, over 1 to 3 axes."""
    choose = random.Random(seed).randint
    axes = range(1 + seed % 3)
    attributes = {
        "strides": [choose(1, 3) for _ in axes],
        "dilations": [choose(1, 2) for _ in axes],
        "pads": [choose(0, 2) for _ in [*axes, *axes]],
    }
    return [choose(5, 9) for _ in axes], [choose(1, 3) for _ in axes], attributes


@pytest.mark.parametrize("seed", range(6))
def test_conv(check_node, seed):
    sizes, kernel, attributes = random_window(seed)
    group = 1 + seed % 2
    inputs = (2, 4, *sizes), (6, 4 // group, *kernel), (6,)
    check_node("Conv", *inputs, constants=(1, 2), group=group, **attributes)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_conv_pads_automatically(check_node, auto_pad):
    check_node(
        "Conv", (1, 2, 7, 6), (3, 2, 2, 3), constants=(1,), auto_pad=auto_pad, strides=[1, 2], opset=11
    )


def test_conv_with_computed_weights(check_node):
    check_node("Conv", (1, 2, 7, 6), (3, 2, 2, 3), (3,), dilations=[2, 1])


@pytest.mark.parametrize("seed", range(6))
def test_conv_transpose(check_node, seed):
    sizes, kernel, attributes = random_window(seed)
    attributes["output_padding"] = [stride - 1 for stride in attributes["strides"]]
    group = 1 + seed % 2
    inputs = (2, 4, *sizes), (4, 3, *kernel), (3 * group,)
    check_node("ConvTranspose", *inputs, constants=(1, 2), group=group, **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"output_shape": [8, 9]},
        {"output_shape": [10, 13]},
        {"output_shape": [8, 9], "auto_pad": "SAME_UPPER"},
    ],
    ids=str,
)
def test_conv_transpose_finds_its_padding(check_node, attributes):
    check_node(
        "ConvTranspose", (1, 2, 4, 4), (2, 3, 3, 3), (3,), constants=(1, 2), strides=[2, 3], **attributes
    )


@pytest.mark.parametrize("seed", range(3))
def test_col2im(check_node, seed):
    sizes, kernel, attributes = random_window(seed + 1)
    padded = np.add(sizes, np.reshape(attributes["pads"], (2, -1)).sum(0))
    blocks = (padded - np.subtract(kernel, 1) * attributes["dilations"] - 1) // attributes["strides"] + 1
    check_node("Col2Im", (2, 3 * np.prod(kernel), blocks.prod()), sizes, kernel, by_onnx=True, **attributes)
