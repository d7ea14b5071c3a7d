"""ONNX's experimental operators, and ONNX Runtime's own forms of standard ones."""

import numpy as np
import pytest

from harness.releases import needs_1_32

IMAGE = (2, 3, 5, 6)
BYTES = np.random.default_rng(0).integers(0, 256, (1, 5, 6, 4), np.uint8)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Affine", {"alpha": 2.0, "beta": -0.5}),
        ("Crop", {"border": [1, 2, 3, 1]}),
        ("Crop", {"border": [2, 1, 0, 0], "scale": [3, 2]}),
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("ParametricSoftplus", {"alpha": 2.0, "beta": -0.5}),
        ("Scale", {"scale": 3.0}),
        ("ScaledTanh", {"alpha": 2.0, "beta": -0.5}),
        ("com.microsoft.UnfoldTensor", {"dim": 2, "size": 3, "step": 2}),
        ("com.microsoft.SampleOp", {}),
        ("com.microsoft.Trilu", {"upper": 0}),
    ],
)
def test_operators_of_one_image(check_node, op, attributes):
    check_node(op, IMAGE, opset=9, **attributes)


@needs_1_32
def test_operators_with_further_inputs(check_node):
    check_node("DynamicSlice", IMAGE, [1, -4], [9, -1], [1, 3], opset=9)
    check_node("com.microsoft.ExpandDims", IMAGE, np.int32(-2), constants=[1])
    check_node("com.microsoft.GatherND", IMAGE, np.int32([[1, 2], [0, 1]]))
    check_node("com.microsoft.GridSample", IMAGE, (2, 4, 3, 2), mode="bicubic")
    check_node("com.microsoft.Range", np.int32(2), np.int32(7), constants=[0, 1])
    check_node("com.microsoft.TransposeMatMul", (3, 5), (3, 4), transA=1)
    check_node("com.microsoft.MatMulInteger16", np.int16([[3000, -7]]), np.int16([[900], [-32768]]))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_the_older_pad_takes_a_row_of_pads_and_a_vector_of_one_value(check_node, mode):
    check_node("com.microsoft.Pad", IMAGE, np.int64([[0, 1, 2, -1, 0, 0, -2, 3]]), (1,), mode=mode)


def test_quantised_layers_with_channels_last(check_node):
    check_node("com.microsoft.NhwcMaxPool", BYTES, kernel_shape=[2, 3], pads=[1, 0, 0, 1])
    weight = np.random.default_rng(1).integers(-9, 9, (3, 4, 2, 2), np.int8)
    scale, zero = np.float32(0.125), np.uint8(128)
    operands = scale, zero, weight, scale, np.int8(0), np.float32(7 / 16), zero
    check_node("com.microsoft.QLinearConv", BYTES, *operands, constants=range(1, 8), channels_last=1)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@needs_1_32
def test_ngrams_are_counted_and_weighed(check, mode):
    graph = f"""(int32[3,40] x) => (float[3,6] y) {{
        y = TfIdfVectorizer<mode = "{mode}", min_gram_length = 1, max_gram_length = 3, max_skip_count = 2,
            pool_int64s = [3, 11, 0, 1, 1, 0, 2, 2, 5, 1, 0, 7], ngram_counts = [0, 2, 6],
            ngram_indexes = [5, 0, 1, 3, 2, 4], weights = [0.5, 2.0, 3.0, 5.0, 7.0, 11.0]>(x) }}"""
    check(graph, backends=["CPU"])
