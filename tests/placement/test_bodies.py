"""The bodies of If, Loop and Scan, which ONNX Runtime offers apart from the graph that holds them."""

import numpy as np
import pytest

import onnxruntime_ep_coreml as coreml
from harness import make_model, open_session, placement

WEIGHTS = {"w": np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)}
BRANCHES = """(bool flag, float[N,8] x) => (float[N,8] y) {
    y = If(flag) <then_branch = yes () => (float[N,8] a) { a = MatMul(x, w) },
                  else_branch = no () => (float[N,8] b) { t = Transpose(w)  b = MatMul(x, t) }> }"""
BOTH = [{"flag": True}, {"flag": False}]


@pytest.mark.parametrize("optimize", [False, True])
def test_branches_are_taken_with_outer_constants(check, optimize):
    check(BRANCHES, BOTH, initializers=WEIGHTS, partitions=2, left=["If"], optimize=optimize)


def test_outer_constants_are_weights_and_not_inputs():
    partitions = coreml.explain(make_model(BRANCHES, initializers=WEIGHTS)).partitions
    assert [(p.body_of, [port.name for port in p.inputs]) for p in partitions] == [("y", ["x"])] * 2


def test_branches_may_use_one_name_for_different_weights(check):
    def branch(value):
        return f"g () => (float[64] r) <float[64] w = {{{', '.join([value] * 64)}}}> {{ r = Add(x, w) }}"

    model = f"""(bool flag, float[64] x) => (float[64] y) {{
        y = If(flag) <then_branch = {branch("1")}, else_branch = {branch("2")}> }}"""
    check(model, BOTH, partitions=2, left=["If"])


def test_enable_on_subgraphs_off_leaves_the_bodies():
    session = open_session(make_model(BRANCHES, initializers=WEIGHTS), EnableOnSubgraphs=0)
    assert not placement(session).partitions
    assert {(each.cause, each.body_of) for each in coreml.report(session).refusals} == {
        ("option", "y"),
        ("unsupported", None),
    }


def test_a_branch_that_is_invalid_for_these_shapes_does_no_harm(check):
    model = """(bool flag, float[6] x, int64[2] grid) => (float[A,B] y) <int64[2] bad = {4, -1}> {
        h = Reshape(x, grid)
        y = If(flag) <then_branch = yes () => (float[A,B] a) { a = Exp(h) },
                      else_branch = no () => (float[A,B] b) { r = Reshape(h, bad)  b = Exp(r) }> }"""
    check(model, {"flag": True, "grid": [2, 3]}, partitions=2, left=["If", "Reshape"])


def test_a_loop_whose_state_grows_from_empty(check):
    model = """(int64 steps, float[1,8] x, float[N,8] start) => (float[M,8] y) <bool go = {1}> {
        y = Loop(steps, go, start)
        <body = step (int64 i, bool more, float[P,8] past) => (bool again, float[Q,8] next) {
            again = Identity(more)  all = Concat<axis = 0>(past, x)
            h = MatMul(all, w)  next = Tanh(h) }> }"""
    feeds = [{"steps": steps, "start": np.zeros((0, 8), np.float32)} for steps in (3, 1)]
    check(model, feeds, initializers=WEIGHTS, left=["Loop"])


def test_a_loop_counter_may_decide_a_shape(check):
    model = """(float[4,8] x) => (float[3,8] y) <int64 steps = {3}, bool go = {1}, int64[1] zero = {0}> {
        y = Loop(steps, go) <body = step (int64 i, bool more) => (bool again, float[8] row) {
            again = Identity(more)  end = Unsqueeze(i, zero)  head = Slice(x, zero, end)
            h = MatMul(head, w)  row = ReduceSum<keepdims = 0>(h, zero) }> }"""
    check(model, initializers=WEIGHTS, left=["Loop"])


def test_scan(check):
    model = """(float[8] start, float[T,8] x) => (float[8] last, float[T,8] y) {
        last, y = Scan(start, x) <num_scan_inputs = 1,
            body = step (float[8] h, float[8] row) => (float[8] next, float[8] out) {
                m = MatMul(h, w)  s = Add(m, row)  next = Tanh(s)  out = Neg(next) }> }"""
    check(model, initializers=WEIGHTS, left=["Scan"])
