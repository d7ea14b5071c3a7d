"""Each rewrite and expansion for Core ML, on the Simulator, across the whole range of its operands."""

import numpy as np
import pytest

from harness import assert_placed, make_model, open_session, reference_outputs
from harness.checking import assert_close
from onnxruntime_ep_coreml import CoreMLWarning

NAMES = {np.float32: "float", np.float16: "float16", np.int32: "int32", np.int64: "int64"}
COUNT = 4096


def any_floats(dtype, seed):
    """Random bits, so that every exponent is as likely as any other, and the edges of the type."""
    limits = np.finfo(dtype)
    edges = np.array([0, 1, 2, 3, 0.1, 0.5, 2.5, limits.max, limits.tiny, np.inf, np.nan], dtype)
    edges = np.concatenate([edges, -edges])
    values = np.frombuffer(np.random.default_rng(seed).bytes(COUNT * limits.bits // 8), dtype).copy()
    values[np.isnan(values)] = 7
    pairs = np.meshgrid(edges, edges)[seed % 2].ravel()
    values[: len(pairs)] = pairs
    return values


def any_integers(dtype, seed, bits=32):
    random = np.random.default_rng(seed)
    values = random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), COUNT) >> random.integers(0, bits, COUNT)
    values[:3] = np.roll([-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, 1], seed)
    return values.astype(dtype)


@pytest.fixture
def sweep(check):
    def run(nodes, feeds, **arguments):
        inputs = ", ".join(f"{NAMES[x.dtype.type]}{list(x.shape)} {name}" for name, x in feeds.items())
        return check(f"({inputs}) => (y) {{ {nodes} }}", feeds, backends=["Simulator"], **arguments)

    return run


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_remainder_of_floats_is_exact(sweep, dtype):
    sweep("y = Mod<fmod=1>(a, b)", {"a": any_floats(dtype, 0), "b": any_floats(dtype, 1)}, rtol=0, atol=1e-37)


@pytest.mark.parametrize("precision", ["Float32", "Float16"])
@pytest.mark.parametrize("divisor", [3, -0.1, 2 * np.pi, 1e-20, 3e38])
def test_the_remainder_by_a_constant_is_exact(sweep, divisor, precision):
    arguments = {"initializers": {"b": np.float32(divisor)}, "options": {"Precision": precision}}
    sweep("y = Mod<fmod=1>(a, b)", {"a": any_floats(np.float32, 0)}, rtol=0, atol=1e-37, **arguments)


@pytest.mark.parametrize(("dtype", "bits"), [(np.int32, 32), (np.int64, 30)])
@pytest.mark.parametrize("op", ["Div", "Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor"])
def test_integer_formulas_are_exact(sweep, op, dtype, bits):
    a, b = any_integers(dtype, 0, bits), any_integers(dtype, 1, bits)
    sweep(f"y = {op}(a, b)", {"a": a, "b": np.where(b == 0, 5, b).astype(dtype)})


@pytest.mark.parametrize("to", [2, 3, 4, 5, 9])
def test_a_narrowing_cast_wraps(sweep, to):
    sweep(f"y = Cast<to={to}>(x)", {"x": any_integers(np.int32, 0)})


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("nodes", "steps"),
    [
        ("y = Round(x)", 0),
        ("y = Pow(two, x)", 16),
        ("y = Softplus(x)", 16),
        ("y = LeakyRelu<alpha=1e-9>(x)", 2),
    ],
)
def test_functions_keep_their_relative_accuracy(sweep, nodes, steps, dtype):
    limits = np.finfo(dtype)
    atol = 1e-7 if dtype is np.float16 or "Softplus" in nodes else 1e-37
    feeds, two = {"x": any_floats(dtype, 0)}, {"two": dtype(2)}
    sweep(nodes, feeds, initializers=two, rtol=steps * float(limits.eps), atol=atol)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_hard_swish_is_right_at_any_size(sweep, dtype):
    x = any_floats(dtype, 0)
    sweep("y = HardSwish(x)", {"x": x[np.isfinite(x)]})


@pytest.mark.parametrize("epsilon", [1e-30, 1e-12, 1e-9, 1e-7, 1e-6, 1e-5, 1e-2, 1e10])
@pytest.mark.parametrize("op", ["LayerNormalization", "RMSNormalization"])
def test_a_half_norm_is_right_at_any_size_and_epsilon(sweep, op, epsilon):
    random = np.random.default_rng(0)
    sizes = 2.0 ** np.arange(-25, 14)[:, None]
    noise = random.uniform(-1, 1, (len(sizes), 96))
    x = np.concatenate([noise * sizes, (noise / 100 + 3) * sizes, np.ones_like(noise) * sizes]).astype(
        np.float16
    )
    wide = x.astype(np.float64)
    if op == "LayerNormalization":
        wide -= wide.mean(-1, keepdims=True)
    expected = (wide / np.sqrt((wide**2).mean(-1, keepdims=True) + epsilon)).astype(np.float16)
    arguments = {"initializers": {"g": np.ones(96, np.float16)}, "opset": 23, "expected": [expected]}
    sweep(f"y = {op}<epsilon={epsilon}>(x, g)", {"x": x}, **arguments)


@pytest.mark.parametrize(
    ("channels", "spread", "scale"), [(17, 9, 1 / 8), (64, 9, 1 / 24), (200, 127, 2**-14)]
)
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantised_convolution_is_exact_at_ties(check, channels, spread, scale, per_channel):
    random = np.random.default_rng(0)
    x = random.integers(127 - spread, 128 + spread, (1, channels, 12, 12), np.uint8)
    shape = (16,) if per_channel else ()
    constants = {
        "w": random.integers(127 - spread, 128 + spread, (16, channels, 3, 3), np.uint8),
        "ws": np.full(shape, scale, np.float32),
        "wz": np.full(shape, 127, np.uint8),
        "b": random.integers(-99, 99, 16, np.int32),
        "s": np.float32(0.125),
        "z": np.uint8(3 if spread > 100 else 127),  # with 3, a sum could pass 2^24
        "mid": np.uint8(127),
    }
    graph = f"""(uint8{list(x.shape)} x) => (uint8[] y) {{
        y = QLinearConv<pads = [1, 1, 1, 1]>(x, s, z, w, ws, wz, s, mid, b) }}"""
    check(graph, {"x": x}, initializers=constants)


@pytest.mark.parametrize(
    ("graph", "feeds", "cause"),
    [
        (
            "(float[1,1,5] x, float[1,1,2] w) => (y) { y = Conv<dilations=[2]>(x, w) }",
            {"x": np.float32([[[1, np.inf, 2, 3, 4]]]), "w": np.float32([[[1, 2]]])},
            "dilated convolution",
        ),
        (
            "(int64[1,2] a, int64[2,1] b) => (y) { y = MatMul(a, b) }",
            {"a": np.array([[2**30 + 8, -(2**30)]]), "b": np.array([[2**30], [2**30]])},
            "beyond int32",
        ),
    ],
)
def test_what_a_form_cannot_compute_is_served_by_the_cpu(graph, feeds, cause):
    model = make_model(graph)
    session = open_session(model, Backend="Simulator", VerifyFirstRun="0")
    assert_placed(session)
    with pytest.warns(CoreMLWarning, match=cause):
        assert_close(session.run(None, feeds)[0], reference_outputs(model, [feeds])[0][0])
