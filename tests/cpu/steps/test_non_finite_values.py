"""NaN and infinity reach the outputs that they reach in ONNX Runtime, and no others."""

import numpy as np
import pytest

from harness.programs import ops_of

pytestmark = pytest.mark.kernels

LOWEST = np.finfo(np.float32).min


def normal(*shape):
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype(np.float32)


@pytest.mark.parametrize("constant", [True, False], ids=["constant", "computed"])
@pytest.mark.parametrize(
    ("channels", "groups", "width"),
    [(32, 1, 12), (16, 16, 12), (1, 1, 70)],
    ids=["dense", "depthwise", "planar"],
)
def test_a_weight_multiplies_the_padding(check, channels, groups, width, constant):
    w = normal(channels, channels // groups, 3, 3)
    w[0, 0, 0, 1], w[-1, 0, 2, 1] = np.nan, np.inf
    model = f"""(float[1,{channels},5,{width}] x, float{list(w.shape)} w) => (float[1,?,5,?] y) {{
        y = Conv<pads=[1,1,1,1], group={groups}>(x, w) }}"""
    given = {"initializers": {"w": w}} if constant else {"feeds": {"w": w}}
    (y,) = check(model, **given)
    assert np.isnan(y[0, 0]).all()


@pytest.mark.parametrize("where", ["x", "w"])
@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ([3, 3], "strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]"),
        ([4, 4], "strides=[2,2], pads=[1,0,1,2]"),
        ([2, 3], "strides=[3,2], dilations=[2,3], group=2"),
        ([5], "strides=[3], pads=[2,1]"),
        ([1, 2, 3], "strides=[2,1,2]"),
    ],
)
def test_a_transposed_convolution_spreads_nothing(check, kernel, attributes, where):
    x, w = normal(2, 8, *[5] * len(kernel)), normal(8, 6, *kernel)
    spoilt = {"x": x, "w": w}[where]
    spoilt.flat[[1, spoilt.size - 8]] = np.nan, np.inf
    model = f"""(float{list(x.shape)} x) => (float[{",".join("?" * x.ndim)}] y) {{
        y = ConvTranspose<{attributes}>(x, w, b) }}"""
    check(model, {"x": x}, initializers={"w": w, "b": normal(12 if "group" in attributes else 6)})


@pytest.mark.parametrize("scale", ["initializers", "feeds"], ids=["constant", "computed"])
@pytest.mark.parametrize("tail", ["y = Mul(p, s)", "a = Add(p, b) y = Mul(a, s)"])
def test_an_infinite_scale_keeps_the_sign_of_the_whole_sum(check, tail, scale):
    given = {"initializers": {"w": normal(1100, 40), "b": normal(40)}, "feeds": {}}
    given[scale]["s"] = np.full(40, np.inf, np.float32)
    model = f"(float[20,1100] x, float[40] s) => (float[20,40] y) {{ p = MatMul(x, w) {tail} }}"
    (y,) = check(model, **given, backends=["CPU"])
    assert np.isinf(y).all()


def attention(masking, weights="p = Softmax(s)"):
    return f"""(float[1,2,S,8] q, float[1,2,T,8] k, float[1,2,T,8] v, bool[S,T] seen, float[S,T] mask)
        => (float[1,2,S,8] y) <float lowest = {{{LOWEST}}}, float zero = {{0}}> {{
        t = Transpose<perm=[0,1,3,2]>(k) a = MatMul(q, t) {masking} {weights} y = MatMul(p, v) }}"""


def causal_feeds(queries, keys=120):
    """No query sees the last 20 keys."""
    seen = np.tri(queries, keys, keys - queries - 20, dtype=bool)
    return {
        "q": normal(1, 2, queries, 8),
        "k": normal(1, 2, keys, 8),
        "v": normal(1, 2, keys, 8)[:, ::-1].copy(),
        "seen": seen,
        "mask": np.where(seen, 0, LOWEST).astype(np.float32),
    }


def spoilt_feeds(spoilt, special):
    """One special value in the first head, at a key that all queries see, or some, or none."""
    runs = []
    for queries in (1, 2, 40):
        for key in (3, 99, 119):
            runs.append(causal_feeds(queries))
            runs[-1][spoilt][0, 0, key, 2] = special
    return runs


@pytest.mark.parametrize("special", [np.nan, np.inf, 1e35])
@pytest.mark.parametrize("spoilt", ["k", "v"])
@pytest.mark.parametrize(
    "masking",
    ["s = Add(a, mask)", "s = Where(seen, a, lowest)", "b = Where(seen, a, lowest) s = Add(b, mask)"],
)
def test_a_hidden_key_counts_unless_where_discards_its_score(check, masking, spoilt, special):
    check(attention(masking), spoilt_feeds(spoilt, special), backends=["CPU"])
    assert ops_of(attention(masking))[-1] == "attention"


def test_where_discards_the_scores_of_normalised_padding(check):
    model = """(float[1,S,4] q, float[1,3,4] k, float[1,3,4] v) => (float[1,S,4] y)
        <float[3,1] real = {1, 1, 0}, bool[3] seen = {1, 1, 0}, float lowest = {-3.4028234e38},
        int64[1] last = {-1}> {
        padded = Mul(k, real) length = ReduceL2(padded, last) unit = Div(padded, length)
        t = Transpose<perm=[0,2,1]>(unit) a = MatMul(q, t) s = Where(seen, a, lowest) p = Softmax(s)
        y = MatMul(p, v) }"""
    for (y,) in check(model, [{"q": normal(1, queries, 4)} for queries in (1, 20)]):
        assert np.isfinite(y).all()
    assert "attention" in ops_of(model)


@pytest.mark.parametrize("queries", [2, 40])
def test_the_guard_on_the_weights_does_not_hide_a_value(check, queries):
    feeds = causal_feeds(queries)
    feeds["mask"][0], feeds["v"][0, 0, 3, 2] = -np.inf, np.nan
    model = attention("s = Add(a, mask)", "w = Softmax(s) bad = IsNaN(w) p = Where(bad, zero, w)")
    (y,) = check(model, feeds, backends=["CPU"])
    assert np.isnan(y[0, 0, 0]).nonzero()[0].tolist() == [2]


@pytest.mark.parametrize("queries", [1, 40])
def test_large_values_average_without_overflow(check, queries):
    feeds = causal_feeds(queries)
    feeds["v"][:] = 1e38
    (y,) = check(attention("s = Add(a, mask)"), feeds, backends=["CPU"])
    assert np.isfinite(y).all()


@pytest.mark.parametrize("spoilt", ["k", "v"])
def test_the_attention_operator_reads_later_keys_too(check, spoilt):
    model = """(float[1,2,40,8] q, float[1,2,40,8] k, float[1,2,40,8] v) => (float[1,2,40,8] y) {
        y = Attention<is_causal=1>(q, k, v) }"""
    array = normal(1, 2, 40, 8)
    array[0, 0, -1, 2] = np.nan
    check(model, {spoilt: array}, opset=23)


def test_group_query_attention_does_not_read_later_keys(check):
    model = """(float[1,40,32] q, float[1,40,16] k, float[1,40,16] v)
        => (float[1,40,32] y, float[1,1,40,16] keys, float[1,1,40,16] values)
        <int32[1] last = {39}, int32 total = {40}> {
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            q, k, v, , , last, total) }"""
    k = normal(1, 40, 16)
    k[0, -1, 2] = np.nan
    y, _, _ = check(model, {"k": k})
    assert np.isfinite(y[0, :-1]).all()
