"""Precision=Float16: what moves to fp16, what must not, and real models."""

import numpy as np
import pytest

from benchmarks.zoo import MODELS
from benchmarks.zoo.agreement import largest_error
from harness import assert_placed, open_reference, open_session

LOWEST = np.finfo(np.float32).min


def floats(*values):
    return np.array(values, np.float32)


def weights(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def test_a_network_is_cast_at_its_edges_only(legalise):
    result = legalise(
        """(float[1,2,6,6] x) => (float[1,3,4,5] y) {
            c = Conv(x, w) r = Relu(c) m = MatMul(r, v) y = Softmax(m) }""",
        initializers={"w": weights(3, 2, 3, 3) / 4, "v": weights(4, 5)},
        fp16=True,
    )
    casts = [(op.inputs["x"][0].dtype, op.outputs[0].dtype) for op in result.ops("cast")]
    assert [cast for cast in casts if "fp32" in cast] == [("fp32", "fp16"), ("fp16", "fp32")]
    assert result.ops("conv")[0].inputs["weight"][0].dtype == "fp16"


@pytest.mark.parametrize("scale", [1e6, 1e-9])
def test_a_constant_outside_fp16_keeps_its_ops_in_fp32(legalise, scale):
    result = legalise(
        "(float[4] x) => (float[4] y) { a = Mul(x, s) b = Abs(a) c = Sqrt(b) d = Add(c, c) y = Mul(d, t) }",
        initializers={"s": floats(scale), "t": floats(scale**-0.5)},
        fp16=True,
    )
    assert result.dtypes("sqrt") == ["fp32"]


@pytest.mark.parametrize("masked", [LOWEST, -1e9])
@pytest.mark.parametrize(
    "nodes",
    [
        "f = Cast<to=1>(m) n = Sub(one, f) bias = Mul(n, low) s = Add(x, bias)",
        "b = Cast<to=9>(m) s = Where(b, x, low)",
    ],
)
def test_a_fully_masked_row_stays_finite_and_softmax_in_fp16(legalise, nodes, masked):
    result = legalise(
        f"(float[2,4] x, int64[2,4] m) => (float[2,4] y) {{ {nodes} y = Softmax(s) }}",
        {"m": np.array([[1, 1, 0, 0], [0, 0, 0, 0]])},
        initializers={"low": floats(masked), "one": floats(1)},
        fp16=True,
    )
    assert result.dtypes("softmax") == ["fp16"]


def test_a_mask_value_that_is_an_output_is_not_saturated(legalise):
    legalise(
        "(float[4] x, bool[4] m) => (float[4] s, float[4] y) { s = Where(m, x, low) y = Softmax(s) }",
        {"m": np.array([True, False, True, False])},
        initializers={"low": floats(LOWEST)},
        fp16=True,
    )


def test_a_missing_bound_does_not_keep_a_clip_in_fp32(legalise):
    result = legalise(
        "(float[4] x) => (float[4] y) { y = Clip(x, low) }", initializers={"low": floats(0.5)[0]}, fp16=True
    )
    assert result.dtypes("maximum") == ["fp16"]


def test_positions_stay_exact_up_to_their_sine(legalise):
    legalise(
        "(int64[3,1] p) => (float[3,4] y) { f = Cast<to=1>(p) a = MatMul(f, rates) y = Sin(a) }",
        {"p": np.array([[2049], [4099], [70001]])},
        initializers={"rates": floats([1, 0.3, 0.1, 0.03])},
        fp16=True,
    )


def test_an_image_of_bytes_reaches_fp16(legalise):
    result = legalise(
        "(uint8[1,2,4,4] x) => (float[] y) { f = Cast<to=1>(x) n = Div(f, top) y = Conv(n, w) }",
        initializers={"top": floats(255), "w": weights(3, 2, 3, 3)},
        fp16=True,
    )
    assert result.dtypes("conv") == ["fp16"]


def test_an_integer_accumulation_never_passes_through_fp16(legalise):
    legalise(
        """(uint8[2,64] x, float[2,1] s) => (float[2,3] y) {
            i = MatMulInteger(x, w) f = Cast<to=1>(i) y = Mul(f, s) }""",
        {"x": np.full((2, 64), 250, np.uint8), "s": floats([1e-3], [2e-3])},
        initializers={"w": np.full((64, 3), 200, np.uint8)},
        fp16=True,
    )


def test_what_becomes_an_integer_is_computed_in_fp32(legalise):
    legalise(
        "(float[2] x) => (int64[2] y) { a = Mul(x, three) y = Cast<to=7>(a) }",
        {"x": floats(2049.1, 0.9999)},
        initializers={"three": floats(3)},
        fp16=True,
        rtol=0,
    )


def test_the_logarithm_of_a_small_probability_is_finite(legalise):
    legalise(
        "(float[3] x) => (float[3] y) { p = Softmax(x) y = Log(p) }", {"x": floats(0, 20, 40)}, fp16=True
    )


def test_the_phase_of_a_quiet_signal_is_finite(legalise):
    legalise(
        """(float[2,4] x) => (float[2,3] y) {
            re = MatMul(x, c) im = MatMul(x, s) slope = Div(im, re) y = Atan(slope) }""",
        {"x": weights(2, 4) * floats([1], [1e-9])},
        initializers={"c": weights(4, 3), "s": weights(3, 4).T.copy()},
        fp16=True,
    )


def test_a_sum_of_squares_does_not_overflow(legalise):
    legalise(
        "(float[3] x) => (float[3] y) { q = Mul(x, x) s = ReduceSum(q) n = Sqrt(s) y = Div(x, n) }",
        {"x": floats(300, -4000, 20)},
        fp16=True,
    )


def test_softplus_takes_its_stable_form(legalise):
    result = legalise(
        "(float[4] x) => (float[4] y) { y = Softplus(x) }", {"x": floats(-30, 0, 11, 900)}, fp16=True
    )
    assert not result.ops("softplus")


@pytest.mark.parametrize("size", [0, 1e-4, 1, 3000])
def test_rms_norm_works_in_fp16_at_any_size(legalise, size):
    result = legalise(
        "(float[2,8] x) => (float[2,8] y) { y = RMSNormalization<epsilon=1e-6>(x, g) }",
        {"x": weights(2, 8) * np.float32(size)},
        initializers={"g": weights(8)},
        opset=23,
        fp16=True,
    )
    assert result.dtypes("rsqrt") == ["fp16"]


def test_a_tiny_epsilon_does_not_round_to_zero(legalise):
    legalise(
        "(float[1,4] x) => (float[1,4] y) { y = LayerNormalization<epsilon=1e-12>(x, g) }",
        {"x": floats([2, 2, 2, 2])},
        initializers={"g": weights(4)},
        fp16=True,
    )


def simulate(model, feed, precision, target, cache):
    """Our outputs and ONNX Runtime's. Any node or run that leaves the Simulator is an error."""
    options = {"Precision": precision, "ModelCacheDirectory": cache, "Target": target}
    ours = open_session(model.path(), Backend="Simulator", CPUFallback="0", VerifyFirstRun="0", **options)
    assert_placed(ours)
    theirs = open_reference(model.path())
    return ours.run(None, feed)[0], theirs.run(None, feed)[0]


PRECISIONS = pytest.mark.parametrize(("precision", "tolerance"), [("Float32", 1e-4), ("Float16", 5e-2)])


@PRECISIONS
def test_minilm_keeps_its_embeddings(precision, tolerance, target, tmp_path):
    model = MODELS["minilm"]
    padded_batch = model.feeds()[-1]
    got, want = simulate(model, padded_batch, precision, target, tmp_path)
    assert largest_error(got, want) < tolerance
    assert (largest_error(got, want) > 1e-4) == (precision == "Float16")
    ours, theirs = ((states * padded_batch["attention_mask"][..., None]).sum(1) for states in (got, want))
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    assert cosines.min() > 0.999


@pytest.mark.zoo
@PRECISIONS
def test_resnet_keeps_its_classes(precision, tolerance, target, tmp_path):
    model = MODELS["resnet50"]
    got, want = simulate(model, model.feeds()[-1], precision, target, tmp_path)
    assert largest_error(got, want) < tolerance
    np.testing.assert_array_equal(got.argmax(1), want.argmax(1))
