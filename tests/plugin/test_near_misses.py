"""Graphs that resemble a pattern that a pass rewrites, or that sit at the edge of what a kernel assumes."""

import numpy as np
import pytest

INT64_MAX = 2**63 - 1


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32) / 3


def test_a_factor_of_the_queries_behind_an_op_that_changes_nothing(check):
    graph = """(float[1,2,n,4] q, float[1,2,4,n] k, float[1,2,n,4] v) => (float[1,2,n,4] y)
        <float factor = {0.3}, float nothing = {0}> {
        scaled = Mul(q, factor)  same = Add(scaled, nothing)
        scores = MatMul(same, k)  weights = Softmax(scores)  y = MatMul(weights, v) }"""
    check(graph, [{"q": normal(1, 2, length, 4) * 6} for length in (3, 35)])


@pytest.mark.parametrize("operands", ["x, w", "w, x"])
def test_a_product_that_is_subtracted_is_not_given_a_bias(check, operands):
    graph = f"(float[6,6] x) => (float[6,6] y) {{ product = MatMul({operands})  y = Sub(b, product) }}"
    check(graph, initializers={"w": normal(6, 6), "b": normal(6)})


def test_a_transpose_that_keeps_the_order_is_not_a_transposed_operand(check):
    graph = """(float[5,5] x) => (float[5,5] y) {
        same = Transpose<perm = [0, 1]>(x)  product = MatMul(same, w)  y = Add(product, b) }"""
    check(graph, initializers={"w": normal(5, 5), "b": normal(5)})


def test_a_constant_that_varies_over_the_image_is_not_a_bias(check):
    graph = """(float[2,18,5,5] x) => (float[2,18,5,5] y) {
        mixed = Conv<group = 3>(x, w)  shifted = Add(mixed, image)  y = Relu(shifted) }"""
    check(graph, initializers={"w": normal(18, 6, 1, 1), "image": normal(1, 18, 5, 5)})


def test_a_padding_that_also_crops_is_not_a_convolutions_own(check):
    graph = """(float[1,3,h,w] x) => (float[] y) <int64[8] pads = {0, 0, 1, -2, 0, 0, -1, 2}> {
        moved = Pad(x, pads)  y = Conv<pads = [1, 1, 1, 1], strides = [1, 2]>(moved, filters) }"""
    feeds = [{"x": normal(1, 3, *size)} for size in ((7, 10), (8, 5))]
    check(graph, feeds, initializers={"filters": normal(5, 3, 3, 3)})


def test_gemm_follows_its_rows_down_to_none_and_back(check):
    graph = """(float[rows,3] x) => (float[n,4,6] y) <int64[3] groups = {-1, 4, 6}> {
        product = Gemm(x, w, b)  y = Reshape(product, groups) }"""
    feeds = [{"x": normal(rows, 3)} for rows in (4, 20, 0, 4)]
    check(graph, feeds, initializers={"w": normal(3, 6), "b": normal(6)})


@pytest.mark.parametrize("bound", ["Relu(a)", "Clip(a, low, high)", "Min(a, high)", "Max(low, a)"])
@pytest.mark.parametrize("between", ["Identity(root)", "MatMul(root, w)"])
def test_nan_passes_a_bound_alone_or_after_a_product(check, bound, between):
    graph = f"""(float[4,21] x) => (float[4,21] y) <float low = {{-0.5}}, float high = {{0.5}}> {{
        root = Sqrt(x)  a = {between}  y = {bound} }}"""
    x = np.abs(normal(4, 21))
    x[1, 20] = x[2, 0] = -1
    (y,) = check(graph, {"x": x}, initializers={"w": normal(21, 21)})
    assert np.isnan(y).any(1).tolist() == [False, True, True, False]


@pytest.mark.parametrize("op", ["LayerNormalization", "InstanceNormalization"])
def test_a_small_spread_around_a_large_mean_survives_normalising(check, op):
    graph = f"(float[1,48,48] x) => (float[1,48,48] y) {{ y = {op}(x, scale, bias) }}"
    x = 5000 + 6 * normal(1, 48, 48)
    centred = x - x.mean(-1, np.float64, keepdims=True)
    truth = np.float32(centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5))
    constants = {"scale": np.ones(48, np.float32), "bias": np.zeros(48, np.float32)}
    check(graph, {"x": x}, initializers=constants, expected=[truth])


@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize(("direction", "ways"), [("reverse", 1), ("bidirectional", 2)])
def test_going_backwards_over_short_and_empty_sequences(check, op, gates, direction, ways):
    graph = f"""(float[5,4,3] x, int32[4] lengths, float[{ways},4,2] start) => (float[] y, float[] state) {{
        y, state = {op}<hidden_size = 2, direction = "{direction}">(x, w, r, , lengths, start) }}"""
    weights = {"w": normal(ways, 2 * gates, 3), "r": normal(ways, 2 * gates, 2)}
    check(graph, {"lengths": [2, 0, 5, 1]}, initializers=weights)


@pytest.mark.parametrize(
    ("start", "end", "step"), [(-1, INT64_MAX, -1), (-1, -INT64_MAX, -1), (0, INT64_MAX, 2**30)]
)
def test_a_slice_with_bounds_at_the_ends_of_int64(check, start, end, step):
    graph = "(float[3,n] x) => (float[] y) { a = Abs(x)  y = Slice(a, start, end, axis, step) }"
    bounds = {"start": [start], "end": [end], "axis": [1], "step": [step]}
    check(graph, [{"x": normal(3, size)} for size in (6, 1)], initializers=bounds)


def test_a_loss_that_onnx_runtime_expands_into_other_operators(check):
    graph = """(float[6,10] scores, int64[6] labels) => (float loss) {
        loss = SoftmaxCrossEntropyLoss(scores, labels) }"""
    check(graph, opset=13, partitions=None)
