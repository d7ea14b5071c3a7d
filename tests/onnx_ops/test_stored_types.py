"""The types that are only storage, and what doubles and unsigned integers do beyond ONNX's node cases."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnxruntime_ep_coreml as coreml
from harness import assert_placed, make_model, open_reference, open_session, session_options
from harness.releases import needs_1_32, released_before
from harness.stored_types import run_on_stored_types

FLOAT8 = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e5m2fnuz,
]
SHORT_INTEGERS = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]
WHOLE = [
    np.float64,
    np.float32,
    np.float16,
    np.uint64,
    np.uint32,
    np.int64,
    np.int32,
    np.int16,
    np.uint8,
    np.bool_,
]
CPU = {"backends": ["CPU"]}
pytestmark = pytest.mark.skipif(released_before(1, 25), reason="this release lacks some of the types")


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def assert_same(nodes, feeds, opset=25, **initializers):
    """Every bit of y counts, but for those of a NaN."""
    model = make_model(f"() => () {{ {nodes} }}", opset=opset, initializers=initializers)
    model.graph.input.extend(
        helper.make_tensor_value_info(n, code(a.dtype), a.shape) for n, a in feeds.items()
    )
    model.graph.output.append(helper.make_empty_tensor_value_info("y"))
    session = open_session(model, session_options(optimize=False))
    assert_placed(session)
    (ours,), (theirs,) = (
        run_on_stored_types(each, feeds)
        for each in (session, open_reference(model, session_options(optimize=False)))
    )
    assert ours.dtype == theirs.dtype
    if ours.dtype.kind not in "iub":
        ours, theirs = np.float64(ours), np.float64(theirs)
        np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[ours == 0]))
    np.testing.assert_array_equal(ours, theirs)


def awkward_floats():
    """Every bfloat16, which includes each tie and limit of the shorter floats, and the floats around them."""
    bits = np.arange(2**16, dtype=np.uint32) << 16
    return np.concatenate([bits, bits + 1, bits - 1, bits + 0x8000]).view(np.float32)


@pytest.mark.parametrize("dtype", [*FLOAT8, ml_dtypes.bfloat16])
def test_floats_round_and_saturate_as_in_onnx_runtime(dtype):
    assert_same(f"y = Cast<to = {code(dtype)}>(x)", {"x": awkward_floats()})


@pytest.mark.parametrize("dtype", FLOAT8)
def test_without_saturation_floats_overflow_as_onnx_says(check, dtype):
    """ONNX Runtime does not, just above the largest value."""
    graph = f"""(float[N] x) => (float[N] y) {{
        a = Cast<to = {code(dtype)}, saturate = 0>(x)  y = Cast<to = 1>(a) }}"""
    x = awkward_floats()
    with np.errstate(invalid="ignore"):
        check(graph, {"x": x}, expected=[np.float32(x.astype(dtype))], rtol=0, atol=0, **CPU)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
@needs_1_32
def test_powers_of_two_round_in_each_mode(mode, saturate):
    x = awkward_floats()
    assert_same(f'y = Cast<to = 24, saturate = {saturate}, round_mode = "{mode}">(x)', {"x": x})


@pytest.mark.parametrize("dtype", [*FLOAT8, ml_dtypes.float8_e8m0fnu])
@needs_1_32
def test_every_code_is_decoded(dtype):
    assert_same("y = Cast<to = 1>(x)", {"x": np.arange(256, dtype=np.uint8).view(dtype)})


@pytest.mark.parametrize("dtype", SHORT_INTEGERS)
def test_short_integers_are_packed_moved_and_unpacked(dtype):
    nodes = f"a = Cast<to = {code(dtype)}>(x)  b = Transpose(a)  y = Cast<to = 7>(b)"
    assert_same(nodes, {"x": np.arange(-301, 302, dtype=np.int32).reshape(67, 9)})
    assert_same(nodes, {"x": np.arange(-37, 38, dtype=np.float32).reshape(5, 15) / 4})


@pytest.mark.parametrize("dtype", [*FLOAT8, *SHORT_INTEGERS])
def test_activations_are_quantised_to_every_type(dtype):
    x = np.random.default_rng(0).standard_normal((5, 3, 7), np.float32) * np.float32([1, 9, 9e4])[:, None]
    zero = numpy_helper.from_array(np.int8([0, dtype in SHORT_INTEGERS, 0]).astype(dtype))
    nodes = "q = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(q, scale, zero)"
    assert_same(nodes, {"x": x}, scale=np.float32([0.3, 1, 2]), zero=zero)


@pytest.mark.parametrize("dtype", [np.float64, np.uint64, np.uint32])
def test_wide_types_are_cast_from_and_to_all_others(dtype):
    x = np.array([0, 1, 0.75, 100.5, 127, 1 + 2**-11 + 2**-40, 2**-25 + 2**-60])
    for other in WHOLE:
        assert_same(f"y = Cast<to = {code(other)}>(x)", {"x": x.astype(dtype)})
        assert_same(f"y = Cast<to = {code(dtype)}>(x)", {"x": x.astype(other)})


@pytest.mark.parametrize("dtype", [np.uint64, np.uint32])
@pytest.mark.parametrize(
    "op", ["Div", "Mod", "Max", "Min", "Less", "GreaterOrEqual", "Mul", "Sub", "BitwiseXor", "MatMul"]
)
def test_unsigned_integers_use_their_top_bit(op, dtype):
    random = np.random.default_rng(0)
    a, b = random.integers(1, np.iinfo(dtype).max, (2, 9, 9), dtype)
    assert_same(f"y = {op}(a, b)", {"a": a, "b": (b >> random.integers(0, 20, b.shape, dtype)) | dtype(1)})


@pytest.mark.parametrize(
    ("source", "target"), [(np.float32, np.int32), (np.int64, np.float64), (np.float16, np.uint16)]
)
def test_bits_are_read_as_another_type(source, target):
    nodes = f"a = Abs(x)  b = BitCast<to = {code(target)}>(a)  y = Concat<axis = 0>(b, b)"
    assert_same(nodes, {"x": np.arange(-9, 9).astype(source)}, opset=26)


@pytest.mark.kernels
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (3, 21, 50), (5, 0, 3), (201, 300, 197)])
def test_doubles_are_multiplied_in_double_precision(check, m, k, n):
    graph = f"""(double[2,{m},{k}] a, double[{k},{n}] b, double[3,1,{n},5] c) => (double[] y) {{
        p = MatMul(a, b)  y = MatMul(p, c) }}"""
    check(graph, rtol=0, atol=1e-11, **CPU)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("op", "function"),
    [("Exp", np.exp), ("Tanh", np.tanh), ("Round", np.rint), ("Floor", np.floor), ("Ceil", np.ceil)],
)
def test_functions_of_doubles_hold_over_their_range(check, op, function):
    x = np.concatenate([np.linspace(-750, 715, 5861), [np.nan, np.inf, -np.inf, 1e-300, 1e300, 2**52 + 1]])
    with np.errstate(over="ignore"):
        check(
            f"(double[N] x) => (double[N] y) {{ y = {op}(x) }}",
            {"x": x},
            expected=[function(x)],
            rtol=1e-15,
            atol=5e-324,
            **CPU,
        )


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    "node", ["ReduceL2(x, axes)", "ReduceLogSum(x, axes)", "ReduceLogSumExp(x, axes)", "Pow(x, power)"]
)
@needs_1_32
def test_roots_and_logarithms_of_integers_are_those_of_doubles(check, dtype, node):
    graph = (
        f"({dtype}[50,3] x) => ({dtype}[] y) <int64[1] axes = {{1}}, float power = {{0.5}}> {{ y = {node} }}"
    )
    x = np.random.default_rng(0).integers(1, 9 if "Exp" in node else 2**30, (50, 3)).astype(dtype)
    check(graph, {"x": x}, **CPU)


MIXED = """(float[4,4] x) => (float[4,4] y) {
    a = MatMul(x, x)  b = Cast<to = 11>(a)  c = Sqrt(b)  d = Cast<to = 1>(c)  y = MatMul(d, x) }"""


def test_doubles_cut_a_model_on_core_ml_alone(check):
    feeds = {"x": np.float32(np.arange(16).reshape(4, 4))}
    check(MIXED, feeds, **CPU)
    check(MIXED, feeds, backends=["Simulator"], partitions=2, left=["Cast", "Sqrt"])
    reasons = {
        each.reason for each in coreml.explain(make_model(MIXED), options={"Backend": "Simulator"}).refusals
    }
    assert reasons == {"it uses double, a type that Core ML lacks"}


def test_weights_of_any_type_reach_core_ml(check):
    weight = np.random.default_rng(0).standard_normal((16, 16))
    check(
        """(float[2,16] x) => (float[2,16] y) <float scale = {0.5}> {
            a = Cast<to = 1>(brain)  b = DequantizeLinear(byte, scale)  c = Cast<to = 1>(wide)
            w = Sum(a, b, c)  y = MatMul(x, w) }""",
        initializers={
            "brain": weight.astype(ml_dtypes.bfloat16),
            "byte": weight.astype(FLOAT8[0]),
            "wide": weight,
        },
    )
