"""Decomposed norms and activations become one op, and their near misses stay as they are."""

import numpy as np
import pytest

from harness.programs import ops_of

NUMBERS = {
    "half": 0.5, "one": 1, "two": 2, "three": 3, "zero": 0, "six": 6, "sixth": 1 / 6, "eps": 1e-5,
    "root2": 2**0.5, "inverse_root2": 0.5**0.5, "slope": 0.7978845608, "cubic": 0.044715, "minus_half": -0.5,
}  # fmt: skip
CONSTANTS = {name: np.float32(value) for name, value in NUMBERS.items()} | {
    "gamma": np.linspace(0.5, 2, 8, dtype=np.float32),
    "beta": np.linspace(-1, 1, 8, dtype=np.float32),
    "by_row": np.linspace(1, 2, 8, dtype=np.float32)[:, None],
}
ERF = "u = Div(x, root2) e = Erf(u) g = Add(e, one)"
CENTRE = "m = ReduceMean<axes=[-1]>(x) c = Sub(x, m)"
ROOT = "s = Pow(c, two) v = ReduceMean<axes=[-1]>(s) w = Add(v, eps) r = Sqrt(w)"

FUSED = {
    f"{ERF} t = Mul(x, g) y = Mul(t, half)": "gelu",
    f"{ERF} t = Mul(half, x) y = Mul(g, t)": "gelu",
    f"{ERF} t = Mul(g, half) y = Mul(x, t)": "gelu",
    "u = Mul(x, inverse_root2) e = Erf(u) g = Add(one, e) t = Mul(x, g) y = Div(t, two)": "gelu",
    """p = Pow(x, three) q = Mul(p, cubic) s = Add(x, q) u = Mul(s, slope) t = Tanh(u) g = Add(t, one)
       h = Mul(x, half) y = Mul(h, g)""": "gelu",
    """a = Mul(x, slope) b = Mul(x, cubic) c = Mul(b, x) d = Add(c, one) u = Mul(a, d) t = Tanh(u)
       g = Add(t, one) h = Mul(x, half) y = Mul(h, g)""": "gelu",
    "g = Sigmoid(x) y = Mul(g, x)": "silu",
    "g = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, g)": "hard_swish",
    "u = Add(x, three) g = Clip(u, zero, six) t = Mul(x, g) y = Div(t, six)": "hard_swish",
    f"{CENTRE} {ROOT} n = Div(c, r) t = Mul(n, gamma) y = Add(t, beta)": "layer_norm",
    f"{CENTRE} {ROOT} i = Reciprocal(r) n = Mul(i, c) y = Add(beta, n)": "layer_norm",
    f"c = Identity(x) {ROOT} i = Div(one, r) n = Mul(c, i) y = Mul(gamma, n)": "rms_norm",
    """s = Mul(x, x) v = ReduceMean<axes=[1, 2]>(s) w = Add(eps, v) i = Pow(w, minus_half)
       y = Mul(x, i)""": "rms_norm",
    "t = Pow(x, two) y = Mul(t, one)": "mul",
}
NEAR_MISSES = [
    f"{ERF} y = Mul(x, g)",
    "u = Div(x, two) e = Erf(u) g = Add(e, one) t = Mul(x, g) y = Mul(t, half)",
    f"{ERF} z = Abs(x) t = Mul(z, g) y = Mul(t, half)",
    "u = Mul(x, two) g = Sigmoid(u) y = Mul(g, x)",
    "g = HardSigmoid(x) y = Mul(x, g)",
    "m = ReduceMean<axes=[1]>(x) c = Sub(x, m) " + ROOT.replace("-1", "1") + " y = Div(c, r)",
    f"{CENTRE} {ROOT} y = Div(x, r)",
]


def graph(body):
    return f"(float[2,8,8] x) => (float[2,8,8] y) {{ {body} }}"


def checked_ops(check, body):
    check(graph(body), opset=17, initializers=CONSTANTS)
    return ops_of(graph(body), opset=17, initializers=CONSTANTS)


@pytest.mark.parametrize("body", FUSED, ids=[f"{op}-{i}" for i, op in enumerate(FUSED.values())])
def test_a_decomposed_function_becomes_one_op(check, body):
    assert checked_ops(check, body) == [FUSED[body]]


@pytest.mark.parametrize("body", NEAR_MISSES, ids=range(len(NEAR_MISSES)))
def test_a_near_miss_is_left_alone(check, body):
    assert not set(checked_ops(check, body)) & {"gelu", "silu", "hard_swish", "layer_norm", "rms_norm"}


def test_a_scale_along_another_axis_does_not_join_the_norm(check):
    assert checked_ops(check, f"{CENTRE} {ROOT} n = Div(c, r) y = Mul(n, by_row)") == ["layer_norm", "mul"]


def test_a_scale_after_the_bias_does_not_join_the_norm(check):
    body = f"{CENTRE} {ROOT} n = Div(c, r) t = Add(n, beta) y = Mul(t, gamma)"
    assert checked_ops(check, body) == ["layer_norm", "mul"]


def test_equal_ops_are_shared_and_transposes_cancel(check):
    body = "a = Transpose<perm=[2,0,1]>(x) b = Transpose<perm=[1,2,0]>(a) c = Exp(b) d = Exp(x) y = Add(c, d)"
    assert checked_ops(check, body) == ["exp", "add"]


def test_a_mask_is_computed_before_it_is_expanded(check):
    model = """(int64[2,1,5] mask) => (float[2,4,5] y) <int64[3] shape = {2, 4, 5}, float one = {1}> {
        wide = Expand(mask, shape) real = Cast<to=1>(wide) y = Sub(one, real) }"""
    check(model)
    assert ops_of(model) == ["cast", "sub", "tile"]


def test_a_rule_can_be_switched_off(check, monkeypatch):
    monkeypatch.setenv("ORT_COREML_DISABLE_PASSES", "activations")
    assert checked_ops(check, "g = Sigmoid(x) y = Mul(g, x)") == ["sigmoid", "mul"]
