"""Kernels that work along one axis, at the lengths where they change their method."""

import numpy as np
import pytest

pytestmark = pytest.mark.kernels

CPU = ["CPU"]
LENGTHS = [1, 2, 3, 4, 5, 15, 16, 17, 31, 32, 33, 80, 129]


def with_ties(seed, *shape):
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(np.float32)


@pytest.mark.parametrize("length", LENGTHS)
def test_rows_are_reduced_and_normalised(check, length):
    model = """(float[N,L] x) => (float[N,1] a, float[N,1] b, float[N,1] c, float[N,1] d, float[N,L] e) {
        a = ReduceSum(x, axes) b = ReduceMean(x, axes) c = ReduceMax(x, axes) d = ReduceMin(x, axes)
        shifted = Add(x, x) e = Softmax(shifted) }"""
    feeds = [{"x": with_ties(rows, rows, length)} for rows in (15, 16, 64, 203)]
    check(model, feeds, initializers={"axes": np.int64([1])}, backends=CPU)


@pytest.mark.parametrize("length", LENGTHS)
def test_the_first_extreme_of_a_row_is_found(check, length):
    model = """(float[N,L] x) => (int64[N,1] a, int64[N,1] b) {
        a = ArgMax<axis = 1>(x) b = ArgMin<axis = 1>(x) }"""
    x = with_ties(length, 50, length)
    one_sign = [x - 20, x + 20, np.minimum(x, 0), np.full_like(x, -np.inf), np.full_like(x, np.inf)]
    check(model, [{"x": each} for each in (x, *one_sign)], backends=CPU)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [1, 2, 20, 32, 33, 70, 300])
def test_top_k_keeps_ties_in_order(check, k, largest):
    model = f"""(float[A,300,B] x) => (float[A,{k},B] y, int64[A,{k},B] i) {{
        y, i = TopK<axis = 1, largest = {largest}>(x, k) }}"""
    x = with_ties(k, 4, 300, 1)
    lanes = [x, np.sort(x, 1), -np.sort(x, 1), x + np.linspace(0, 1, 300, dtype=np.float32)[:, None]]
    feeds = [{"x": each} for each in (*lanes, with_ties(k, 2, 300, 3))]
    check(model, feeds, initializers={"k": np.int64([k])}, backends=CPU)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float", "int64"])
def test_a_transposition_moves_every_element(check, dtype):
    model = f"({dtype}[N,A,B] x) => ({dtype}[N,B,A] y) {{ y = Transpose<perm = [0, 2, 1]>(x) }}"
    random, element = np.random.default_rng(0), "float32" if dtype == "float" else dtype
    sides = [(short, long) for short in (2, 3, 4, 5, 16, 37) for long in (7, 64, 131, 2100)]
    shapes = [(2, *side[::order]) for side in sides for order in (1, -1)]
    check(model, [{"x": random.integers(0, 256, shape).astype(element)} for shape in shapes], backends=CPU)
