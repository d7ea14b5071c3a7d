"""A sequence that is made and used up within a partition costs nothing at run time."""

import numpy as np
import pytest

import onnxruntime_ep_coreml as coreml
from harness import make_model, open_session
from harness.releases import takes_control_flow

WEIGHTS = {"w": np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)}


def lengths(*counts):
    return [{"x": np.random.default_rng(n).standard_normal((n, 8), np.float32)} for n in counts]


@pytest.mark.parametrize(
    "split",
    [
        "SplitToSequence(x)",
        "SplitToSequence<keepdims = 0, axis = -1>(x)",
        "SplitToSequence(x, two)",
        "SplitToSequence<keepdims = 0>(x, one)",
        "SplitToSequence<axis = 1>(x, sizes)",
    ],
)
def test_a_tensor_is_split_and_its_parts_are_read(check, split):
    model = f"""(float[N,8] x) => (first, last, int64 count)
        <int64 one = {{1}}, int64 two = {{2}}, int64[3] sizes = {{3, 0, 5}},
         int32 front = {{0}}, int64 back = {{-1}}> {{
        parts = {split}  first = SequenceAt(parts, front)  last = SequenceAt(parts, back)
        count = SequenceLength(parts) }}"""
    check(model, lengths(5, 1))


@pytest.mark.parametrize("join", ["axis = 0", "axis = -1, new_axis = 1", "axis = 1, new_axis = 1"])
def test_a_sequence_is_edited_and_joined(check, join):
    model = f"""(float[N,8] x, int64 where) => (y) {{
        a = Exp(x)  b = Neg(x)  c = Abs(x)  s = SequenceConstruct(x, a)  t = SequenceInsert(s, b)
        u = SequenceInsert(t, c, where)  v = SequenceErase(u)  r = SequenceInsert(v, x)
        q = SequenceErase(r, where)  y = ConcatFromSequence<{join}>(q) }}"""
    check(model, [{"where": where} for where in (0, 3, -3, -1)])


def test_a_position_outside_the_sequence_is_an_error():
    session = open_session("""(float[2] x, int64 where) => (float[2] y) {
        s = SequenceConstruct(x, x)  y = SequenceAt(s, where) }""")
    with pytest.raises(Exception, match="position 2 is outside a sequence of 2 tensors"):
        session.run(None, {"x": np.ones(2, np.float32), "where": np.array(2)})


@takes_control_flow
def test_a_loop_reads_one_sequence_and_fills_another(check):
    model = """(float[N,8] x) => (float[N,8] y) <bool go = {1}> {
        rows = SplitToSequence(x)  count = SequenceLength(rows)  none = SequenceEmpty()
        all = Loop(count, go, none) <body = step (int64 i, bool more, seq(float[1,8]) done)
            => (bool again, seq(float[1,8]) next) {
            again = Identity(more)  row = SequenceAt(rows, i)  h = MatMul(row, w)
            next = SequenceInsert(done, h) }>
        y = ConcatFromSequence<axis = 0>(all) }"""
    check(model, lengths(4, 1), initializers=WEIGHTS)


@takes_control_flow
def test_a_map(check):
    model = """(float[N,8] x, float[8] bias) => (float[N,8] y, z) <int64 two = {2}> {
        parts = SplitToSequence(x, two)
        sums, sizes = SequenceMap(parts, bias) <body = each (float[K,8] part, float[8] b)
            => (float[K,8] sum, int64[2] size) { h = MatMul(part, w)  sum = Add(h, b)  size = Shape(part) }>
        y = ConcatFromSequence<axis = 0>(sums)  z = ConcatFromSequence<axis = 0>(sizes) }"""
    check(model, lengths(5, 2), initializers=WEIGHTS)


def test_a_sequence_is_made_in_the_partition_that_uses_it_up(check):
    model = """(float[8,8] x) => (float[16,8] y) {
        h = MatMul(x, w)  s = SequenceConstruct(h)  i = ai.onnx.ml.Binarizer(h)
        t = SequenceInsert(s, i)  c = ConcatFromSequence<axis = 0>(t)  y = MatMul(c, w) }"""
    check(model, initializers=WEIGHTS, partitions=2, left=["Binarizer"], rtol=1e-2, atol=1e-3)


def test_a_sequence_that_data_divides_stays(check):
    model = """(float[8,8] x) => (float[16,8] y) <int64 zero = {0}> {
        h = MatMul(x, w)  s = SequenceConstruct(h)  a = SequenceAt(s, zero)  i = ai.onnx.ml.Binarizer(a)
        t = SequenceInsert(s, i)  c = ConcatFromSequence<axis = 0>(t)  y = MatMul(c, w) }"""
    left = ["Binarizer", "SequenceConstruct", "SequenceAt", "SequenceInsert", "ConcatFromSequence"]
    check(model, initializers=WEIGHTS, partitions=2, left=left, rtol=1e-2, atol=1e-3)


def test_a_sequence_that_leaves_the_graph_stays():
    model = "(float[8,8] x) => (seq(float[8,8]) s) { h = MatMul(x, w)  s = SequenceConstruct(h, x) }"
    (refusal,) = coreml.explain(make_model(model, initializers=WEIGHTS)).refusals
    assert refusal.reason.startswith("the sequence s enters or leaves the graph")
