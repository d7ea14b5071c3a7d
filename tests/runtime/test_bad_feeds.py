"""A feed that the model cannot take gives an error with the node and the values, and spares the session."""

import numpy as np
import pytest

from harness import (
    assert_close,
    assert_placed,
    make_feeds,
    make_model,
    open_reference,
    open_session,
)

TABLE = {"table": np.arange(20, dtype=np.float32).reshape(5, 4)}
LOOKUP = "(int64[N] i) => (float[N,4] y) { y = Gather(table, i) }"
POSITIONS = """(float[N,4] x) => (float[N,4] y) <int64[1] zero = {0}> {
    n = Shape<end = 1>(x)  positions = Slice(table, zero, n)  y = Add(x, positions) }"""
LEARNED_POSITIONS = """(float[N] x) => (float[N,4] y) <int64 zero = {0}, int64 one = {1}> {
    n = Size(x)  positions = Range(zero, n, one)  y = Gather(table, positions) }"""
RESHAPE = "(float[6] x, int64[2] s) => (float[A,B] y) { y = Reshape(x, s) }"


def ones(*shape):
    return np.ones(shape, np.float32)


# The graph, a good feed, a bad feed, and what the message must show.
CASES = {
    "index": (LOOKUP, {"i": [4, -5]}, {"i": [0, 17]}, ["17", "5"]),
    "negative index": (LOOKUP, {"i": [4, -5]}, {"i": [0, -6]}, ["-6", "5"]),
    "index beyond int32": (LOOKUP, {"i": [1]}, {"i": [2**32 + 1]}, [str(2**32 + 1)]),
    "lowest index": (LOOKUP, {"i": [1]}, {"i": [-(2**63)]}, [str(-(2**63))]),
    "element index": (
        "(int64[1,4] i) => (float[1,4] y) { y = GatherElements(table, i) }",
        {"i": [[0, 1, 2, 4]]},
        {"i": [[0, 1, 2, 77]]},
        ["77"],
    ),
    "index tuple": (
        "(int64[1,2] i) => (float[1] y) { y = GatherND(table, i) }",
        {"i": [[4, 3]]},
        {"i": [[0, 13]]},
        ["13"],
    ),
    "scattered index": (
        "(int64[1,1] i, float[1,4] x) => (float[5,4] y) { y = ScatterND(table, i, x) }",
        {"i": [[4]]},
        {"i": [[99]]},
        ["99"],
    ),
    "scattered element": (
        "(int64[1,4] i, float[1,4] x) => (float[5,4] y) { y = ScatterElements(table, i, x) }",
        {"i": [[0, 1, 2, 4]]},
        {"i": [[0, 1, 2, -44]]},
        ["-44"],
    ),
    "broadcast": (
        "(float[N] a, float[M] b) => (float[K] y) { y = Add(a, b) }",
        {},
        {"a": ones(3), "b": ones(7)},
        ["[3]", "[7]"],
    ),
    "inner size": (
        "(float[2,N] x) => (float[2,4] y) { y = MatMul(x, table) }",
        {"x": ones(2, 5)},
        {"x": ones(2, 9)},
        ["[2, 9]", "[5, 4]"],
    ),
    "concat": (
        "(float[1,N] x) => (float[6,4] y) { y = Concat<axis = 0>(x, table) }",
        {"x": ones(1, 4)},
        {"x": ones(1, 9)},
        ["[1, 9]", "[5, 4]"],
    ),
    "channels": (
        "(float[1,C,N] x, float[2,3,3] w) => (float[1,2,M] y) { y = Conv(x, w) }",
        {},
        {"x": ones(1, 7, 3)},
        ["7", "3"],
    ),
    "reshape": (RESHAPE, {"s": [2, 3]}, {"s": [4, -1]}, ["[6]", "[4, -1]"]),
    "reshape that overflows": (RESHAPE, {"s": [2, 3]}, {"s": [2**62, 2**62]}, [str(2**62)]),
    "negative size": (
        "(int64[1] s) => (float[N] y) { y = ConstantOfShape(s) }",
        {"s": [2]},
        {"s": [-3]},
        ["-3"],
    ),
    "top k": (
        "(float[5] x, int64[1] k) => (float[K] y, int64[K] i) { y, i = TopK(x, k) }",
        {"k": [2]},
        {"k": [11]},
        ["11", "5"],
    ),
    "division": (
        "(int64[2] a, int64[2] b) => (int64[2] y) { y = Div(a, b) }",
        {"b": [1, 2]},
        {"b": [1, 0]},
        ["zero"],
    ),
    "remainder": (
        "(int32[2] a, int32[2] b) => (int32[2] y) { y = Mod(a, b) }",
        {"b": [1, 2]},
        {"b": [0, 1]},
        ["zero"],
    ),
    "sliced position table": (POSITIONS, {}, {"x": ones(8, 4)}, ["[8, 4]", "[5, 4]"]),
    "gathered position table": (LEARNED_POSITIONS, {}, {"x": ones(6)}, ["5"]),
    "gathered position table, long": (LEARNED_POSITIONS, {}, {"x": ones(600)}, ["5"]),
}


@pytest.mark.parametrize(("graph", "good", "bad", "shown"), CASES.values(), ids=CASES)
def test_the_error_names_the_node_and_the_session_goes_on(backend, graph, good, bad, shown):
    model = make_model(graph, initializers=TABLE)
    model.graph.node[-1].name = "/the/culprit"
    session = open_session(model, Backend=backend, CPUFallback=0, VerifyFirstRun=0)
    assert_placed(session)
    good = make_feeds(model, good)
    expected = open_reference(model).run(None, good)
    for _ in range(2):
        with pytest.raises(Exception, match="/the/culprit") as raised:
            session.run(None, make_feeds(model, bad))
        message = str(raised.value).partition("/the/culprit")[2]
        assert all(part in message for part in shown), message
        assert_close(session.run(None, good)[0], expected[0])


def test_a_fault_is_blamed_on_its_node_inside_a_fused_step():
    model = make_model(
        """(int64[N] a, int64[N] b) => (int64[N] y) {
            sum = Add(a, b)  quotient = Div(sum, b)  y = Mul(quotient, a) }"""
    )
    with pytest.raises(Exception, match="quotient"):
        open_session(model).run(None, {"a": np.int64([1]), "b": np.int64([0])})


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_dividing_the_lowest_integer_by_minus_one_wraps(dtype):
    session = open_session(f"({dtype}[1] a, {dtype}[1] b) => ({dtype}[1] y) {{ y = Div(a, b) }}")
    assert_placed(session)
    lowest = np.array([np.iinfo(dtype).min], dtype)
    assert_close(session.run(None, {"a": lowest, "b": np.array([-1], dtype)})[0], lowest)
