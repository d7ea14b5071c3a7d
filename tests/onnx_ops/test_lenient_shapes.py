"""Shapes that ONNX rules out or leaves open, but that ONNX Runtime computes, so that models rely on them."""

import numpy as np
import pytest

from harness import assert_placed, open_session


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ("ReduceSum(x, first)", ()),
        ("ReduceL2(x, last)", ()),
        ("ReduceProd<keepdims = 0>(x, last)", ()),
        ("ReduceMean(x, far)", ()),
        ("ArgMax(x)", ()),
        ("ArgMax<axis = 3>(x)", ()),
        ("ArgMin<axis = -1, select_last_index = 1>(x)", ()),
        ("Gemm(x, weight)", (3,)),
        ("Gemm<transA = 1>(x, row)", (3,)),
        ("LRN<size = 3>(x)", (1, 3, 0, 3)),
        ("Pad(x, margins, , twice)", (2,)),
        ("GatherND(x, far)", (2, 0)),
        ("NegativeLogLikelihoodLoss(x, twice)", (3, 4)),
        ("GroupNormalization<num_groups = 2>(x, single, single)", (2, 4, 3)),
    ],
)
def test_a_shape_that_onnx_runtime_takes_is_computed(check, call, shape):
    graph = f"""(float[] x) => (y) <int64[1] first = {{0}}, int64[1] last = {{-1}},
        int64[1] far = {{3}}, int64[2] twice = {{0, 0}}, int64[4] margins = {{1, 2, 3, 4}},
        float[1] single = {{2}}, float[3,1] weight = {{1, 2, 3}}, float[1,2] row = {{4, 5}}> {{
        y = {call} }}"""
    check(graph, {"x": np.asarray(np.random.default_rng(0).uniform(-2, -1, shape), np.float32)})


def floats(**shapes):
    return {name: np.random.default_rng(0).standard_normal(each, np.float32) for name, each in shapes.items()}


JOINED = "(float[] a, float[] b) => (y) { y = Concat<axis = 1>(a, b) }"


@pytest.mark.parametrize(
    ("a", "b"), [((2, 3), (5, 0)), ((5, 0), (2, 3)), ((0, 3), (4, 0)), ((2, 3, 0), (0, 1, 4))]
)
def test_the_other_sizes_of_an_empty_part_do_not_matter(check, a, b):
    check(JOINED, floats(a=a, b=b))


def test_an_empty_part_that_would_leave_a_gap_is_an_error():
    session = open_session(JOINED)
    assert_placed(session)
    with pytest.raises(Exception, match=r"Concat.*\[0, 4\]"):
        session.run(None, floats(a=(2, 3), b=(0, 4)))


@pytest.mark.parametrize(("x", "skip"), [((3, 2, 4), (2, 2, 4)), ((1, 2, 4), (3, 2, 4)), ((3, 2, 4), (2, 4))])
def test_a_skip_with_another_batch_is_repeated_or_cut(check, x, skip):
    graph = """(float[] x, float[] skip, float[4] gamma) => (y) {
        y = com.microsoft.SkipLayerNormalization(x, skip, gamma) }"""
    check(graph, floats(x=x, skip=skip))
