"""Control flow that cannot be taken whole stays with ONNX Runtime, which offers its bodies one by one."""

import numpy as np
import pytest

import onnxruntime_ep_coreml as coreml
from harness import make_model, open_session, placement
from harness.releases import takes_control_flow

WEIGHTS = {"w": np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)}
BRANCHES = """(bool flag, float[8,8] x) => (float[8,8] y) {{
    y = If(flag) <then_branch = yes () => (float[8,8] a) {{ a = MatMul(x, w) }},
                  else_branch = no () => (float[8,8] b) {{ h = MatMul(x, w)  {} }}> }}"""
BINARIZED = BRANCHES.format("b = ai.onnx.ml.Binarizer(h)")
CONVERGING = """(float[8,8] x) => (float[8,8] y) <bool go = {1}, float small = {0.01}, float tenth = {0.1}> {
    y = Loop(, go, x) <body = step (int64 i, bool more, float[8,8] h) => (bool again, float[8,8] next) {
        m = MatMul(h, w)  next = Mul(m, tenth)  top = ReduceMax<keepdims = 0>(next)
        again = Greater(top, small) }> }"""


def reasons(model):
    refusals = coreml.explain(make_model(model, initializers=WEIGHTS)).refusals
    return {each.node: each.reason for each in refusals}


@pytest.mark.parametrize("optimize", [False, True])
def test_branches_are_taken_with_outer_constants(check, optimize):
    feeds, left = [{"flag": True}, {"flag": False}], ["If", "Binarizer"]
    check(BINARIZED, feeds, initializers=WEIGHTS, partitions=2, left=left, optimize=optimize, rtol=1e-2)


def test_outer_constants_are_weights_and_not_inputs():
    partitions = coreml.explain(make_model(BINARIZED, initializers=WEIGHTS)).partitions
    assert [(p.body_of, [port.name for port in p.inputs]) for p in partitions] == [("y", ["x"])] * 2


def test_a_loop_that_runs_until_its_data_converges(check):
    check(CONVERGING, initializers=WEIGHTS, left=["Loop"])


@takes_control_flow
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (
            BINARIZED,
            "in its else_branch, b (Binarizer) cannot be taken: the operator ai.onnx.ml.Binarizer is not",
        ),
        (
            BRANCHES.format("n = NonZero(h)  s = Size(n)  f = Cast<to = 1>(s)  b = Add(h, f)"),
            "in its else_branch, n (NonZero) cannot be taken: the size of its output depends on the data",
        ),
        (CONVERGING, "a size or a condition in its body is computed from the data in h"),
    ],
    ids=["an operator", "a size", "a condition"],
)
def test_explain_says_what_in_a_body_is_in_the_way(model, reason):
    assert reasons(model)["y"].startswith(reason)


@takes_control_flow
def test_a_body_that_stays_with_its_node_is_listed():
    found = reasons("""(bool flag, string[8] d) => (float[8] y) { i = Cast<to = 1>(d)
        y = If(flag) <then_branch = yes () => (float[8] a) { a = Neg(i) },
                      else_branch = no () => (float[8] b) { b = Abs(i) }> }""")
    assert found["a"] == found["b"] == "it goes with y (If), which stays there"


def test_enable_on_subgraphs_off_leaves_the_bodies():
    model = make_model(BRANCHES.format("b = Tanh(h)"), initializers=WEIGHTS)
    session = open_session(model, EnableOnSubgraphs=0)
    assert not placement(session).partitions
    assert {each.cause for each in coreml.report(session).refusals if each.body_of} == {"option"}
