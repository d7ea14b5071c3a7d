"""Valid graphs of unusual form, which the provider must read without losing the rest of the model."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from harness import make_model

ONES = np.ones((4, 4), np.float32)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(
    "graph",
    [
        "(float[2] x, float[2] unread) => (float[2] y) { y = Neg(x) }",
        "(float[2] x) => (float[2] x, float[2] y) { y = Neg(x) }",
        "(float[2] x) => (float[2] y, float[2] w) <float[2] w = {1, 2}> { y = Add(x, w) }",
        "(float[2] x) => (float[2] y, float[2] z) { y = Neg(x) z = Identity(y) }",
        "(float[2] x) => (float[2] y) { y = Neg(x) unread = Exp(x) }",
        "(float[N,2] x) => (int64[2] y) { y = Shape(x) }",
        "(float[4] x) => (float[2] y) { unread, y = Split<num_outputs = 2>(x) }",
        "(float[2] x) => (float[2] y) <float high = {0.1}> { y = Clip(x, , high) }",
    ],
)
def test_unread_and_passed_through_values(check, graph, optimize):
    check(graph, optimize=optimize)


def test_a_model_without_inputs(check):
    check("() => (float[2] y) <float[2] w = {1, 2}> { y = Neg(w) }")


def test_a_stale_declared_shape_is_not_trusted(check):
    model = make_model("(float[N] x) => (float[M] y) <float[2] h> { h = Neg(x) y = Concat<axis = 0>(h, x) }")
    x = np.float32([1, 2, 3])
    check(model, {"x": x}, expected=[np.concatenate([-x, x])])


def test_old_models_list_their_weights_as_inputs(check):
    model = make_model("(float[4,4] x, float[4,4] w) => (float[4,4] y) { y = MatMul(x, w) }", opset=8)
    model.graph.initializer.append(numpy_helper.from_array(ONES, "w"))
    model.ir_version = 3
    check(model)


def test_a_sparse_initializer(check):
    model = make_model("(float[4,4] x) => (float[4,4] y) { y = MatMul(x, w) }")
    values = numpy_helper.from_array(np.float32([2, 3]), "w")
    indices = numpy_helper.from_array(np.int64([1, 14]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4, 4]))
    check(model)


def test_local_functions_are_taken_with_their_callers(check):
    check("""<ir_version: 10, opset_import: ["" : 21, "local" : 1]>
        graph (float[N,4] x) => (float[N,4] y) { a = local.Block(x) b = Neg(a) y = local.Block(b) }
        <domain: "local", opset_import: ["" : 21]>
        Block (p) => (q) { t = Tanh(p) q = Add(t, p) }""")


def test_strings_stay_and_the_rest_is_taken(check):
    model = make_model(
        """(float[4,4] x) => (string[4] y) {
            h = MatMul(x, x)  best = ArgMax<keepdims = 0>(h)  y = Gather(labels, best) }""",
        initializers={"labels": np.array(["a", "b", "c", "d"], object)},
    )
    check(model, left=["Gather"])


def test_doubles_stay_off_core_ml_and_the_rest_is_taken(check):
    check(
        """(double[N,4] x, float[4,4] w) => (float[N,4] y) <double two = {2}> {
            d = Mul(x, two)  f = Cast<to = 1>(d)  s = Shape(d)  h = MatMul(f, w)  y = Reshape(h, s) }""",
        left=["Mul", "Cast", "Shape"],
        backends=["Simulator"],
    )


def test_a_classical_model_stays_whole(check):
    model = """<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 3]>
        graph (float[N,2] x) => (float[N,2] y) {
        y = ai.onnx.ml.Scaler<offset = [1.0, 2.0], scale = [3.0, 4.0]>(x) }"""
    check(model, partitions=0, left=["Scaler"])


def test_nodes_may_come_in_any_order(check):
    model = make_model("(float[2] x) => (float[2] y) { y = Add(a, b) b = Exp(a) a = Neg(x) }")
    check(model)


def test_a_partition_that_nothing_reads(check):
    check(
        "(float[4,4] x) => (float[4,4] y) { y = ai.onnx.ml.Binarizer(x)  unread = MatMul(y, y) }",
        left=["Binarizer"],
    )


def test_an_operator_that_the_runtime_expands_is_offered_again(check):
    check(
        """(float[N,4] x, int64[N] labels) => (float y) {
            h = MatMul(x, w)  y = SoftmaxCrossEntropyLoss(h, labels) }""",
        {"labels": [0, 3, 2]},
        initializers={"w": np.eye(4, dtype=np.float32)},
        partitions=None,
    )
