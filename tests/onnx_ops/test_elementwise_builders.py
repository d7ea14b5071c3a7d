import numpy as np
import pytest

from harness.releases import released_before

INTEGERS = [np.int64, np.int32, np.int8, np.uint8]
SPECIAL = np.float32([-np.inf, -100, -1, -0.5, -1e-6, -0.0, 0, 1e-6, 0.5, 1, 3, 100, np.inf, np.nan])
FINITE = np.float32([-30, -3, -1, -0.5, -1e-6, 0, 1e-6, 0.5, 1, 3, 30])
UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cosh Erf Exp Floor IsInf IsNaN Log Neg Reciprocal
    Sinh Sqrt Tanh"""
ACTIVATIONS = "Celu Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Relu Selu Shrink Sigmoid Softplus Softsign"


@pytest.mark.parametrize("op", UNARY.split())
def test_a_function_meets_infinities_and_nan(check_node, op):
    check_node(op, SPECIAL, by_onnx=op == "Erf" and released_before(1, 27))  # its Erf lost NaN


@pytest.mark.parametrize("op", [*ACTIVATIONS.split(), "Cos", "Sign", "Sin", "Tan", "ThresholdedRelu"])
def test_a_function_holds_near_and_far_from_zero(check_node, op):
    check_node(op, FINITE)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Celu", {"alpha": 2.5}),
        ("Elu", {"alpha": -0.5}),
        ("Gelu", {"approximate": "tanh"}),
        ("HardSigmoid", {"alpha": 0.5, "beta": 0.25}),
        ("LeakyRelu", {"alpha": 3.0}),
        ("Selu", {"alpha": 2.0, "gamma": 3.0}),
        ("Shrink", {"bias": 1.5, "lambd": 0.75}),
        ("ThresholdedRelu", {"alpha": -1.0}),
    ],
)
def test_an_activation_follows_its_attributes(check_node, op, attributes):
    check_node(op, FINITE, **attributes)


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("shape", [(), (2, 3, 17)])
def test_erf(check_node, opset, shape):
    check_node("Erf", shape, opset=opset)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_round_breaks_ties_to_even(check_node, dtype):
    (y,) = check_node("Round", np.array([-2.5, -1.5, -0.5, 0.4, 0.5, 0.6, 1.5, 2.5, 1023.5], dtype))
    assert y.tolist() == [-2, -2, 0, 0, 0, 1, 2, 2, 1024]


def test_round_keeps_large_numbers_and_those_just_below_a_half(check_node):
    check_node("Round", np.float32([0.49999997, 8388609, -8388611, 1e30, np.inf, np.nan]), tolerance=0)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [10, 12, 13])
@pytest.mark.parametrize("attributes", [{}, {"axis": 0}, {"axis": -2}])
def test_softmax_flattens_only_before_opset_13(check_node, op, opset, attributes):
    check_node(op, (2, 3, 4), opset=opset, **attributes)


def test_log_softmax_keeps_very_likely_and_very_unlikely_classes(check):
    x = np.float32([0, -20, -200])
    exact = x - np.log1p(np.exp(x[1:].astype(np.float64)).sum())
    check(
        "(float[3] x) => (float[3] y) { y = LogSoftmax(x) }", {"x": x}, expected=[np.float32(exact)], atol=0
    )


@pytest.mark.parametrize("op", ["Max", "Min", "Sum", "Mean"])
@pytest.mark.parametrize("shapes", [[(3,)], [(), (2, 3)], [(4,), (2, 1, 4), (), (3, 1), (1, 1, 1, 1, 1, 4)]])
def test_any_number_of_inputs_of_different_ranks(check_node, op, shapes):
    check_node(op, *shapes)


@pytest.mark.parametrize("op", ["Max", "Min"])
def test_nan_wins_an_extreme(check_node, op):
    check_node(op, SPECIAL, SPECIAL[:, None])


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Mod", "Max", "Less", "Equal"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_truncate_and_wrap(check_node, op, dtype):
    x, y = np.array([[-100], [-7], [0], [7], [100]]), np.array([-100, -3, 2, 7])
    check_node(op, x.astype(dtype), y.astype(dtype))


@pytest.mark.parametrize(("op", "attributes"), [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
def test_the_lowest_integer_divides(check_node, op, attributes):
    check_node(op, np.int32([[-(2**31)], [2**31 - 1], [5]]), np.int32([-(2**31), -3, 2, 7]), **attributes)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_fmod_takes_the_sign_of_the_dividend(check_node, dtype):
    check_node("Mod", np.array([[-7.5], [7.5], [6]], dtype), np.array([-2, 3], dtype), fmod=1)


def test_int64_is_exact_on_the_cpu(check):
    graph = """(int64[3] x) => (int64[3] y, int64 most) <int64 k = {9007199254740993}, int64 three = {3}> {
        sum = Add(x, k)
        y = Div(sum, three)
        most = ReduceMax<keepdims = 0>(x)
    }"""
    x = [2**62 + 1, -(2**62) - 1, 2**62]
    exact = [(x[0] + 2**53 + 1) // 3, -(-(x[1] + 2**53 + 1) // 3), (x[2] + 2**53 + 1) // 3]
    check(graph, {"x": x}, expected=[np.int64(exact), np.array(x[0])], backends=["CPU"])


def test_int64_inputs_constants_and_outputs_pass_through_core_ml(check_node):
    (y,) = check_node("Add", np.int64([2**30, -(2**30), 16777217]), [5])
    assert y.dtype == np.int64


@pytest.mark.parametrize(
    ("base", "exponent"),
    [
        (np.float32([-2, 0, 0.5, 3]), np.float32([[-1], [0], [0.5], [3]])),
        (np.float32([-2, 0.5, 3]), np.int64([[-2], [3]])),
        (np.int32([-2, 0, 3, 10]), np.int32([[0], [1], [5]])),
        (np.int64([1, 3, 10]), [3.0]),
        ([2.0], FINITE),
        (FINITE, [2.0]),
    ],
)
def test_pow(check_node, base, exponent):
    check_node("Pow", base, exponent)


@pytest.mark.parametrize("op", ["And", "Or", "Xor", "Equal"])
def test_logic(check_node, op):
    check_node(op, np.array([False, True]), np.array([[False], [True]]))


@pytest.mark.parametrize("bounds", [(-1, 1), (0, None), (None, 1), (None, None), (2, 1)])
@pytest.mark.parametrize("constants", [(), (1, 2)])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_clip(check_node, bounds, constants, dtype):
    bounds = [None if bound is None else dtype(bound) for bound in bounds]
    check_node("Clip", FINITE.astype(dtype), *bounds, constants=constants)


def test_clip_has_attributes_before_opset_11(check_node):
    check_node("Clip", FINITE, min=-0.75, opset=10)


@pytest.mark.parametrize("source", [np.float32, np.float16, *INTEGERS, np.bool_])
def test_cast_to_every_type(check, source):
    names = {"float": 1, "float16": 10, "int64": 7, "int32": 6, "int8": 3, "uint8": 2, "bool": 9}
    outputs = ", ".join(f"{name}[5] y{code}" for name, code in names.items())
    nodes = " ".join(f"y{code} = Cast<to = {code}>(x)" for code in names.values())
    name = np.dtype(source).name.replace("float32", "float")
    check(
        f"({name}[5] x) => ({outputs}) {{ {nodes} }}",
        {"x": np.array([0, 0.75, 1, 2.5, 100.9]).astype(source)},
    )


@pytest.mark.parametrize("slope", [(3, 1), [0.25], (2, 3, 4)])
def test_prelu(check_node, slope):
    check_node("PRelu", (2, 3, 4), slope)


def test_where_broadcasts_all_three_inputs(check_node):
    check_node("Where", np.array([[True], [False]]), (3,), (4, 1, 1))


@pytest.mark.parametrize("op", ["BitwiseAnd", "BitwiseOr", "BitwiseXor"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_bitwise(check_node, op, dtype):
    x = np.array([0, 1, -1, 0x5A5A5A5A, -0x12345678, 2**31 - 1, -(2**31)]).astype(dtype)
    x = x // 2 if dtype == np.int64 else x  # Core ML declines int64 arithmetic that comes near overflow
    check_node(op, x, x[:, None])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bitwise_not(check_node, dtype):
    check_node("BitwiseNot", np.array([0, 1, -1, 127]).astype(dtype))


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_bit_shift(check_node, direction):
    check_node("BitShift", np.uint8([1, 129, 255]), np.uint8([[0], [1], [7]]), direction=direction)
