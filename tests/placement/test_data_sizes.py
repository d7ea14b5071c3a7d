"""What follows a node whose output's size the data decides."""

import numpy as np
import pytest

import onnxruntime_ep_coreml as coreml
from harness import assert_close, make_model, open_reference, open_session, placement
from harness.checking import STRICT
from harness.data_sizes import assert_only_selection_stays

ROWS = 40
WEIGHTS = {"w": np.random.default_rng(0).normal(0, 0.3, (8, 8)).astype(np.float32)}


def selection(tail, inputs=""):
    """`rows` are those of a product whose score is positive."""
    text = f"""(float[N,8] x, float[N] score{inputs}) => (float[M,8] y) <float zero = {{0}}> {{
        h = MatMul(x, w)  high = Greater(score, zero)  found = NonZero(high)  at = Transpose(found)
        rows = GatherND(h, at)  {tail} }}"""
    return make_model(text, initializers=WEIGHTS)


def feed(count):
    random = np.random.default_rng(count)
    score = np.float32(random.permutation(ROWS) < count) - 0.5
    return {"x": random.standard_normal((ROWS, 8), np.float32), "score": score}


def run_counts(model, backend, counts, partitions):
    session = open_session(model, Backend=backend, **(STRICT if backend == "Simulator" else {}))
    assert_only_selection_stays(session, partitions)
    reference = open_reference(model)
    for count in counts:
        assert_close(session.run(None, feed(count))[0], reference.run(None, feed(count))[0])
    return session


def test_a_light_tail_stays_and_names_the_node_that_sizes_it(backend):
    model = selection("e = Exp(rows)  m = Mul(e, rows)  y = Tanh(m)")
    session = run_counts(model, backend, [0, 3, ROWS], partitions=1)
    assert placement(session).left == ["Exp", "GatherND", "Mul", "NonZero", "Tanh", "Transpose"]
    (refusal,) = (each for each in coreml.report(session).refusals if each.node == "y")
    assert refusal.reason.endswith("a plan for each size that found (NonZero) gives")


def test_a_heavy_tail_is_one_partition_that_runs_in_size_classes(empty_cache):
    model = selection("p = MatMul(rows, w)  y = Softmax<axis = 0>(p)")
    session = run_counts(model, "Simulator", [3, 4, 5, 6, *range(17, 33)], partitions=2)
    assert placement(session).left == ["NonZero"]
    (served,) = coreml.report(session).partitions[1].size_classes
    assert served.inputs["found"] == (1, 32)


def test_light_nodes_join_several_sizes_before_the_partition(backend):
    model = selection("""low = Not(high)  rest = NonZero(low)  to = Transpose(rest)  others = GatherND(x, to)
        both = Concat<axis = 0>(rows, others)  p = MatMul(both, w)  y = Tanh(p)""")
    session = run_counts(model, backend, [0, 7, 21, ROWS], partitions=2)
    assert placement(session).partitions[1] in (["MatMul", "Tanh"], ["Tanh", "MatMul"])
    assert len(coreml.report(session).partitions[1].shapes) == 1


def test_a_scatter_brings_back_the_size_of_its_input(backend):
    model = selection("""whole = ScatterND(x, at, rows)  square = Einsum<equation = "ij,ik->jk">(whole, whole)
        signs = ai.onnx.ml.Binarizer(square)  e = Tanh(whole)  top = ReduceMax(signs)  m = Mul(e, top)
        a = Abs(m)  y = Neg(a)""")
    found = placement(open_session(model, Backend=backend))
    assert (len(found.partitions), found.left) == (3, ["Binarizer", "NonZero"])


@pytest.mark.parametrize("classes", [1, 12])
def test_a_threshold_and_a_suppression_for_each_class_cut_once(check, classes):
    each = """s{0} = Gather<axis = 1>(scores, c{0})  g{0} = Greater(s{0}, half)  n{0} = NonZero(g{0})
        t{0} = Transpose(n{0})  b{0} = GatherND(boxes, t{0})  p{0} = GatherND(s{0}, t{0})
        u{0} = Unsqueeze(b{0}, first)  v{0} = Unsqueeze(p{0}, two)
        k{0} = NonMaxSuppression(u{0}, v{0}, most, half)  i{0} = Gather<axis = 1>(k{0}, last)
        y{0} = Gather(b{0}, i{0})"""
    constants = ", ".join(f"int64 c{i} = {{{i}}}" for i in range(classes))
    text = f"""(float[30,{classes}] x, float[{classes},4] w) => (float[M,4] y) <float half = {{0.5}},
        int64[1] first = {{0}}, int64[2] two = {{0, 1}}, int64 most = {{5}}, int64 last = {{2}},
        {constants}> {{
        scores = Sigmoid(x)  boxes = MatMul(x, w)  {" ".join(map(each.format, range(classes)))}
        y = Concat<axis = 0>({", ".join(f"y{i}" for i in range(classes))}) }}"""
    left = ["Concat", "Gather", "GatherND", "NonMaxSuppression", "NonZero", "Transpose", "Unsqueeze"]
    check(text, [{}, {}], left=left)
