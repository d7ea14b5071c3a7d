import numpy as np

import onnxruntime_ep_coreml as coreml
from harness import assert_close, assert_placed, open_session

MAX_SHAPES = 256


def kept(session):
    (partition,) = coreml.report(session).partitions
    return [shape.inputs["x"] for shape in partition.shapes], partition.evicted_shapes


def run_lengths(session, lengths):
    for length in lengths:
        x = np.arange(length, dtype=np.float32)
        assert_close(session.run(None, {"x": x})[0], -x)


def test_the_least_recently_used_plan_goes_first():
    session = open_session("(float[N] x) => (float[N] y) { y = Neg(x) }")
    run_lengths(session, [*range(MAX_SHAPES), 0, MAX_SHAPES])
    shapes, evicted = kept(session)
    assert (len(shapes), evicted, shapes[:2]) == (MAX_SHAPES, 1, [(MAX_SHAPES,), (0,)])
    assert (1,) not in shapes
    run_lengths(session, [1])
    assert coreml.report(session).partitions[0].counts.runs == MAX_SHAPES + 3


def test_fewer_plans_are_kept_when_each_owns_a_large_table():
    session = open_session("""(float[N] x) => (float[N] y) <int64[1] wide = {4096}, int64[1] last = {1}> {
        n = Shape(x)  size = Concat<axis = 0>(n, wide)  table = ConstantOfShape(size)
        column = Unsqueeze(x, last)  d = Sub(table, column)  y = ReduceMax<keepdims = 0>(d, last) }""")
    assert_placed(session)
    run_lengths(session, range(1000, 1012))  # 16 MB each
    shapes, evicted = kept(session)
    assert evicted > 0
    assert len(shapes) >= 4


def test_equal_sizes_in_other_ranks_are_other_plans(check):
    model = "(float[] x, float[] z) => (float[] y) { y = Add(x, z) }"
    pairs = [((1, 2), (2,)), ((1,), (2, 2)), ((), (2, 1)), ((2, 1), ())]
    check(model, [{"x": np.ones(a, np.float32), "z": np.ones(b, np.float32)} for a, b in pairs])


def test_only_values_that_decide_a_shape_make_new_plans():
    session = open_session("""(float[6] x, int64[2] grid, int64 pick) => (float[N] y) {
        h = Reshape(x, grid)  y = Gather(h, pick) }""")
    x = np.arange(6, dtype=np.float32)
    for grid, pick in [((2, 3), 0), ((2, 3), 1), ((3, 2), 1)]:
        (y,) = session.run(None, {"x": x, "grid": np.int64(grid), "pick": np.array(pick)})
        assert_close(y, x.reshape(grid)[pick])
    shapes = coreml.report(session).partitions[0].shapes
    assert [(shape.values, shape.counts.runs) for shape in shapes] == [
        ({"grid": [3, 2]}, 1),
        ({"grid": [2, 3]}, 2),
    ]


def test_an_output_is_the_callers_own(backend):
    """Later runs must not change it, and changing it must not reach a constant of the plan."""
    session = open_session(
        "(float[N] x) => (float[N] y, int64[1] n) { y = Neg(x)  n = Shape(x) }", Backend=backend
    )
    assert_placed(session)
    first = session.run(None, {"x": np.float32([1, 2])})
    first[1][0] = 99
    second = session.run(None, {"x": np.float32([3, 4])})
    assert (first[0].tolist(), second[1].tolist()) == ([-1, -2], [2])
