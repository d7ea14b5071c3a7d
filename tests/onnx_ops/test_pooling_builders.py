import random

import numpy as np
import pytest

from harness import make_model, reference_outputs


def random_pool(seed):
    choose = random.Random(seed).randint
    axes = range(1 + seed % 3)
    kernel = [choose(2, 3) for _ in axes]
    return (2, 3, *(choose(6, 9) for _ in axes)), {
        "kernel_shape": kernel,
        "strides": [choose(1, 3) for _ in axes],
        "dilations": [choose(1, 2) if seed % 4 == 3 else 1 for _ in axes],
        "pads": [choose(0, size - 1) for size in kernel * 2],
        "ceil_mode": choose(0, 1),
    }


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("op", "extra"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}), ("LpPool", {"p": 3})],
    ids=str,
)
def test_pool(check_node, op, extra, seed):
    shape, attributes = random_pool(seed)
    check_node(op, shape, **attributes, **extra)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_pool_pads_automatically(check_node, op, auto_pad):
    check_node(op, (1, 2, 7, 6), kernel_shape=[2, 3], strides=[1, 2], auto_pad=auto_pad, opset=11)


@pytest.mark.parametrize(("ceil_mode", "stride"), [(1, 2), (0, 3), (0, 1)])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_input_smaller_than_the_window(check_node, op, ceil_mode, stride):
    check_node(op, (1, 2, 2, 5), kernel_shape=[3, 3], strides=[stride, 2], ceil_mode=ceil_mode)


@pytest.mark.parametrize("seed", range(4))
def test_max_pool_indices_choose_the_first_of_equals(check_node, seed):
    shape, attributes = random_pool(seed)
    x = np.random.default_rng(seed).integers(0, 3, shape).astype(np.float32)
    check_node("MaxPool", x, outputs=2, storage_order=seed % 2, **attributes)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_max_pool_of_bytes(check_node, dtype):
    x = np.random.default_rng(0).integers(-128, 128, (1, 2, 6, 6)).astype(dtype)
    check_node("MaxPool", x, kernel_shape=[3, 3], pads=[1, 1, 1, 1])


@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 4, 5), (1, 2, 3, 4, 5)], ids=str)
@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pool(check_node, op, shape):
    check_node(op, shape, opset=21)


@pytest.mark.parametrize("output_shape", [None, [1, 2, 5, 5]], ids=str)
def test_max_unpool(check_node, output_shape):
    indices = np.array([0, 3, 9, 14, 17, 22, 28, 31]).reshape(1, 2, 2, 2)
    inputs = [(1, 2, 2, 2), indices] + ([output_shape] if output_shape else [])
    check_node("MaxUnpool", *inputs, kernel_shape=[2, 2], strides=[2, 2])


@pytest.mark.parametrize("channels", [1, 37])
@pytest.mark.parametrize("more", [{}, {"strides": [2, 2]}, {"dilations": [1, 2]}], ids=str)
def test_max_pool_keeps_a_nan_wherever_it_lies_in_a_window(check, channels, more):
    """ONNX Runtime keeps it only at some taps, so its pool of a mask finds the windows."""
    x = np.random.default_rng(0).standard_normal((1, channels, 9, 21), np.float32)
    x[:, ::2, 4, 10] = x[:, :, :3, :5] = np.nan
    attributes = "".join(f", {name} = {value}" for name, value in more.items())
    model = make_model(f"""(float[1,{channels},9,21] x) => (y) {{
        y = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1] {attributes}>(x) }}""")
    runs = [{"x": each} for each in (x, np.nan_to_num(x), np.isnan(x).astype(np.float32))]
    (theirs,), (clean,), (spoilt,) = reference_outputs(model, runs)
    (y,) = check(model, runs[0], expected=[np.where(spoilt, np.nan, clean)])
    assert np.isnan(y[np.isnan(theirs)]).all()


def test_max_pool_gives_the_index_of_a_nan(check):
    model = "(float[1,1,6] x) => (y, i) { y, i = MaxPool<kernel_shape = [3], strides = [3]>(x) }"
    expected = [np.float32([[[np.nan, np.nan]]]), np.int64([[[0, 4]]])]
    check(model, {"x": np.float32([[[np.nan, 1, 2, 3, np.nan, 4]]])}, expected=expected)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_a_dilated_pool_with_same_padding_has_the_size_that_onnx_runtime_gives(check, op, auto_pad):
    """Along the second axis the stride is longer than the kernel, which makes the padding negative."""
    results = "float[1,2,H,W] y" + ", int64[1,2,H,W] at" * (op == "MaxPool")
    model = f"""(float[1,2,M,N] x) => ({results}) {{ y {", at" * (op == "MaxPool")} =
        {op}<kernel_shape = [3, 2], dilations = [2, 2], strides = [1, 6], auto_pad = "{auto_pad}">(x) }}"""
    rng = np.random.default_rng(0)
    check(model, [{"x": rng.standard_normal((1, 2, 8, n), np.float32)} for n in (17, 18)], opset=22)


@pytest.mark.parametrize("op", ["AveragePool", "LpPool"])
def test_same_padding_centres_windows_that_leave_gaps(check_node, op):
    check_node(op, (1, 2, 8), kernel_shape=[2], strides=[4], auto_pad="SAME_UPPER")
