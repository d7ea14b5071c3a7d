"""Tensors of rank above 5. The verifier refuses any that are left, so passing is the proof."""

import numpy as np
import pytest


def shape(sizes):
    return ",".join(map(str, sizes))


def ints(*values):
    return np.array(values, np.int64)


X = "float[2,3,2,3,2,4] x"


@pytest.mark.parametrize(
    ("node", "initializers"),
    [
        ("Relu(x)", {}),
        (
            "Slice(x, a, b, c, d)",
            {"a": ints(1, -1, 0), "b": ints(3, -9, 4), "c": ints(1, 3, 5), "d": ints(1, -1, 2)},
        ),
        ("Concat<axis=3>(x, x)", {}),
        ("Tile(x, a)", {"a": ints(2, 1, 1, 2, 1, 3)}),
        ("Pad(x, a)", {"a": ints(1, 0, 0, 2, 0, 1, 0, 1, 0, 0, 0, 2)}),
        ('Pad<mode="reflect">(x, a)', {"a": ints(1, 0, 0, 2, 0, 1, 0, 1, 0, 0, 0, 2)}),
        ("Gather<axis=3>(x, a)", {"a": ints([2, 0], [-1, 1])}),
        ("Gather<axis=1>(x, a)", {"a": np.array(2)}),
        ("GatherElements<axis=3>(x, a)", {"a": np.arange(192).reshape(2, 3, 2, 2, 2, 4) % 3}),
        ("ReduceSum(x, a)", {"a": ints(0, 2, 3, 5)}),
        ("ReduceMean<keepdims=0>(x, a)", {"a": ints(1, 4)}),
        ("ReduceMax<keepdims=0>(x)", {}),
        ("Softmax<axis=1>(x)", {}),
        ("CumSum<reverse=1>(x, a)", {"a": np.array(3)}),
        ("LayerNormalization<axis=4>(x, a)", {"a": np.arange(8, dtype=np.float32).reshape(2, 4)}),
        ("MatMul(x, a)", {"a": np.arange(20, dtype=np.float32).reshape(4, 5)}),
    ],
)
def test_op_of_rank_six(legalise, node, initializers):
    legalise(f"({X}) => (float[] y) {{ y = {node} }}", initializers=initializers)


def test_indices_of_extremes(legalise):
    legalise(
        f"({X}) => (int64[] a, float[] v, int64[] i) {{ a = ArgMax<axis=1>(x) v, i = TopK<axis=3>(x, k) }}",
        initializers={"k": ints(2)},
    )


def test_scatter(legalise):
    legalise(
        f"({X}, float[2,3,2,1,2,4] u) => (float[] y) {{ y = ScatterElements<axis=3>(x, i, u) }}",
        initializers={"i": np.arange(96).reshape(2, 3, 2, 1, 2, 4) % 3},
    )


def test_gather_whose_result_alone_is_too_high(legalise):
    indices = np.arange(16).reshape(2, 2, 2, 2) % 3
    legalise("(float[2,3,2] x) => (float[] y) { y = Gather<axis=1>(x, i) }", initializers={"i": indices})


def test_neighbouring_axes_move_in_one_transpose(legalise):
    result = legalise(f"({X}) => (float[] y) {{ y = Transpose<perm=[0,1,4,5,2,3]>(x) }}")
    assert len(result.ops("transpose")) == 1


@pytest.mark.parametrize("seed", range(8))
def test_any_permutation(legalise, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 2, 2, 2, 3], rng.integers(6, 10))
    perm = rng.permutation(len(sizes))
    legalise(f"(float[{shape(sizes)}] x) => (float[] y) {{ y = Transpose<perm=[{shape(perm)}]>(x) }}")


@pytest.mark.parametrize("seed", range(8))
def test_any_broadcast(legalise, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 4, 8)
    c, a, b = (shape(np.where(rng.random(8) < 0.5, sizes, 1)[skip:]) for skip in rng.permutation(3))
    legalise(f"(bool[{c}] c, float[{a}] a, float[{b}] b) => (float[] y) {{ y = Where(c, a, b) }}")


def test_matmul_whose_batch_axes_alternate(legalise):
    legalise("(float[2,1,3,1,2,2,4] a, float[1,2,1,3,1,4,3] b) => (float[] y) { y = MatMul(a, b) }")
