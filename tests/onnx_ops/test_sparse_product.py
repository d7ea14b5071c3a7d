"""SparseToDenseMatMul, the one operator that reads a sparse tensor."""

import itertools

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import scipy.sparse
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidGraph

from harness import assert_close, assert_placed, make_model, open_reference, open_session, session_options

CPU = ort.OrtDevice.make("cpu", 0)
BETWEEN_PRODUCTS = """(float[2, 2] x) => (y) {
    b = MatMul(x, x)  c = com.microsoft.SparseToDenseMatMul(a, b)  y = MatMul(c, x) }"""
ALONE = "(float[k, n] x) => (y) { y = com.microsoft.SparseToDenseMatMul(a, x) }"


def with_sparse_input(graph, dtype=np.float32):
    model, element = make_model(graph), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model.graph.input[0].type.tensor_type.elem_type = element
    model.graph.input.append(helper.make_sparse_tensor_value_info("a", element, [None, None]))
    return model


def coo(shape, values, places):
    return ort.SparseTensor.sparse_coo_from_numpy(shape, values, np.int64(places), CPU)


def csr(shape, values, columns, row_starts):
    return ort.SparseTensor.sparse_csr_from_numpy(shape, values, np.int64(columns), np.int64(row_starts), CPU)


def as_coo(dense):
    return coo(dense.shape, dense[dense != 0], np.argwhere(dense).copy())


def as_csr(dense):
    matrix = scipy.sparse.csr_array(dense)
    return csr(dense.shape, matrix.data, matrix.indices, matrix.indptr)


def run(session, sparse, x):
    feeds = {"a": ort.OrtValue.ort_value_from_sparse_tensor(sparse), "x": ort.OrtValue.ortvalue_from_numpy(x)}
    return session.run_with_ort_values(None, feeds)[0].numpy()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64, np.uint32, np.uint64])
@pytest.mark.parametrize(("turn_a", "turn_b"), list(itertools.product([0, 1], repeat=2)))
def test_random_matrices_in_both_formats(dtype, turn_a, turn_b):
    attributes = f"<transA = {turn_a}, transB = {turn_b}, alpha = 0.5>"
    model = with_sparse_input(ALONE.replace("(a,", f"{attributes}(a,"), dtype)
    session, reference = open_session(model, session_options(threads=2), Backend="CPU"), open_reference(model)
    assert_placed(session)
    random = np.random.default_rng(0)
    for (rows, depth, columns), stored in itertools.product(
        [(3, 5, 1), (7, 2, 9), (90, 70, 33)], [as_coo, as_csr]
    ):
        a = (random.integers(-9, 10, (rows, depth)) * (random.random((rows, depth)) < 0.3)).astype(dtype)
        x = random.integers(-9, 10, (depth, columns)).astype(dtype)
        operands = stored(a.T.copy() if turn_a else a), x.T.copy() if turn_b else x
        np.testing.assert_array_equal(run(session, *operands), run(reference, *operands), strict=True)


@pytest.mark.parametrize(
    ("values", "places"), [([2, 3], [[0, 1], [0, 1]]), ([], np.zeros((0, 2)))], ids=["repeated", "none"]
)
def test_only_stored_elements_count(values, places):
    model, x = with_sparse_input(ALONE), np.float32([[np.inf, np.nan], [1, 2]])
    session, a = open_session(model, Backend="CPU"), coo([3, 2], np.float32(values), places)
    assert_placed(session)
    np.testing.assert_array_equal(run(session, a, x), [[sum(values), 2 * sum(values)], [0, 0], [0, 0]])


@pytest.mark.parametrize(
    ("sparse", "message"),
    [
        (lambda one: coo([2, 2], one, [[2, 0]]), r"element at \[2, 0\], which is outside"),
        (lambda one: coo([2, 2], one, [[0, -1]]), r"element at \[0, -1\], which is outside"),
        (lambda one: coo([2, 2], one, [3]), "indices of a sparse matrix have the shape"),
        (lambda one: csr([2, 2], one, [0], [0, 5, 1]), "spans 0 to 5 of 1 elements"),
        (lambda one: coo([2, 3], one, [[0, 0]]), "cannot multiply a sparse matrix of shape"),
    ],
)
def test_a_matrix_that_does_not_fit_is_an_error(sparse, message):
    session = open_session(with_sparse_input(ALONE), Backend="CPU")
    assert_placed(session)
    with pytest.raises((Fail, RuntimeError), match=message):
        run(session, sparse(np.float32([1])), np.eye(2, dtype=np.float32))


def assert_right_between_products(session):
    a, x = np.float32([[0, 2], [-3, 0]]), np.float32([[1, 2], [3, -1]])
    assert_close(run(session, as_coo(a), x), a @ x @ x @ x)


def test_only_core_ml_is_cut_by_it(backend):
    session = open_session(with_sparse_input(BETWEEN_PRODUCTS), Backend=backend)
    assert_placed(session, **({} if backend == "CPU" else {"partitions": 2, "left": ["SparseToDenseMatMul"]}))
    assert_right_between_products(session)


def test_a_compiled_model_keeps_the_node(tmp_path):
    settings, path = session_options(), tmp_path / "compiled.onnx"
    settings.add_session_config_entry("ep.context_enable", "1")
    settings.add_session_config_entry("ep.context_file_path", str(path))
    open_session(with_sparse_input(BETWEEN_PRODUCTS), settings, Backend="CPU")
    assert [node.op_type for node in onnx.load(path).graph.node].count("SparseToDenseMatMul") == 1
    session = open_session(path, Backend="CPU")
    assert_placed(session, partitions=3)
    assert_right_between_products(session)


def test_a_sparse_initializer_never_reaches_a_provider():
    """ONNX Runtime makes it dense while loading, and then rejects the node."""
    model = make_model(ALONE)
    values, places = (
        numpy_helper.from_array(np.float32([1, 2]), "a"),
        numpy_helper.from_array(np.array([0, 3])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 2]))
    with pytest.raises(InvalidGraph, match=r"Type 'tensor\(float\)' of input parameter \(a\)"):
        open_session(model)
