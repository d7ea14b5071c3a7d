"""The gates, hyper-connections and multimodal rotary embedding of ONNX Runtime's language models."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from harness import make_model, open_reference, open_whole, session_options
from harness.releases import released_before
from harness.stored_types import run_on_stored_types

pytestmark = pytest.mark.skipif(released_before(1, 32), reason="this release lacks the operators")


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def test_gated_add(check_node):
    check_node("com.microsoft.GatedAdd", (2, 3, 5), (2, 3, 5), (2, 3, 1))


def test_gated_rms_norm_normalises_each_head_where_squares_overflow_fp16(check_node):
    x, scale, gate = (normal(*shape, dtype=np.float16) for shape in [(2, 12), (4,), (2, 12)])
    check_node("com.microsoft.GatedRMSNorm", x * 1000, scale, gate, tolerance=2e-3)


def test_the_scale_of_scaled_silu_overrides_alpha(check_node):
    check_node("com.microsoft.ScaledSiLU", (2, 5), np.float16(0.3), alpha=7.0)


def test_linear_attention_gate(check_node):
    a = np.float32([[[-100, 0, 100], [1, -2, 3]]])
    check_node("com.microsoft.LinearAttentionGate", a, (3,), (3,), (1, 2, 3), outputs=2)


def test_engram_gate_is_a_half_where_key_and_query_are_orthogonal(check_node):
    key, query = np.float32([[[[1, 2, 3], [1, 5, 2]]]]), np.float32([[[[5, -1, -1], [2, 1, 1]]]])
    ones, value = np.ones((2, 3), np.float32), np.ones((1, 1, 3), np.float32)
    y, _ = check_node("com.microsoft.EngramGate", key, query, value, ones, ones, (2, 3), outputs=2)
    assert (y[0, 0, 0] == 0.5).all()


def test_a_block_between_hyper_connections(check):
    check("""(float[2, 12] x, float[12] scale, float[2, 12] pre, float[2, 3] post,
        float[2, 3, 3] mix) => (y) {
        normed = com.microsoft.BranchwiseRMSNorm<num_branches = 3>(x, scale)
        block = com.microsoft.HyperConnectionPreMix<num_branches = 3, reduction_scale = 0.25>(normed, pre)
        y = com.microsoft.HyperConnectionPostMix<num_branches = 3>(x, block, post, mix) }""")


@pytest.mark.parametrize("layout", [0, 1])
def test_multimodal_rotary_embedding(check_node, layout):
    positions = np.arange(18).reshape(3, 2, 3)
    attributes = {"mrope_section": [3, 1, 4], "mrope_layout": layout, "num_heads": 2}
    check_node("com.microsoft.MRotaryEmbedding", (2, 3, 32), positions, (18, 8), (18, 8), **attributes)


@pytest.mark.parametrize(
    ("node", "shapes"),
    [
        ("ScaledSiLU<alpha = 0.3>", [(200,)]),
        ("GatedRMSNorm", [(3, 8), (4,), (3, 8)]),
        ("BranchwiseRMSNorm", [(3, 2, 8), (2, 8)]),
        ("HyperConnectionPreMix", [(3, 2, 8), (3, 2)]),
        ("HyperConnectionPostMix", [(3, 2, 8), (3, 8), (3, 2), (3, 2, 2)]),
        ('GatedDeltaNet<update_rule = "linear">', [(1, 3, 2, 4)] * 3),
    ],
)
def test_bfloat16_rounds_as_in_onnx_runtime(node, shapes):
    feeds = {f"x{i}": normal(*shape, dtype=ml_dtypes.bfloat16) for i, shape in enumerate(shapes)}
    model = make_model(f"() => (y) {{ y = com.microsoft.{node}({', '.join(feeds)}) }}")
    model.graph.input.extend(
        helper.make_tensor_value_info(name, TensorProto.BFLOAT16, x.shape) for name, x in feeds.items()
    )
    session = open_whole(model, session_options(optimize=False), Backend="CPU")
    (ours,), (theirs,) = (run_on_stored_types(each, feeds) for each in (session, open_reference(model)))
    assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize(
    ("node", "shapes", "message"),
    [
        ("GatedAdd", [(2, 3), (2, 3), (1, 1)], r"gate must be \[2, 1\]"),
        ("GatedRMSNorm", [(2, 8), (3,), (2, 8)], "3 elements does not divide"),
        ("ScaledSiLU", [(2,), (2,)], r"scale must be \[\]"),
        ("LinearAttentionGate", [(2, 4), (3,), (4,)], "dt_bias must have 4 elements"),
        ("EngramGate", [(1, 1, 2, 3), (1, 1, 2, 3), (1, 1, 3), (3,), (2, 3)], "key_norm_scale must be"),
        ("BranchwiseRMSNorm<num_branches = 3>", [(2, 8)], "into 3 branches"),
        ("HyperConnectionPreMix", [(2, 3, 4), (2, 4)], "pre_mix must be"),
    ],
)
def test_a_wrong_shape_is_named(node, shapes, message):
    feeds = {f"x{i}": normal(*shape) for i, shape in enumerate(shapes)}
    inputs = ", ".join(f"float[] {name}" for name in feeds)
    model = make_model(f"({inputs}) => (float[] y) {{ y = com.microsoft.{node}({', '.join(feeds)}) }}")
    with pytest.raises(Exception, match=message):
        open_whole(model, Backend="CPU").run(None, feeds)


@pytest.mark.parametrize("position", [-1, 4])
def test_a_multimodal_position_outside_the_tables_is_an_error(position):
    model = make_model("""(float[1, 1, 1, 6] x, int64[3, 1, 1] at, float[4, 3] table) => (y) {
        y = com.microsoft.MRotaryEmbedding<mrope_section = [1, 1, 1]>(x, at, table, table) }""")
    feeds = {"x": normal(1, 1, 1, 6), "at": np.int64([[[0]], [[1]], [[position]]]), "table": normal(4, 3)}
    with pytest.raises(Exception, match=f"position {position} is out of range"):
        open_whole(model, Backend="CPU").run(None, feeds)
