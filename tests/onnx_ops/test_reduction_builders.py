import numpy as np
import pytest

from harness.releases import released_before

PLAIN = ["ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum", "ReduceProd"]
COMPOUND = ["ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"]
POSITIVE = np.random.default_rng(0).uniform(0.5, 2, (2, 3, 4))
TIED = np.float32([[1, 3, 3, 0, 0], [2, 2, 2, 2, 2], [1, 3, 0, 3, 0]])


@pytest.mark.parametrize("op", PLAIN)
@pytest.mark.parametrize("attributes", [{}, {"axes": [1]}, {"axes": [-1, 0], "keepdims": 0}])
def test_axes_as_an_attribute(check_node, op, attributes):
    check_node(op, POSITIVE, opset=12, **attributes)


@pytest.mark.parametrize("op", PLAIN + COMPOUND)
@pytest.mark.parametrize(("axes", "keep"), [([-1, 0], 1), (np.int64([-2]), 0), (None, 0)])
def test_axes_as_an_input(check_node, op, axes, keep):
    check_node(op, POSITIVE, axes, keepdims=keep)


@pytest.mark.parametrize("op", PLAIN)
@pytest.mark.parametrize(("axes", "noop"), [(None, 1), (np.int64([]), 1), (np.int64([]), 0), ([1], 1)])
def test_noop_with_empty_axes(check_node, op, axes, noop):
    check_node(op, POSITIVE, axes, noop_with_empty_axes=noop)


@pytest.mark.parametrize("op", PLAIN)
def test_a_scalar_is_its_own_reduction(check_node, op):
    check_node(op, ())


@pytest.mark.parametrize("op", PLAIN + COMPOUND)
def test_no_elements_reduce_to_the_identity(check_node, op):
    check_node(op, (2, 0), [1])


def test_the_mean_of_no_integers_is_zero(check_node):
    check_node("ReduceMean", np.zeros((2, 0), np.int32), [1])


@pytest.mark.parametrize("op", [*PLAIN, "ReduceL1", "ReduceSumSquare"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers(check_node, op, dtype):
    check_node(op, np.array([[-7, 2, 1], [5, 5, 1]], dtype), [1])


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin"])
def test_bools(check_node, op):
    check_node(op, np.array([[True, True], [True, False], [False, False]]), [1])


def test_log_sum_exp_does_not_overflow(check_node):
    check_node("ReduceLogSumExp", np.float32([[1000, 999], [-1000, -np.inf]]), [1])


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("attributes", [{}, {"axis": -1, "keepdims": 0}, {"axis": 1, "select_last_index": 1}])
def test_the_position_of_a_tied_extreme(check_node, op, attributes):
    check_node(op, TIED, **attributes)


@pytest.mark.parametrize("shape", [(3, 100), (100, 300)])
@pytest.mark.parametrize("axis", [0, 1])
def test_arg_max_over_several_blocks(check_node, shape, axis):
    check_node("ArgMax", shape, axis=axis)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(("x", "k", "axis"), [(TIED, 3, -1), (TIED, 0, 1), ((200, 3), 7, 0), ((2, 9), 9, 1)])
def test_top_k(check_node, largest, x, k, axis):
    check_node("TopK", x, [k], outputs=2, axis=axis, largest=largest)


def test_top_k_has_an_attribute_before_opset_10(check_node):
    check_node("TopK", TIED, k=2, outputs=2, opset=9)


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("axis", [1, -1])
def test_cum_sum(check_node, exclusive, reverse, axis):
    check_node("CumSum", POSITIVE, np.int32(axis), exclusive=exclusive, reverse=reverse)


@pytest.mark.filterwarnings("ignore:The CPU back end takes over")
@pytest.mark.skipif(released_before(1, 32), reason="older releases may wrap")
@pytest.mark.parametrize("op", ["ReduceSum", "ReduceProd", "ReduceL1", "ReduceSumSquare"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_integer_result_that_does_not_fit_saturates(check, op, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high, high, 5, 1], [low, -5, -1, 1], [high, 2, -1, 1], [low, 0, 0, 0], [3, -4, 5, 2]]
    rows += [[high // 2 + 1] * 2 + [low // 2] * 2]
    x = np.array(rows, dtype).reshape(-1, 2, 2).transpose(1, 0, 2).copy()
    model = f"({dtype}[2,6,2] x) => (y) <int64[2] axes = {{0, 2}}> {{ y = {op}(x, axes) }}"
    (y,) = check(model, {"x": x}, options={"CPUFallback": "1"})
    assert y[0, 0, 0] == high
