"""MoE and QMoE, against ONNX Runtime's CPU kernels."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import onnxruntime_ep_coreml as coreml
from harness import assert_placed, make_feeds, make_model, open_session, reference_outputs
from harness.releases import released_before

pytestmark = pytest.mark.skipif(released_before(1, 32), reason="ONNX Runtime lacks some of these forms")

EXPERTS, HIDDEN, INNER = 5, 64, 32
SWIGLU = 'activation_type = "swiglu", swiglu_fusion = 1'
GPT_OSS = f"{SWIGLU}, activation_alpha = 1.702, activation_beta = 1.0, swiglu_limit = 1.5"


def graph(node, hidden=HIDDEN, dtype="float", more=""):
    inputs = f"{dtype}[T,{hidden}] x, {dtype}[T,{EXPERTS}] scores{more}"
    return f"({inputs}) => ({dtype}[T,{hidden}] y) {{ y = {node} }}"


def tokens(count, hidden=HIDDEN):
    return {"x": np.random.default_rng(count).standard_normal((count, hidden), np.float32)}


def moe(attributes, *, biased=True, inner=INNER):
    rng, columns = np.random.default_rng(0), inner * (2 if "swiglu" in attributes else 1)
    shapes = {"up": (columns, HIDDEN), "down": (HIDDEN, inner)}
    shapes |= {"up_bias": (columns,), "down_bias": (HIDDEN,)} if biased else {}
    weights = {name: np.float32(rng.normal(0, 0.2, (EXPERTS, *shape))) for name, shape in shapes.items()}
    operands = "up, up_bias, down, down_bias" if biased else 'up, "", down'
    return graph(f"com.microsoft.MoE<{attributes}>(x, scores, {operands})"), weights


def qmoe(
    bits,
    block,
    *,
    zero_points=False,
    attributes="",
    hidden=HIDDEN,
    inner=INNER,
    dtype=np.float32,
    routed=False,
):
    rng, weights = np.random.default_rng(0), {}
    for name, columns, depth in (("up", 2 * inner, hidden), ("down", hidden, inner)):
        scales = (EXPERTS, columns, depth // block) if block else (EXPERTS, columns)
        weights[name] = rng.integers(0, 256, (EXPERTS, columns, depth * bits // 8), np.uint8)
        weights[f"{name}_scale"] = dtype(rng.uniform(0.3, 0.6, scales) / 2**bits)
        weights[f"{name}_bias"] = dtype(rng.normal(0, 0.2, (EXPERTS, columns)))
        if zero_points:
            weights[f"{name}_zero"] = rng.integers(
                0, 256, (*scales[:-1], -(-scales[-1] * bits // 8)), np.uint8
            )
    operands = ["x", "scores", "up", "up_scale", "up_bias", "down", "down_scale", "down_bias", *['""'] * 3]
    operands += ["up_zero", "down_zero"] if zero_points else ['""'] * 2
    operands += ['""', "shares"] if routed else []
    settings = f"{GPT_OSS}, k = 2, expert_weight_bits = {bits}{attributes}"
    settings += f", block_size = {block}" if block else ""
    kind = "float" if dtype == np.float32 else "float16"
    more = f", {kind}[T,{EXPERTS}] shares" if routed else ""
    return graph(f"com.microsoft.QMoE<{settings}>({', '.join(operands)})", hidden, kind, more), weights


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize(
    "activation",
    [*(f'activation_type = "{each}"' for each in ("relu", "gelu", "silu", "identity")), SWIGLU, GPT_OSS],
)
def test_moe(check, activation, normalize):
    text, weights = moe(f"{activation}, k = 2, normalize_routing_weights = {normalize}", biased=normalize)
    check(text, tokens(7), initializers=weights, atol=2e-5)


def test_moe_takes_a_batch_of_sequences(check):
    text, weights = moe(f"{GPT_OSS}, k = 3")
    text = text.replace(f"[T,{HIDDEN}]", f"[2,3,{HIDDEN}]").replace("[T,", "[6,")
    check(text, initializers=weights, atol=2e-5)


def test_equal_scores_choose_the_same_experts(check):
    text, weights = moe(f"{SWIGLU}, k = 2")
    check(text, tokens(2) | {"scores": [[0, 0, 0, 0, 0], [1, 2, 1, 1, 0]]}, initializers=weights, atol=2e-5)


def test_swiglu_in_halves_is_the_interleaved_one_reordered(check):
    text, weights = moe(f"{GPT_OSS}, k = 2")
    model = make_model(text, initializers=weights)
    feeds = make_feeds(model)
    halves = {
        name: np.concatenate([weights[name][:, 0::2], weights[name][:, 1::2]], 1)
        for name in ("up", "up_bias")
    }
    (expected,) = reference_outputs(model, [feeds])
    check(
        text.replace("fusion = 1", "fusion = 2"),
        feeds,
        initializers=weights | halves,
        expected=expected,
        atol=2e-5,
    )


def test_an_expert_that_is_not_chosen_leaves_no_trace(check):
    text, weights = moe(f"{SWIGLU}, k = 2")
    weights["down"][0] = np.inf
    (y,) = check(
        text, tokens(2) | {"scores": [[-9, 1, 2, 3, 4], [-9, 4, 3, 2, 1]]}, initializers=weights, atol=2e-5
    )
    assert np.isfinite(y).all()


def test_the_cpu_does_only_the_chosen_experts_arithmetic():
    text, weights = moe(f"{SWIGLU}, k = 2")
    model = make_model(text, initializers=weights)
    session = open_session(model)
    session.run(None, make_feeds(model, tokens(10)))
    assert_placed(session)
    one_expert = 2 * 3 * HIDDEN * INNER
    assert 2 <= coreml.report(session).partitions[0].shapes[0].flops / (10 * one_expert) < 2.5


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    counts=st.lists(st.integers(1, 150), min_size=1, max_size=3),
    k=st.integers(1, EXPERTS),
    inner=st.integers(1, 40),
)
def test_any_number_of_tokens_and_choices(check, counts, k, inner):
    text, weights = moe(f"{GPT_OSS}, k = {k}", inner=inner)
    check(text, [tokens(count) for count in counts], initializers=weights, atol=2e-5, backends=["CPU"])


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("bits", "block"), [(2, 16), (4, 0), (4, 16), (4, 32), (8, 0)])
def test_qmoe(check, bits, block, zero_points):
    text, weights = qmoe(bits, block, zero_points=zero_points)
    check(text, [tokens(1), tokens(21)], initializers=weights, atol=2e-5)


def test_qmoe_with_rows_that_fill_no_block(check):
    text, weights = qmoe(4, 0, hidden=26, inner=10)
    check(text, tokens(3, hidden=26), initializers=weights, atol=2e-5)


@pytest.mark.parametrize(("bits", "attributes"), [(4, ", accuracy_level = 4"), (8, "")])
def test_qmoe_where_onnx_runtime_rounds_the_input_to_int8(check, bits, attributes):
    text, weights = qmoe(bits, 32, attributes=attributes)
    check(text, tokens(5), initializers=weights, atol=4e-2)


def test_qmoe_in_fp16(check):
    text, weights = qmoe(4, 32, dtype=np.float16)
    check(text, initializers=weights, atol=2e-2)


@pytest.mark.parametrize("normalize", [0, 1])
def test_qmoe_with_separate_shares(check, normalize):
    text, weights = qmoe(4, 32, routed=True, attributes=f", normalize_routing_weights = {normalize}")
    shares = np.random.default_rng(1).uniform(0.1, 1, (4, EXPERTS)).astype(np.float32)
    check(text, tokens(4) | {"shares": shares}, initializers=weights, atol=2e-5)


@pytest.mark.parametrize("build", [moe, lambda attributes: qmoe(4, 32, attributes=", use_sparse_mixer = 1")])
def test_the_sparse_mixer_routes_as_usual(check, build):
    text, weights = build(f"{SWIGLU}, k = 2, use_sparse_mixer = 1")
    check(text, initializers=weights, atol=2e-5)


def as_inputs(text, weights, names=None):
    """The model and the feeds that make some weights, or all, inputs."""
    fed = {name: weights[name] for name in names or weights}
    model = make_model(text, initializers={name: x for name, x in weights.items() if name not in fed})
    for name, x in fed.items():
        model.graph.input.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        )
    return model, fed


@pytest.mark.parametrize("names", [None, ["down"], ["up_bias"]])
def test_moe_with_weights_that_are_inputs(check, names):
    model, fed = as_inputs(*moe(f"{GPT_OSS}, k = 2"), names)
    others = {name: x[::-1].copy() for name, x in fed.items()}
    check(model, [tokens(3) | fed, tokens(3) | others], atol=2e-5)
    check(model, [tokens(1) | fed, tokens(700) | fed], atol=2e-5, backends=["CPU"])


@pytest.mark.parametrize(("bits", "block", "names"), [(4, 32, None), (2, 16, ["up"]), (8, 0, ["down_scale"])])
def test_qmoe_with_weights_that_are_inputs(check, bits, block, names):
    model, fed = as_inputs(*qmoe(bits, block, zero_points=True), names)
    check(model, [tokens(1) | fed, tokens(9) | fed], atol=2e-5)


def assert_like_the_shared_kernel(check, text, weights, tolerance, **options):
    """That kernel takes the earlier of equal experts. Fed weights take another way than constants."""
    scores = np.random.default_rng(0).integers(0, 3, (6, EXPERTS)).tolist()
    check(text, {"scores": scores}, initializers=weights, atol=tolerance, **options)
    model, fed = as_inputs(text, weights, ["up", "down"])
    check(model, fed | {"scores": scores[:2]}, atol=tolerance, backends=["CPU"])


@pytest.mark.parametrize(("bits", "normalize", "routed"), [(4, 0, False), (2, 1, False), (4, 1, True)])
def test_qmoe_in_the_tiles_of_a_gpu(check, bits, normalize, routed):
    attributes = f", weights_prepacked = 1, normalize_routing_weights = {normalize}"
    text, weights = qmoe(bits, 32, attributes=attributes, inner=128, routed=routed)
    assert_like_the_shared_kernel(check, text, weights, 2e-5)


def test_qmoe_with_three_bits(check):
    text, weights = qmoe(3, 32, attributes=", weights_prepacked = 0", dtype=np.float16)
    assert_like_the_shared_kernel(check, text, weights, 2e-2)


@pytest.mark.parametrize(
    ("kind", "block", "stored"),
    [("fp4", 32, ml_dtypes.float8_e8m0fnu), ("nvfp4", 16, ml_dtypes.float8_e4m3fn)],
)
def test_qmoe_with_4_bit_floats(check, kind, block, stored):
    """ONNX Runtime rounds what the layers give to bfloat16."""
    text, weights = qmoe(4, block, attributes=f', weights_prepacked = 1, quant_type = "{kind}"')
    text = text.replace('"") }', '"", "", "", up_global, down_global) }')
    for name in ("up", "down"):
        weights[f"{name}_scale"] = (weights[f"{name}_scale"] * 4).astype(stored)
        weights[f"{name}_global"] = np.linspace(0.3, 0.6, EXPERTS, dtype=np.float32)
    assert_like_the_shared_kernel(check, text, weights, 2e-2)


def test_too_many_choices_are_an_error():
    text, weights = moe(f"{SWIGLU}, k = 6")
    model = make_model(text, initializers=weights)
    with pytest.raises(Exception, match="cannot choose k = 6 of 5 experts"):
        open_session(model).run(None, make_feeds(model))
