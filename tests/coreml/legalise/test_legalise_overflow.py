"""An fp16 overflow that no output would show raises the guard, on any run. A mask does not."""

import numpy as np
import pytest

from harness import assert_placed, make_model, open_session, reference_outputs
from harness.checking import assert_close
from harness.serving import program
from harness.sessions import session_options
from onnxruntime_ep_coreml import CoreMLWarning

LOWEST = np.finfo(np.float32).min
ROW = np.float32([[1, -2, 3, -4]])
CONSTANTS = {
    "w": np.eye(4, dtype=np.float32) * 100,
    "small": np.float32(1e-4),
    "big": np.float32(6e4),
    "beyond": np.float32(1e5),
    "one": np.float32(1),
    "low": np.float32(-100),
    "high": np.float32(100),
}


def in_fp16(model):
    options = {"Backend": "Simulator", "Precision": "Float16"}
    session = open_session(model, session_options(optimize=False), **options)
    assert_placed(session)
    return session


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Clip(s, low, high)",
        "t = Mul(s, small) u = Mul(t, high) y = Sigmoid(u)",
        "t = Div(s, high) y = Tanh(t)",
        "y = Div(big, p)",
        "y = Reciprocal(s)",
        "y = Greater(s, high)",
        "y = Min(s, high)",
        "n = Neg(s) t = Add(n, high) y = Relu(t)",
        "n = Neg(s) y = Softmax(n)",
        "n = Neg(s) y = Exp(n)",
        "y = ReduceMin(s)",
        "y = IsInf(s)",
        "t = Softmax(s) n = IsNaN(t) y = Where(n, one, t)",
        "t = Sub(s, big) y = Sign(t)",
        "y = Greater(p, beyond)",
        "y = ArgMax<axis=1>(s)",
    ],
)
def test_a_hidden_overflow_on_a_later_run_is_served_by_the_cpu(nodes):
    graph = f"(float[1,4] x) => (y) {{ p = MatMul(x, w) s = Mul(p, small) {nodes} }}"
    model = make_model(graph, initializers=CONSTANTS)
    runs = [{"x": ROW}, {"x": np.float32([[700, 710, 650, 640]])}, {"x": ROW * 2}]
    first, large, last = (outputs[0] for outputs in reference_outputs(model, runs))
    session = in_fp16(model)
    assert_close(session.run(None, runs[0])[0], first, rtol=1e-2, atol=1e-2)
    with pytest.warns(CoreMLWarning, match="inside the model"):
        assert_close(session.run(None, runs[1])[0], large)
    assert_close(session.run(None, runs[2])[0], last, rtol=1e-2, atol=1e-2)
    assert (program(session).state, program(session).runs) == ("loaded", 2)


@pytest.mark.parametrize(("dtype", "value"), [("float", 70000), ("float16", 700)])
def test_an_input_or_a_half_model_can_overflow_too(dtype, value):
    nodes = "s = Mul(x, small)" if dtype == "float" else "p = Mul(x, high) s = Mul(p, small)"
    numpy_type = np.float32 if dtype == "float" else np.float16
    constants = {name: CONSTANTS[name].astype(numpy_type) for name in ("small", "high")}
    session = in_fp16(
        make_model(f"({dtype}[2] x) => (y) {{ {nodes} y = Min(s, high) }}", initializers=constants)
    )
    session.run(None, {"x": np.ones(2, numpy_type)})
    with pytest.warns(CoreMLWarning, match="inside the model"):
        np.testing.assert_allclose(session.run(None, {"x": np.full(2, value, numpy_type)})[0], 7, rtol=1e-2)


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Tanh(x) b = Mul(a, high) y = Clip(b, low, one)",
        "a = Mul(x, high) y = Sigmoid(a)",
        "a = MatMul(x, w) b = MatMul(a, w) y = Add(a, b)",
    ],
)
def test_nothing_is_tested_where_no_overflow_can_hide(legalise, nodes):
    graph = f"(float[1,4] x) => (y) {{ {nodes} }}"
    assert not legalise(
        graph, {"x": ROW * (1 if "MatMul" in nodes else 300)}, initializers=CONSTANTS, fp16=True
    ).is_guarded


def test_a_sigmoid_that_is_written_out_does_not_overflow(legalise):
    graph = "(float[1,4] x) => (y) { a = Neg(x) b = Exp(a) c = Add(b, one) y = Div(one, c) }"
    legalise(graph, {"x": ROW * 10}, initializers=CONSTANTS, fp16=True)


def test_a_nan_or_infinity_of_the_callers_is_no_overflow(legalise):
    legalise(
        "(float[4] x) => (y) { n = IsNaN(x) i = IsInf(x) bad = Or(n, i) y = Where(bad, one, x) }",
        {"x": np.float32([np.nan, np.inf, -np.inf, 2])},
        initializers=CONSTANTS,
        fp16=True,
    )


KEEP = np.array([[1, 1, 0, 0], [1, 0, 1, 1], [0, 0, 0, 0]], bool)
MASKINGS = {
    "chosen": "s = Where(keep, p, fill)",
    "added": "m = Where(keep, zero, fill) s = Add(p, m)",
    "fed": "s = Add(p, mask)",
    "twice": "m = Where(keep, zero, fill) t = Add(p, m) s = Add(t, causal)",
}


def masked_softmax(masking, fill, size):
    """A model whose last row is masked throughout, and its feeds."""
    graph = f"""(float[3,4] x, bool[3,4] keep, float[3,4] mask) => (y) {{
        p = MatMul(x, w) {MASKINGS[masking]} t2 = Softmax(s) n = IsNaN(t2) y = Where(n, zero, t2) }}"""
    constants = {"w": np.eye(4, dtype=np.float32), "zero": np.float32(0), "fill": np.float32(fill)}
    constants["causal"] = np.float32([0, 0, 0, -np.inf])
    x = np.float32([[1, 2, size, 3], [0, size, 1, 2], [30, -20, 10, 0]])
    feeds = {"x": x, "keep": KEEP, "mask": np.where(KEEP, 0, fill).astype(np.float32)}
    return make_model(graph, initializers=constants), feeds


@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e12])
@pytest.mark.parametrize("masking", MASKINGS)
def test_a_mask_is_no_overflow(legalise, masking, fill):
    assert legalise(*masked_softmax(masking, fill, 1000), fp16=True).dtypes("softmax") == ["fp16"]


def test_a_score_that_would_outweigh_its_saturated_mask_is_served_by_the_cpu():
    model, feeds = masked_softmax("added", -1e6, 40000)
    session = in_fp16(model)
    with pytest.warns(CoreMLWarning, match="too large a score"):
        assert_close(session.run(None, feeds)[0], reference_outputs(model, [feeds])[0][0])


def test_scores_that_are_all_below_a_saturated_mask_keep_their_order(legalise):
    legalise(
        "(float[1,4] x, float[1,4] cost) => (y) { m = Mul(cost, steep) s = Add(x, m) y = Softmax(s) }",
        {"x": ROW, "cost": np.float32([[3, 1, 2, 4]])},
        initializers={"steep": np.float32(-1e6)},
        fp16=True,
    )


def test_a_half_model_takes_its_own_masks(legalise):
    mask = np.float16([[0, -np.inf, 0, -65504]])
    legalise(
        "(float16[1,4] x, float16[1,4] mask) => (y) { p = MatMul(x, w) s = Add(p, mask) y = Softmax(s) }",
        {"x": ROW.astype(np.float16), "mask": mask},
        initializers={"w": CONSTANTS["w"].astype(np.float16)},
    )
