"""Elementwise operators and reductions at the ends of each type's range.

The truth is ONNX's reference evaluator in float64, or Python's integers. An element must be near ONNX
Runtime's or near the truth, since ONNX Runtime's own formulas overflow and cancel in places.
"""

import math

import numpy as np
import pytest

from harness import assert_placed, make_model, open_session, reference_outputs, session_options
from harness.checking import STRICT
from harness.float64 import run_in_float64
from harness.releases import needs_1_32, newest_opset

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign
    Sqrt Tan Tanh ThresholdedRelu"""
BINARY = ["Add", "Div", "Max", "Mean", "Min", "Mul", "Pow", "PRelu", "Sub", "Sum"]
REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
ROW_FUNCTIONS = ["Softmax", "LogSoftmax", "LpNormalization"]
TYPES = {np.float32: "float", np.float16: "float16", np.int32: "int32", np.int64: "int64"}
FLOATS = [np.float32, np.float16]
# Relative, and absolute for functions that are tiny where their argument is not, such as Gelu.
TOLERANCES = {np.float32: (2e-5, 1e-6), np.float16: (4e-3, 1e-3)}


def extreme_floats(dtype, shape, seed):
    """Landmarks and their neighbours, and magnitudes from the whole normal range, with either sign."""
    random, limits = np.random.default_rng(seed), np.finfo(dtype)
    largest, eps = float(limits.max), float(limits.eps)
    landmarks = [0, limits.tiny, eps, 0.5, 1 - eps, 1, 1 + eps, 2, 11, 88, 104, 1 / eps]
    landmarks += [math.sqrt(largest) * 1.01, largest * 0.9, largest, np.inf, np.nan]
    spread = np.exp(random.uniform(math.log(limits.tiny), math.log(largest), len(landmarks)))
    values = np.concatenate([landmarks, spread])
    values = np.resize(np.concatenate([values, -values]), math.prod(shape))
    return random.permutation(values).reshape(shape).astype(dtype)


def open_whole(model, backend, dtype):
    # In fp16 many of these overflow, which the Simulator has to notice and hand to the CPU.
    options = STRICT if backend != "CPU" and dtype is np.float32 else {}
    session = open_session(model, session_options(optimize=False), Backend=backend, **options)
    assert_placed(session)
    return session


def assert_near_runtime_or_truth(backend, calls, feeds):
    """`calls` are the right-hand sides of nodes. They share one model, which keeps the test quick."""
    dtype = feeds["x"].dtype.type
    inputs = ", ".join(f"{TYPES[dtype]}{list(array.shape)} {name}" for name, array in feeds.items())
    outputs = ", ".join(f"{TYPES[dtype]}[] out{i}" for i in range(len(calls)))
    nodes = "\n".join(f"out{i} = {call}" for i, call in enumerate(calls))
    model = make_model(f"({inputs}) => ({outputs}) <int64[1] last = {{1}}> {{ {nodes} }}")
    results = open_whole(model, backend, dtype).run(None, feeds), *reference_outputs(model, [feeds])
    wrong = []
    with np.errstate(all="ignore"):
        for call, ours, theirs, truth in zip(calls, *results, run_in_float64(model, feeds), strict=True):
            if call == "Gelu(x)":
                truth[feeds["x"] == -np.inf] = 0  # its limit, where the formula gives infinity times 0
            truth = truth.astype(dtype)
            near = [np.isclose(ours, each, *TOLERANCES[dtype], equal_nan=True) for each in (theirs, truth)]
            for at in np.flatnonzero(~(near[0] | near[1]))[:3]:
                row = at * len(feeds["x"]) // ours.size
                given = [array[row].tolist() for array in feeds.values()]
                wrong.append(
                    f"{call} of {given} is {ours.flat[at]}, not {theirs.flat[at]} or {truth.flat[at]}"
                )
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_one_float(backend, dtype):
    # Celu is defined for fp32 alone.
    calls = [f"{op}(x)" for op in UNARY.split() if op != "Celu" or dtype is np.float32]
    assert_near_runtime_or_truth(backend, calls, {"x": extreme_floats(dtype, (68,), 0)})


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_several_floats(backend, dtype):
    calls = [f"{op}(x, y)" for op in BINARY] + ["Sum(x, x, y)", "Mean(x, x, y)"]
    feeds = {name: extreme_floats(dtype, (4000,), seed) for seed, name in enumerate("xy")}
    assert_near_runtime_or_truth(backend, calls, feeds)


@pytest.mark.parametrize("dtype", FLOATS)
def test_reductions_of_floats(backend, dtype):
    # With two terms there is no order in which to sum them, which would decide what overflows or cancels.
    calls = [f"Reduce{op}(x, last)" for op in REDUCTIONS] + [f"{op}(x)" for op in ROW_FUNCTIONS]
    assert_near_runtime_or_truth(backend, calls, {"x": extreme_floats(dtype, (4000, 2), 2)})


@pytest.mark.parametrize("length", [4, 70])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_product_is_right_whichever_factors_meet_first(check, length, axis):
    random = np.random.default_rng(0)
    factors = [
        [1e30, 1e30, 1e30, 0],
        [1e30, -1e30, 1e-30, 3e-30],
        [1e-30, 1e-30, 1e30, 1e25],
        [2, 3, -4, 0.5],
    ]
    rows = np.pad(np.float32(factors * 10), [(0, 0), (0, length - 4)], constant_values=1)
    x = random.permuted(rows, axis=1)
    truth = np.float32(x.prod(1, np.float64))
    graph = f"""(float[a, b] x) => (float[n] y) <int64[1] axis = {{{axis}}}> {{
        y = ReduceProd<keepdims = 0>(x, axis) }}"""
    (y,) = check(graph, {"x": x if axis else x.T.copy()}, expected=[truth], atol=0)
    assert y[3] == -12


@pytest.mark.skipif(newest_opset() < 26, reason="CumProd is from opset 26")
def test_a_running_product_stays_zero_before_large_factors(check):
    graph = "(float[5] x) => (float[5] y) <int64 axis = {0}> { y = CumProd(x, axis) }"
    x = np.float32([2, 0, 1e30, 1e30, 1e30])
    check(graph, {"x": x}, opset=26, expected=[np.cumprod(x)], atol=0)


def extreme_integers(dtype, bits, shape):
    random = np.random.default_rng(0)
    limits = [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1]
    values = [*limits, limits[0] + 1, limits[1] - 1, 2**24 + 1, -(2**24) - 1, 46341, -7, -1, 0, 1, 2, 5]
    return random.choice(np.array(values, dtype), shape)


@pytest.mark.parametrize(
    ("backend", "dtype", "bits"),
    [("CPU", np.int32, 32), ("CPU", np.int64, 64), ("Simulator", np.int32, 31), ("Simulator", np.int64, 31)],
)
def test_the_mean_of_integers_whose_sum_overflows(check, backend, dtype, bits):
    x = extreme_integers(dtype, bits, (500, 5))
    sums = [sum(row) for row in x.tolist()]
    truth = np.array([abs(total) // 5 * (1 if total > 0 else -1) for total in sums], dtype)
    name = TYPES[dtype]
    graph = f"""({name}[500, 5] x) => ({name}[500] y) <int64[1] last = {{1}}> {{
        y = ReduceMean<keepdims = 0>(x, last) }}"""
    check(graph, {"x": x}, expected=[truth], backends=[backend])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(
    "call", ["ReduceL2(x, last)", "ReduceLogSum(x, last)", "ReduceLogSumExp(x, last)", "Pow(x, half)"]
)
@needs_1_32
def test_integers_that_fp32_would_round_stay_off_core_ml(check, dtype, call):
    # 178482300 is just below e^19, and 67125248 just below 8193².
    x = np.array([[2**24 + 1, 0], [178482300, 0], [67125248, 2]], dtype)
    graph = f"""({TYPES[dtype]}[3, 2] x) => ({TYPES[dtype]}[] y)
        <int64[1] last = {{1}}, float half = {{0.5}}> {{ y = {call} }}"""
    check(graph, {"x": x}, backends=["CPU"])
    check(graph, {"x": x}, backends=["Simulator"], partitions=0, left=[call.partition("(")[0]])


def test_gelu_is_as_exact_as_onnx_runtimes(check):
    # Most of a transformer's activations are negative, where the result is small beside the argument.
    model = make_model("(float[4000] x) => (float[4000] y) { y = Gelu(x) }")
    feeds = {"x": np.float32(np.random.default_rng(0).normal(-2, 1, 4000))}
    (truth,) = run_in_float64(model, feeds)
    ours, theirs = (
        np.linalg.norm(y - truth) for (y,) in (check(model, feeds), *reference_outputs(model, [feeds]))
    )
    assert ours <= theirs
