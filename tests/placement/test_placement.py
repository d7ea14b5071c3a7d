import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxruntime_ep_coreml as coreml
from harness import assert_placed, check, make_model, open_session, placement, session_options


def reasons(model, **options):
    return {each.node: each.reason for each in coreml.explain(make_model(model), options=options).refusals}


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=12))
def test_random_graphs_get_the_fewest_acyclic_partitions(recipe):
    """No grouping can have fewer partitions than the most runs of taken nodes along one path."""
    lines, runs, taken = [], [0], [False]
    for i, (take, a, b) in enumerate(recipe, 1):
        sources = [a % i, b % i]
        if take:
            lines.append(f"v{i} = MatMul(v{sources[0]}, v{sources[1]})")
        else:
            sources = sources[:1]
            lines.append(f"v{i} = ai.onnx.ml.Binarizer(v{sources[0]})")
        runs.append(max(runs[s] + (take and not taken[s]) for s in sources))
        taken.append(take)
    outputs = ", ".join(f"float[2,2] v{i}" for i in range(1, len(runs)))
    model = f"(float[2,2] v0) => ({outputs}) {{ {' '.join(lines)} }}"
    turn = np.float32([[0.6, -0.8], [0.8, 0.6]])
    check(model, {"v0": turn}, backends=["CPU"], partitions=max(runs), left=["Binarizer"], atol=1e-3)


def test_shape_arithmetic_does_not_cut(check):
    model = """(float[N,M] x) => (float[A,B] y) <int64 zero = {0}, int64 one = {1}> {
        h = Tanh(x)  s = Shape(h)  n = Gather(s, zero)  r = Range(zero, n, one)
        total = ReduceSum(r)  size = Shape(r)  target = Concat<axis = 0>(size, total)
        ones = ConstantOfShape(target)  y = Exp(ones) }"""
    check(model, [{"x": np.ones((n, 2), np.float32)} for n in (3, 5, 1)])


def test_an_input_whose_value_decides_a_shape_does_not_cut(check):
    model = """(float[12] x, int64[1] rows) => (float[A,B] y) <int64[1] rest = {-1}> {
        target = Concat<axis = 0>(rows, rest)  h = Reshape(x, target)  y = Softmax(h) }"""
    check(model, [{"rows": [rows]} for rows in (2, 3, 2)])


DURATIONS = """(float[N,4] x, float[4,4] w) => (float[M] y) <float zero = {0}, float one = {1}> {
    h = MatMul(x, w)  a = Abs(h)  total = ReduceSum<keepdims = 0>(a)  frames = Ceil(total)
    r = Range(zero, frames, one)  s = Sin(r)  t = Mul(s, total)  y = Tanh(t) }"""


def test_a_shape_computed_from_data_cuts_once(check):
    check(DURATIONS, [{}, {}], partitions=2, atol=1e-3)
    boundary = coreml.explain(make_model(DURATIONS)).partitions[1].boundary
    assert (boundary.op_type, boundary.data_decides_shape) == ("Range", True)
    assert "frames" in boundary.reason


@pytest.mark.parametrize(
    "scales",
    [
        "scales = DequantizeLinear(codes, half)",
        "h = Cast<to = 10>(codes)  m = Relu(h)  g = Cast<to = 1>(m)  scales = Mul(g, half)",
        "d = DequantizeLinear(codes, half)  q = QuantizeLinear(d, half)  scales = DequantizeLinear(q, half)",
        "d = DequantizeLinear(codes, half)  t = Trilu<upper = 0>(eye)  scales = MatMul(d, t)",
    ],
)
def test_any_operator_can_compute_a_needed_value(check, scales):
    check(f"""(float[1,2,3] x) => (float[1,2,6] y)
        <uint8[3] codes = {{2, 2, 4}}, float half = {{0.5}}, float[3,3] eye = {{1,5,5, 0,1,5, 0,0,1}}> {{
        {scales}  y = Resize(x, , scales) }}""")


def test_a_random_shape_is_not_frozen(backend):
    session = open_session(
        """(float[1] x) => (float[N] y) {
            u = RandomUniform<shape = [1], low = 1.0, high = 9.0, seed = 1.0>()  n = Cast<to = 7>(u)
            e = Expand(x, n)  a = Exp(e)  b = Neg(a)  y = Abs(b) }""",
        Backend=backend,
    )
    assert len({len(session.run(None, {"x": np.float32([0])})[0]) for _ in range(12)}) > 2
    assert "Expand" in placement(session).partitions[-1]


SELECTION = """(float[N,4] x, float[4,4] w) => (float[M,K] y) {{
    h = MatMul(x, w)  r = Relu(h)  found = NonZero(r)  f = Cast<to = 1>(found)  {} }}"""


def test_a_trivial_piece_is_given_back(check):
    model = SELECTION.format("y = Neg(f)")
    check(model, left=["NonZero", "Cast", "Neg"])
    assert reasons(model)["found"] == "the size of its output depends on the data"
    assert "too little work" in reasons(model)["f"]
    model = "(float[2,2] x) => (float[2,2] y) { i = ai.onnx.ml.Binarizer(x)  y = Neg(i) }"
    check(model, partitions=0, left=["Binarizer", "Neg"])
    assert "to pay for the boundary" in reasons(model)["y"]


def test_a_piece_with_real_work_is_kept(check):
    check(SELECTION.format("t = Transpose(f)  y = MatMul(f, t)"), partitions=2, left=["NonZero"])


def test_a_trivial_model_is_taken_whole(check):
    check("(float[2] x) => (float[2] y) { y = Identity(x) }")


def test_a_weight_is_prepared_in_the_partition_that_uses_it():
    model = make_model(
        """(float[4,4] x) => (float[4,4] y) {
            t = Transpose(w)  h = MatMul(x, x)  i = ai.onnx.ml.Binarizer(h)  y = MatMul(i, t) }""",
        initializers={"w": np.ones((4, 4), np.float32)},
    )
    found = placement(open_session(model, session_options(optimize=False)))
    assert sorted(map(sorted, found.partitions)) == [["MatMul"], ["MatMul", "Transpose"]]


def test_require_static_input_shapes_leaves_the_dynamic_nodes(check):
    model = "(float[4,4] x, float[N] z) => (float[4,4] y, float[N] t) { y = MatMul(x, x)  t = Tanh(z) }"
    check(model, options={"RequireStaticInputShapes": 1}, left=["Tanh"])
    assert reasons(model, RequireStaticInputShapes=1) == {
        "t": "its input z has no fixed shape, and RequireStaticInputShapes is 1"
    }


def test_an_earlier_provider_keeps_its_nodes():
    model = make_model("(float[2] x) => (float[2] y) { y = Relu(x) }").SerializeToString()
    session = ort.InferenceSession(model, session_options(), ["CPUExecutionProvider", coreml.provider()])
    assert_placed(session, partitions=0, left=["Relu"])
    assert [each.cause for each in coreml.report(session).refusals] == ["assigned"]
