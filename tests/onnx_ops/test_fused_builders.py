import numpy as np
import pytest

from harness.quantized import integers, normal, scales


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Gelu", [(3, 20)], {}),
        ("BiasGelu", [(3, 20), (20,)], {}),
        ("FastGelu", [(3, 20)], {}),
        ("FastGelu", [(3, 20), (20,)], {}),
        ("QuickGelu", [(3, 20)], {}),
        ("QuickGelu", [(3, 20)], {"alpha": 1.0}),
        ("FusedMatMul", [(2, 5, 3), (2, 4, 5)], {"transA": 1, "transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [(3, 2, 5), (5, 2, 4)], {"transBatchA": 1, "transBatchB": 1}),
        ("FusedMatMul", [(5,), (4, 5)], {"transB": 1}),
        ("FusedGemm", [(3, 5), (4, 5), (4,)], {"transB": 1, "beta": 2.0, "activation": "Relu"}),
        ("FusedGemm", [(3, 5), (5, 4)], {"activation": "LeakyRelu", "activation_alpha": 0.2}),
    ],
    ids=str,
)
def test_activations_and_products(check_node, op, inputs, attributes):
    check_node(f"com.microsoft.{op}", *inputs, **attributes)


@pytest.mark.parametrize(
    "activation",
    [
        {"activation": "Relu"},
        {"activation": "Tanh"},
        {"activation": "Sigmoid"},
        {"activation": "LeakyRelu", "activation_params": [0.1]},
        {"activation": "Clip", "activation_params": [-1.0, 2.0]},
        {"activation": "HardSigmoid", "activation_params": [0.2, 0.5]},
    ],
    ids=str,
)
def test_fused_conv(check_node, activation):
    inputs = (1, 3, 5, 5), (4, 3, 3, 3), (4,), (1, 4, 5, 5)
    check_node("com.microsoft.FusedConv", *inputs, pads=[1] * 4, constants=(1, 2), **activation)


@pytest.mark.parametrize(("axis", "gamma"), [(-1, (8,)), (1, (3, 8))])
def test_simplified_layer_norm(check_node, axis, gamma):
    check_node("SimplifiedLayerNormalization", (2, 3, 8), gamma, axis=axis, epsilon=1e-3, outputs=2)


@pytest.mark.parametrize("skip", [(2, 3, 8), (3, 8)], ids=str)
@pytest.mark.parametrize("constants", [(), (2, 3, 4)], ids=["fed", "fixed"])
def test_skip_layer_norms(check_node, skip, constants):
    inputs, rest = ((2, 3, 8), skip, (8,), (8,)), {"constants": constants, "outputs": [1, 0, 0, 1]}
    check_node("com.microsoft.SkipLayerNormalization", *inputs, (8,), **rest)
    check_node("com.microsoft.SkipSimplifiedLayerNormalization", *inputs, **rest)


def test_skip_layer_norm_in_fp16(check_node):
    inputs = [
        normal(*shape, seed=i).astype(np.float16) for i, shape in enumerate([(2, 3, 8), (2, 3, 8), (8,)])
    ]
    check_node("com.microsoft.SkipLayerNormalization", *inputs, constants=(2,), tolerance=1e-2)


@pytest.mark.parametrize("complete", [False, True])
def test_embed_layer_norm(check_node, complete):
    words = np.array([[3, 9, 0], [1, 1, 7]], np.int32)
    mask = np.array([[1, 1, 1], [1, 1, 0]], np.int32)
    segments, table, more = (words % 2, (2, 8), (mask, words % 5)) if complete else (None, None, ())
    inputs = words, segments, (10, 8), (5, 8), table, (8,), (8,), *more
    check_node("com.microsoft.EmbedLayerNormalization", *inputs, constants=range(2, 7), outputs=2 + complete)


def test_quantized_embed_layer_norm(check_node):
    words = np.array([[3, 9, 0], [1, 1, 7]], np.int32)
    tables = [
        integers(np.uint8, *shape, seed=i) for i, shape in enumerate([(10, 8), (5, 8), (2, 8), (8,), (8,)])
    ]
    parameters = [scales(seed=i) for i in range(5)] + [integers(np.uint8, seed=i) for i in range(5)]
    inputs = words, words % 2, *tables, np.ones_like(words), *parameters
    constants = [*range(2, 7), *range(8, 18)]
    check_node("com.microsoft.QEmbedLayerNormalization", *inputs, constants=constants, outputs=2)
