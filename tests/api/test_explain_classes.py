"""What `explain` says about size classes, held against what a session does."""

import numpy as np
import pytest

import onnxruntime_ep_coreml as coreml
from harness import make_model, open_session

WEIGHTS = {"w": np.ones((1, 3, 4), np.float32), "r": np.ones((1, 3, 3), np.float32)}
RECURRENT = make_model(
    "(float[steps,1,4] x) => (y) { [cell] y = RNN<hidden_size = 3>(x, w, r) }", initializers=WEIGHTS
)
ENCODER = make_model("(float[steps,1,4] x) => (y) { y = Softmax<axis = 0>(x) }")
DECODER = make_model("""(float[1,past] cache, float[1,new] x, float[1,total] mask) => (y) {
    all = Concat<axis = 1>(cache, x)  masked = Mul(all, mask)  y = Softmax(masked) }""")


def check_of(model, **arguments):
    return coreml.explain(model, **arguments).partitions[-1].size_classes


@pytest.mark.parametrize(("model", "state"), [(ENCODER, "padded"), (RECURRENT, "refused")])
def test_it_foretells_what_a_session_does(model, state, empty_cache):
    session = open_session(model, backend="Simulator")
    for steps in range(9, 15):
        session.run(None, {"x": np.ones((steps, 1, 4), np.float32)})
    latest = coreml.report(session).partitions[0].shapes[0].program
    assert (bool(latest.size_class), bool(latest.not_padded)) == (state == "padded", state == "refused")
    assert (check_of(model).state, check_of(model).sizes) == (state, ("steps",))


@pytest.mark.parametrize("steps", [1, 8, 14])
def test_a_refusal_names_its_node_at_any_given_size(steps):
    result = coreml.explain(RECURRENT, dims={"steps": steps})
    check = result.to_dict()["partitions"][0]["size_classes"]
    assert (check["state"], check["node"]) == ("refused", "cell")
    assert check["reason"].startswith("its form depends on the size")
    assert f"cell: {check['reason']}" in str(result)
    assert "cell cannot be padded" in " ".join(result.advice)


def test_sizes_that_are_tied_are_found():
    assert "It runs in size classes of past, new, total." in str(coreml.explain(DECODER))


def test_a_length_that_arrives_as_a_value_is_a_size():
    model = make_model(
        "(float[1] x, int64[1] length) => (y) { e = Expand(x, length)  c = CumSum(e, axis)  y = Softmax(c) }",
        initializers={"axis": np.array(0)},
    )
    assert (check_of(model).state, check_of(model).sizes) == ("padded", ("length",))


def test_a_shape_that_cannot_be_guessed_needs_feeds():
    model = make_model("(float[1,1] x, int64[2] shape) => (y) { e = Expand(x, shape)  y = Softmax(e) }")
    assert check_of(model).state == "unknown"
    feeds = {"x": np.ones((1, 1), np.float32), "shape": np.array([3, 5])}
    assert check_of(model, feeds=feeds).state == "padded"


def test_a_length_that_shrinks_to_one_inside_the_model_is_no_refusal():
    model = make_model("""(float[1,2,samples] x) => (y) {
        p = AveragePool<kernel_shape = [160], strides = [160]>(x)
        t = Transpose(p)  y = Softmax<axis = 0>(t) }""")
    assert check_of(model).state == "padded"


def test_fixed_shapes_and_the_option():
    assert check_of(make_model("(float[2,3] x) => (y) { y = Softmax(x) }")) is None
    result = coreml.explain(ENCODER, options={"SizeClasses": "Off"})
    assert result.partitions[0].size_classes.state == "off"
    assert "SizeClasses at Auto" in " ".join(result.advice)
