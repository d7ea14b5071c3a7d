"""Forms that few models have, and for which ONNX Runtime's kernels define the result."""

import numpy as np
import pytest

from harness.releases import released_before

needs_1_32 = pytest.mark.skipif(released_before(1, 32), reason="older releases may differ on this form")


@pytest.mark.parametrize(("opset", "outputs"), [(7, [1] * 5), (9, [1] * 5), (9, [1, 1, 1, 0, 0])])
def test_batch_normalization_trains_if_it_has_further_outputs(check_node, opset, outputs):
    statistics = (3,), np.float32([0.5, 1, 2])
    check_node(
        "BatchNormalization", (4, 3, 5), (3,), (3,), *statistics, outputs=outputs, opset=opset, momentum=0.7
    )


@needs_1_32
@pytest.mark.parametrize("last", [[np.float32(0.3)], [None, np.uint8(9)]])
def test_qgemm_with_only_a_scale_or_a_zero_point_for_its_result(check_node, last):
    a, b = np.random.default_rng(0).integers(0, 30, (2, 4, 4), np.uint8)
    quantization = np.float32(0.13), np.uint8(3)
    check_node("com.microsoft.QGemm", a, *quantization, b, *quantization, None, *last)


@needs_1_32
@pytest.mark.parametrize("attributes", [{"scale": 2.0}, {"is_packed_batching": 1}])
def test_rotary_embedding_has_attributes_that_change_nothing(check_node, attributes):
    check_node(
        "com.microsoft.RotaryEmbedding", (1, 3, 16), np.array([[0, 2, 1]]), (4, 4), (4, 4), **attributes
    )


@needs_1_32
def test_quantized_attention_does_not_rotate(check_node):
    x, weight = (np.random.default_rng(0).integers(0, 9, shape, np.uint8) for shape in [(1, 3, 32), (32, 96)])
    scale = np.float32(0.03)
    check_node("com.microsoft.QAttention", x, weight, (96,), scale, scale, num_heads=1, do_rotary=1)


@pytest.mark.parametrize("mode", ["TF", "TFIDF"])
def test_ngrams_that_share_a_column_keep_their_own_weights(check, mode):
    text = f"""(int64[2,30] x) => (float[2,2] y) {{
        y = TfIdfVectorizer<mode = "{mode}", min_gram_length = 1, max_gram_length = 1, max_skip_count = 0,
            ngram_counts = [0], ngram_indexes = [1, 0, 1], pool_int64s = [1, 2, 3], weights = [2.0, 5.0, 0.5]>(x) }}"""
    check(text, backends=["CPU"])
