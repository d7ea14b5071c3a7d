"""Scales that join convolutions, and projections that join each other."""

import numpy as np
import pytest

from harness.programs import kernels_of, ops_of


def normal(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}


NORM = normal(scale=6, shift=6, mean=6, bias=6) | {"variance": np.linspace(0.5, 2, 6, dtype=np.float32)}


@pytest.mark.parametrize(
    ("convolution", "weight", "op"),
    [
        ("Conv(x, w)", (6, 4, 3, 3), "conv"),
        ("Conv<group=2>(x, w, bias)", (6, 2, 3, 3), "conv"),
        ("ConvTranspose<group=2, strides=[2,2]>(x, w, bias)", (4, 3, 2, 2), "conv_transpose"),
    ],
)
def test_a_batch_norm_joins_its_convolution(check, convolution, weight, op):
    model = f"""(float[2,4,5,5] x) => (float[2,6,H,W] y) {{
        c = {convolution} y = BatchNormalization(c, scale, shift, mean, variance) }}"""
    constants = NORM | normal(w=weight)
    check(model, initializers=constants)
    assert ops_of(model, initializers=constants) == [op]


def test_a_convolution_with_another_reader_is_not_repeated(check):
    model = "(float[1,4,5] x) => (float[1,6,3] y, float[1,6,3] c) { c = Conv(x, w) y = Mul(c, s) }"
    constants = normal(w=(6, 4, 3), s=(6, 1))
    check(model, initializers=constants)
    assert ops_of(model, initializers=constants) == ["conv", "mul"]


def test_a_scale_goes_before_a_bias(check):
    model = "(float[3,4] x) => (float[3,6] y) { p = MatMul(x, w) b = Add(bias, p) y = Mul(scale, b) }"
    constants = NORM | normal(w=(4, 6))
    check(model, initializers=constants)
    assert ops_of(model, initializers=constants) == ["matmul", "mul", "add"]


def projected_attention(keys_from="x", outputs=""):
    return f"""(float[2,S,12] x, float[2,T,12] memory) => (float[2,S,3,4] y {outputs})
        <int64[4] heads = {{2, -1, 3, 4}}> {{
        q0 = MatMul(x, wq) q1 = Add(bq, q0) q2 = Reshape(q1, heads) q = Transpose<perm=[0,2,1,3]>(q2)
        k1 = MatMul({keys_from}, wk) k2 = Reshape(k1, heads) k = Transpose<perm=[0,2,3,1]>(k2)
        v0 = MatMul({keys_from}, wv) v1 = Add(v0, bv) v2 = Reshape(v1, heads)
        v = Transpose<perm=[0,2,1,3]>(v2)
        s = MatMul(q, k) p = Softmax(s) o = MatMul(p, v) y = Transpose<perm=[0,2,1,3]>(o) }}"""


PROJECTIONS = normal(wq=(12, 12), wk=(12, 12), wv=(12, 12), bq=12, bv=12)


@pytest.mark.parametrize(
    ("model", "products"),
    [
        (projected_attention(), 1),
        (projected_attention("memory"), 2),
        (projected_attention(outputs=", float[2,3,S,4] v"), 2),
    ],
    ids=["self", "cross", "values kept"],
)
def test_projections_of_one_value_are_merged(check, model, products):
    check(model, [normal(x=(2, n, 12)) for n in (5, 1, 9)], initializers=PROJECTIONS)
    assert ops_of(model, initializers=PROJECTIONS).count("matmul") == products


def test_a_merged_weight_still_serves_another_reader(check):
    model = projected_attention(outputs=", float[2,S,12] z").removesuffix("}")
    model += "r = Relu(x) z = MatMul(r, wk) }"
    check(model, [normal(x=(2, n, 12)) for n in (5, 2)], initializers=PROJECTIONS)


def test_attention_reads_merged_projections_in_place():
    kernels = kernels_of(projected_attention(), initializers=PROJECTIONS)
    assert kernels[-1] == "strided_attention"
    assert not {"transpose", "slice_by_index"} & set(kernels)
