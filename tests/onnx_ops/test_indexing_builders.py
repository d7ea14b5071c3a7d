import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from harness import assert_placed, make_feeds, make_model, open_session
from harness.checking import STRICT
from harness.releases import released_before

TYPES = [np.float32, np.float16, np.int64, np.int32, np.int8, np.uint8, np.bool_]
REDUCTIONS = ["add", "mul", "max", "min"]
NUMBERS = np.arange(24).reshape(2, 3, 4) % 5


@pytest.mark.parametrize("indices", [np.int64(-1), np.int32([[0, -3], [2, 2]]), np.int64([]), [1]])
@pytest.mark.parametrize("axis", [1, -1])
def test_gather(check_node, indices, axis):
    check_node("Gather", (2, 3, 4), indices, axis=axis)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_is_gathered_and_scattered(check_node, dtype):
    data = NUMBERS.astype(dtype)
    check_node("Gather", data, np.int64([3, 0]), axis=2)
    check_node("ScatterND", data, np.int64([[1, 2], [0, -2]]), data[0, :2])


@pytest.mark.parametrize("shape", [(2, 5, 4), (1, 2, 3)])
def test_gather_elements_takes_smaller_indices(check_node, shape):
    check_node("GatherElements", (2, 3, 4), np.random.default_rng(0).integers(-3, 3, shape), axis=1)


@pytest.mark.parametrize(
    ("indices", "batch_dims"),
    [
        ([[1], [-2]], 0),
        ([[[1, -1], [0, 2]]], 0),
        ([1, 2, -4], 0),
        ([[2], [-1]], 1),
        ([[[2, 3]], [[-1, -2]]], 1),
        ([[[0], [1], [2]], [[3], [-1], [0]]], 2),
    ],
)
def test_gather_nd(check_node, indices, batch_dims):
    check_node("GatherND", (2, 3, 4), np.int64(indices), batch_dims=batch_dims)


@pytest.mark.parametrize(("op", "opset"), [("Scatter", 10), ("ScatterElements", 18)])
def test_scatter_elements_takes_smaller_indices(check_node, op, opset):
    check_node(op, (2, 3, 4), np.int64([[[0, 1], [2, 0]]]), (1, 2, 2), axis=1, opset=opset)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_updates_to_one_place_are_merged(check_node, reduction, dtype):
    data = NUMBERS.astype(dtype)
    check_node(
        "ScatterElements", data, np.int32(NUMBERS % 3 - 1), data[::-1].copy(), axis=1, reduction=reduction
    )
    check_node("ScatterND", data, np.int64([[1, 2], [0, 0], [1, -1]]), data[0], reduction=reduction)


@pytest.mark.parametrize(("mode", "starts"), [("linear", None), ("linear", [3, 0]), ("circular", [4, 12])])
def test_tensor_scatter(check_node, mode, starts):
    check_node("TensorScatter", (2, 3, 5, 4), (2, 3, 2, 4), starts and np.int64(starts), mode=mode, opset=24)


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reverse_sequence(check_node, time_axis):
    axes = {"time_axis": time_axis, "batch_axis": 1 - time_axis}
    leaves_empty_ones_unwritten = released_before(1, 28)
    check_node(
        "ReverseSequence", (4, 4, 2), np.int64([4, 1, 0, 3]), by_onnx=leaves_empty_ones_unwritten, **axes
    )


@pytest.mark.parametrize("length", [-1, 5])
def test_reverse_sequence_refuses_an_impossible_length(backend, length):
    model = "(float[4,1] x, int64[1] n) => (float[4,1] y) { y = ReverseSequence(x, n) }"
    session = open_session(model, Backend=backend)
    assert_placed(session)
    with pytest.raises(
        Exception, match=f"y.*sequence length {length} is out of range: it must be from 0 to 4"
    ):
        session.run(None, {"x": np.ones((4, 1), np.float32), "n": np.int64([length])})


@pytest.mark.parametrize(
    "node",
    ["Gather<axis = 1>(x, i)", "GatherElements<axis = 1>(x, i)", "GatherND(x, i)", "ScatterND(x, i, u)"],
)
@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_is_an_error_and_the_session_survives(backend, node, index):
    """[0, 3] names an element of the flattened [4, 3] matrix, but is still out of range."""
    model = make_model(f"(float[4,3] x, int64[1,2] i, float[1] u) => (float[] y) {{ [lookup] y = {node} }}")
    session = open_session(model, Backend=backend, **STRICT)
    assert_placed(session)
    with pytest.raises(Fail, match=f"lookup.*index {index} is out of range for a size of 3"):
        session.run(None, make_feeds(model, {"i": [[0, index]]}))
    assert np.isfinite(session.run(None, make_feeds(model, {"i": [[0, 2]]}))[0]).all()


@pytest.mark.parametrize("start", [-1, 3])
def test_tensor_scatter_refuses_to_write_outside_the_cache(backend, start):
    graph = "(float[1,4,2] x, float[1,2,2] u, int64[1] at) => (float[] y) { y = TensorScatter(x, u, at) }"
    model = make_model(graph, opset=24)
    session = open_session(model, Backend=backend, **STRICT)
    assert_placed(session)
    with pytest.raises(Fail, match="out of range"):
        session.run(None, make_feeds(model, {"at": [start]}))
