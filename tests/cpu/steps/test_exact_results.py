"""Where ONNX Runtime's result is exact, the rounding of our shortcuts must not show."""

import numpy as np
import pytest

from harness import make_model, reference_outputs

pytestmark = pytest.mark.kernels

# Input shape, kernel and dilation. Together they reach each way to run Winograd's transforms.
LAYERS = {
    "3x3": ([2, 16, 30, 29], [3, 3], 1),
    "3x3 on few tiles": ([1, 96, 14, 14], [3, 3], 1),
    "dilated 3x3": ([1, 32, 33, 31], [3, 3], 2),
    "5x5": ([1, 64, 26, 27], [5, 5], 1),
    "3 taps": ([1, 64, 700], [3], 1),
    "dilated 7 taps": ([1, 32, 900], [7], 3),
    "11 taps on few tiles": ([1, 256, 200], [11], 1),
}


def layer(name, body, result="float"):
    """A model around a convolution `CONV(input, w)` that keeps its size."""
    shape, kernel, dilation = LAYERS[name]
    pads = [size // 2 * dilation for size in kernel] * 2
    conv = f"Conv<pads={pads}, dilations={[dilation] * len(kernel)}>"
    sizes = ",".join("?" * len(shape))
    return f"(float{shape} x) => ({result}[{sizes}] y) {{ {body.replace('CONV', conv)} }}"


def filters(name, outputs=None):
    shape, kernel, _ = LAYERS[name]
    size = [outputs or shape[1], shape[1], *kernel]
    return np.random.default_rng(1).normal(0, np.prod(size[1:]) ** -0.5, size).astype(np.float32)


def sparse(name):
    """A few positions hold values, so most windows are all zeros but few tiles are."""
    shape, kernel, _ = LAYERS[name]
    rng = np.random.default_rng(2)
    used = rng.random([shape[0], 1, *shape[2:]]) < 0.5 / np.prod(kernel)
    return (rng.normal(size=shape) * used).astype(np.float32)


@pytest.mark.parametrize("name", LAYERS)
def test_the_root_of_a_sum_of_squares(check, name):
    model = layer(name, "s = Mul(x, x) c = CONV(s, w) y = Sqrt(c)")
    x = sparse(name) * np.logspace(-3, 3, LAYERS[name][0][-1], dtype=np.float32)
    check(model, {"x": x}, initializers={"w": np.abs(filters(name))}, atol=0)


@pytest.mark.parametrize("name", LAYERS)
def test_a_dilated_mask(check, name):
    constants = {"w": np.ones_like(filters(name)), "zero": np.float32(0)}
    model = layer(name, "c = CONV(x, w) y = Greater(c, zero)", "bool")
    check(model, {"x": (sparse(name) > 0).astype(np.float32)}, initializers=constants)


@pytest.mark.parametrize("name", LAYERS)
def test_sums_of_integers_are_integers(check, name):
    x = np.random.default_rng(0).integers(0, 9, LAYERS[name][0]).astype(np.float32)
    w = np.round(filters(name) * 200) / 4
    check(layer(name, "y = CONV(x, w)"), {"x": x}, initializers={"w": w}, rtol=0, atol=0)


@pytest.mark.parametrize("outputs", [None, 20, 12])
@pytest.mark.parametrize("name", LAYERS)
def test_zeros_and_signs_leave_the_partition_as_they_are(check, name, outputs):
    w = filters(name, outputs)
    w[::2, ..., 0] = 0  # as in a causal filter, which gives zeros even where its window holds values
    model, feeds = make_model(layer(name, "y = CONV(x, w)"), initializers={"w": w}), {"x": sparse(name)}
    (y,) = check(model, feeds)
    (expected,) = reference_outputs(model, [feeds])[0]
    assert (expected == 0).any()
    np.testing.assert_array_equal(np.sign(y), np.sign(expected))


@pytest.mark.parametrize("special", [np.nan, np.inf, -3e38, 1e20])
@pytest.mark.parametrize("name", LAYERS)
def test_one_extreme_value_stays_in_its_windows(check, name, special):
    x = np.random.default_rng(0).normal(size=LAYERS[name][0]).astype(np.float32)
    x.flat[[0, x.size // 3 + 7, x.size - 2]] = special
    model = layer(name, "n = Neg(x) c = CONV(x, w) a = Add(c, n) y = Relu(a)")
    check(model, {"x": x}, initializers={"w": filters(name)}, rtol=1e-3, atol=1e-4, backends=["CPU"])


@pytest.mark.parametrize(
    "product",
    ["Conv(x, w)", "MatMul(x, m)"],
)
@pytest.mark.parametrize("order", ["a = Mul(p, s) y = Add(a, b)", "a = Add(p, n) y = Mul(a, s)"])
def test_nothing_is_folded_into_a_count(check, product, order):
    by_channel = (16, 1, 1) if "Conv" in product else (16,)
    count = 144 if "Conv" in product else 9
    constants = {
        "w": np.ones((16, 16, 3, 3), np.float32),
        "m": np.ones((9, 16), np.float32),
        "s": np.full(by_channel, 1 / count, np.float32),
        "b": np.full(by_channel, -1, np.float32),
        "n": np.full(by_channel, -count, np.float32),
    }
    model = f"(float[1,16,9,9] x) => (float[1,16,?,?] y) {{ p = {product} {order} }}"
    (y,) = check(model, {"x": np.ones((1, 16, 9, 9), np.float32)}, initializers=constants, backends=["CPU"])
    assert not y.any()


def test_ones_average_to_one(check):
    model = (
        "(float[1,16,41,3] x) => (float[1,16,1,3] y) { a = AveragePool<kernel_shape=[41,1]>(x) y = Floor(a) }"
    )
    (y,) = check(model, {"x": np.ones((1, 16, 41, 3), np.float32)})
    assert (y == 1).all()


def test_equal_values_normalise_to_zero(check):
    model = """(float[9,41] x) => (float[9,41] y) <float tiny = {1e-12}, int64[1] last = {-1}> {
        m = ReduceMean(x, last) d = Sub(x, m) q = Mul(d, d) v = ReduceMean(q, last) e = Add(v, tiny)
        r = Sqrt(e) y = Div(d, r) }"""
    (y,) = check(model, {"x": np.repeat(np.arange(9, dtype=np.float32), 41).reshape(9, 41)}, backends=["CPU"])
    assert not y.any()


def test_gelu_ends_in_zero(check):
    model = """(float[5] x) => (float[5] y) <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        a = Div(x, root) e = Erf(a) g = Add(e, one) p = Mul(x, g) y = Mul(p, half) }"""
    check(model, {"x": [-6, -40, -3e38, -np.inf, np.inf]}, atol=0, backends=["CPU"])
