"""com.microsoft's CDist and Inverse."""

import numpy as np
import pytest

from harness import make_feeds, make_model, open_whole


def invertible(random, *shape):
    """Well conditioned, and with shuffled rows, so that elimination must pivot."""
    size = shape[-1]
    matrices = random.standard_normal(shape) / max(size, 1) ** 0.5 + 4 * np.eye(size)
    return matrices[..., random.permutation(size), :]


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_distances_between_rows(check_node, metric):
    check_node("com.microsoft.CDist", (5, 7), (19, 7), constants=[1], metric=metric)


def test_a_row_is_near_itself_and_never_nan(check):
    graph = '(float[9,33] a) => (float[9,9] y) { y = com.microsoft.CDist<metric = "euclidean">(a, a) }'
    check(graph, atol=1e-2)


@pytest.mark.parametrize("rows", [0, 1, 6])
def test_distances_of_doubles(check, rows):
    graph = f"(double[{rows},3] a, double[5,3] b) => (double[{rows},5] y) {{ y = com.microsoft.CDist(a, b) }}"
    check(graph, backends=["CPU"], rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 4, 4), (0, 2, 2), (2, 0, 0)])
def test_inverse(check_node, shape):
    check_node("com.microsoft.Inverse", invertible(np.random.default_rng(0), *shape))


def test_inverse_of_halves_with_zeros_on_the_diagonal(check_node):
    check_node("com.microsoft.Inverse", np.float16([[0, 2, 0], [0, 0, 4], [1, 3, 0]]))


@pytest.mark.parametrize(("name", "dtype", "tolerance"), [("float", "f4", 1e-5), ("double", "f8", 1e-13)])
def test_inverses_of_sizes_around_a_panel(check, name, dtype, tolerance):
    random = np.random.default_rng(1)
    shapes = [(random.integers(1, 40), size, size) for size in (2, 15, 16, 17, 32, 33, 70)]
    runs = [{"x": invertible(random, *shape).astype(dtype)} for shape in shapes]
    graph = f"({name}[B,N,N] x) => ({name}[B,N,N] y) {{ y = com.microsoft.Inverse(x) }}"
    check(graph, runs, backends=["CPU"], rtol=tolerance, atol=tolerance)


def test_a_singular_matrix_spoils_only_its_own_inverse():
    session = open_whole("(float[2,2,2] x) => (float[2,2,2] y) { y = com.microsoft.Inverse(x) }")
    (y,) = session.run(None, {"x": np.float32([[[1, 2], [2, 4]], [[2, 0], [0, 4]]])})
    assert not np.isfinite(y[0]).any()
    assert y[1].tolist() == [[0.5, 0], [0, 0.25]]


@pytest.mark.parametrize(
    ("node", "message"), [("Inverse(x)", "must be square"), ("CDist(x, z)", "matrices of one width")]
)
def test_matrices_that_do_not_fit_are_an_error(node, message):
    model = make_model(f"(float[A,B] x, float[C,D] z) => (float[?,?] y) {{ y = com.microsoft.{node} }}")
    with pytest.raises(Exception, match=message):
        open_whole(model).run(None, make_feeds(model, {"x": np.ones((3, 2), np.float32)}))
