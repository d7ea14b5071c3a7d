import numpy as np
import pytest


@pytest.mark.parametrize(
    "shapes",
    [[(4,), (4,)], [(4,), (2, 4, 3)], [(2, 3, 4), (4,)], [(2, 1, 3, 4), (5, 4, 2)], [(2, 0), (0, 3)]],
)
def test_matmul(check_node, shapes):
    check_node("MatMul", *shapes)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_matmul_of_integers_is_exact(check_node, dtype):
    check_node("MatMul", np.array([[4097, -3]], dtype), np.array([[4097, 1], [2, 5]], dtype))


@pytest.mark.parametrize("c", [None, (), (5,), (3, 1)])
@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm(check_node, c, transposed):
    a, b = ((4, 3), (5, 4)) if transposed else ((3, 4), (4, 5))
    check_node("Gemm", a, b, c, alpha=0.5, beta=-2.0, transA=transposed, transB=transposed, constants=(1,))


@pytest.mark.parametrize("x", [(1, 1), (2, 3, 4, 4), np.float32([[[0, 1], [2, 0]], [[0, 1], [0, 2]]])])
def test_det(check_node, x):
    check_node("Det", x)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("i,j->ij", [(2,), (3,)]),
        ("ii", [(3, 3)]),
        ("iji->ji", [(3, 2, 3)]),
        ("...ii ->...i", [(2, 3, 3)]),
        ("bhqd, bhkd -> bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk->...ki", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ab,bc,cd,a->d", [(2, 3), (3, 4), (4, 5), (2,)]),
        ("ij,ij->i", [(2, 1), (2, 3)]),
        (",iK", [(), (2, 3)]),
        ("ij,kl->", [(2, 3), (4, 2)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(check_node, equation, shapes):
    check_node("Einsum", *shapes, equation=equation, by_onnx=True)
