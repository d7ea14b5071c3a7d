"""The polynomial functions against double precision, over their whole range."""

import math

import numpy as np
import pytest

pytestmark = pytest.mark.kernels

erf = np.vectorize(math.erf)
# Each has its exact form, and the absolute error that is allowed besides a relative one.
FUNCTIONS = {
    "Exp": (np.exp, 2e-38),
    "Log": (np.log, 0),
    "Sin": (np.sin, 2e-7),
    "Cos": (np.cos, 2e-7),
    "Atan": (np.arctan, 0),
    "Tanh": (np.tanh, 0),
    "Erf": (erf, 0),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 1e-9),
    "Softplus": (lambda x: np.logaddexp(0, x), 1e-9),
    "Elu": (lambda x: np.where(x < 0, np.expm1(x), x), 0),
    "Gelu": (lambda x: x * (1 + erf(x / 2**0.5)) / 2, 3e-7),
}


@pytest.mark.parametrize("op", FUNCTIONS)
def test_error_is_a_few_units_in_the_last_place(check, op):
    sizes = np.concatenate(
        [np.geomspace(1e-30, 1e30, 2001), np.linspace(0, 12, 4001), [88.7, np.inf, np.nan]]
    )
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    exact, atol = FUNCTIONS[op]
    with np.errstate(all="ignore"):
        expected = [exact(x.astype(np.float64)).astype(np.float32)]
    model = f"(float[N] x) => (float[N] y) {{ y = {op}(x) }}"
    check(model, {"x": x}, expected=expected, rtol=1.5e-6, atol=atol, backends=["CPU"])


@pytest.mark.parametrize("op", ["Softmax", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean"])
@pytest.mark.parametrize("axis", [1, 2])
def test_reductions_at_sizes_around_a_vector(check, op, axis):
    attribute = f"axis={axis}" if op == "Softmax" else f"axes=[{axis}]"
    rng = np.random.default_rng(0)
    runs = [
        {"x": rng.normal(0, 1, (2, *rng.choice([1, 3, 16, 17, 65, 300], 2))).astype(np.float32)}
        for _ in range(20)
    ]
    model = f"(float[A,B,C] x) => (float[A,?,?] y) {{ y = {op}<{attribute}>(x) }}"
    check(model, runs, opset=13 if op == "Softmax" else 11, atol=5e-5, backends=["CPU"])
