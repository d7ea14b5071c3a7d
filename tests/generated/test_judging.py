"""What the judge lets pass must not hide a wrong result."""

import collections

import numpy as np
import onnx
import pytest

from generated.arbitration import is_right
from generated.growing import OneNode
from generated.shrinking import shrunk
from generated.trials import Trial, judge
from harness import make_model
from harness.releases import takes_control_flow


def accepts(node, operands, spoil):
    """Whether ONNX Runtime's result passes after `spoil` has changed it."""
    node = onnx.parser.parse_node(f"y = {node}")
    (y,) = OneNode(node, operands).run(None, operands)
    spoil(y)
    return is_right(node, operands | {"y": y}, {"y": 1e-4})


@pytest.mark.parametrize(
    ("row", "number", "is_accepted"),
    [(0, np.nan, True), (0, 1, False), (1, np.nan, False), (1, 9, False)],
    ids=["NaN for infinity", "it vanishes", "it spreads", "a wrong number beside it"],
)
def test_an_infinity_in_a_sum(row, number, is_accepted):
    x = np.float32([[[np.inf], [1], [2]], [[1], [2], [3]]])
    assert accepts("DFT(x)", {"x": x}, lambda y: y[row, :, 0].fill(number)) == is_accepted


@pytest.mark.parametrize(("matrix", "is_accepted"), [(0, True), (1, False)])
def test_only_a_singular_matrix_may_have_any_inverse(matrix, is_accepted):
    x = np.float32([[[1, 2], [2, 4]], [[1, 2], [3, 4]]])
    assert accepts("com.microsoft.Inverse(x)", {"x": x}, lambda y: y[matrix].fill(7)) == is_accepted


class WithWrongSine(Trial):
    def open(self, model, cache):
        model = model if isinstance(model, bytes) else model.SerializeToString()
        return super().open(model.replace(b"Sin", b"Tan"), cache)


def test_a_wrong_node_is_found_and_shrunk_to_itself():
    graph = "(float[9] x) => (float[9] y, float[9] z) { a = Neg(x)  b = Sin(a)  y = Add(b, x)  z = Abs(a) }"
    trial = WithWrongSine(make_model(graph), [{"x": np.arange(9, dtype=np.float32)}], tolerance=1e-4)
    assert "b (Sin) matches neither" in judge(trial, collections.Counter())
    assert [node.op_type for node in shrunk(trial).model.graph.node] == ["Sin"]


@takes_control_flow
def test_a_wrong_node_in_a_loop_is_named():
    graph = """(float[4] x) => (float[4] y) <int64 steps = {3}, bool go = {1}> {
        y = Loop(steps, go, x) <body = step (int64 i, bool more, float[4] h) => (bool again, float[4] next) {
            again = Identity(more)  next = Sin(h) }> }"""
    trial = WithWrongSine(make_model(graph), [{"x": np.float32([0.1, 0.2, 0.3, 0.4])}], tolerance=1e-4)
    assert "(Sin) matches neither" in judge(trial, collections.Counter())


class Failing(Trial):
    def open(self, model, cache):
        raise RuntimeError("y (Concat): it fails")


@pytest.mark.parametrize(("shape", "is_fault"), [((1, 2), True), ((1, 0), False)])
def test_an_error_passes_only_for_a_node_that_onnx_forbids(shape, is_fault):
    model = make_model("(float[] a, float[] b) => (y) { y = Concat<axis = 0>(a, b) }")
    feeds, totals = {"a": np.ones(shape, np.float32), "b": np.ones((1, 2), np.float32)}, collections.Counter()
    assert bool(judge(Failing(model, [feeds], tolerance=1e-4), totals)) == is_fault
    assert not totals["graphs on the CPU"]
