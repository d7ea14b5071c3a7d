"""Forms that few models have, and for which ONNX Runtime's kernels define the result."""

import numpy as np
import pytest

from harness.releases import needs_1_32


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
@needs_1_32
def test_ngrams_that_share_a_column_keep_their_own_weights(check, mode):
    text = f"""(int64[2,30] x) => (float[2,2] y) {{
        y = TfIdfVectorizer<mode = "{mode}", min_gram_length = 1, max_gram_length = 1, max_skip_count = 0,
            ngram_counts = [0], ngram_indexes = [1, 0, 1], pool_int64s = [1, 2, 3],
            weights = [2.0, 5.0, 0.5]>(x) }}"""
    check(text, backends=["CPU"])


@pytest.mark.parametrize(
    "activation",
    ["Elu", "Selu", "Softplus", "Softsign", "ThresholdedRelu", "ScaledTanh", "ParametricSoftplus"],
)
def test_a_fused_product_keeps_its_own_alpha_apart_from_the_activations(check_node, activation):
    parameters = {"activation_alpha": 0.7, "activation_beta": 1.5, "activation_gamma": 1.2}
    check_node(
        "com.microsoft.FusedGemm", (3, 4), (4, 5), (5,), alpha=0.5, activation=activation, **parameters
    )


@needs_1_32
@pytest.mark.parametrize("channels", [(), (3,)])
def test_quantizing_divides_in_fp16_if_asked(check_node, channels):
    x = np.random.default_rng(0).normal(0, 9, (500, 3))
    scale, zero = np.full(channels, 0.1), np.ones(channels, np.int8)
    check_node("QuantizeLinear", x, scale, zero, constants=[1, 2], precision=10, opset=23)


@pytest.mark.parametrize("clip", [0.0, -1.0])
def test_an_rnn_whose_clip_is_not_positive(check_node, clip):
    check_node("RNN", (3, 1, 2), (1, 2, 2), (1, 2, 2), hidden_size=2, clip=clip, activations=["Sigmoid"])
