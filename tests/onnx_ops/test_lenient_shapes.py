"""Shapes that ONNX rules out or leaves open, but that ONNX Runtime computes, so that models rely on them."""

import numpy as np
import pytest


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ("ReduceSum(x, first)", ()),
        ("ReduceL2(x, last)", ()),
        ("ReduceProd<keepdims = 0>(x, last)", ()),
        ("ArgMax(x)", ()),
        ("ArgMin<axis = -1, select_last_index = 1>(x)", ()),
        ("Gemm(x, weight)", (3,)),
        ("Gemm<transA = 1>(x, row)", (3,)),
        ("LRN<size = 3>(x)", (1, 3, 0, 3)),
    ],
)
def test_a_shape_that_onnx_runtime_takes_is_computed(check, call, shape):
    graph = f"""(float[] x) => (y) <int64[1] first = {{0}}, int64[1] last = {{-1}},
        float[3,1] weight = {{1, 2, 3}}, float[1,2] row = {{4, 5}}> {{
        y = {call} }}"""
    check(graph, {"x": np.asarray(np.random.default_rng(0).uniform(-2, -1, shape), np.float32)})
