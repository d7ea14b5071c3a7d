"""The tiled attention kernel, at sizes around its tiles and blocks."""

import numpy as np
import pytest

from harness.programs import kernels_of

pytestmark = pytest.mark.kernels

SIZES = (1, 2, 3, 5, 8, 15, 16, 17, 33, 64, 65, 97, 200)
MASKS = ("1,1,1,T", "B,1,S,T", "B,H,S,T", "1,H,S,1", "1,1,1,1")


def model(mask):
    return f"""(float[B,S,H,D] q0, float[B,T,H,D] k0, float[B,T,H,E] v0, float[{mask}] mask)
        => (float[B,S,H,E] y) {{ q = Transpose<perm=[0,2,1,3]>(q0)
        k = Transpose<perm=[0,2,3,1]>(k0) v = Transpose<perm=[0,2,1,3]>(v0)
        a = MatMul(q, k) s = Add(a, mask) p = Softmax(s) o = MatMul(p, v)
        y = Transpose<perm=[0,2,1,3]>(o) }}"""


def normal(rng, axes, sizes):
    return rng.normal(0, 0.7, [sizes[axis] for axis in axes.split(",")]).astype(np.float32)


def feeds(rng, mask, **fixed):
    sizes = {"1": 1, "B": rng.integers(1, 3), "H": rng.integers(1, 4)}
    sizes |= {
        "S": rng.choice(SIZES),
        "T": rng.choice(SIZES),
        "D": rng.choice(SIZES[:-2]),
        "E": rng.choice(SIZES[:-2]),
    }
    axes = {"q0": "B,S,H,D", "k0": "B,T,H,D", "v0": "B,T,H,E", "mask": mask}
    return {name: normal(rng, each, sizes | fixed) for name, each in axes.items()}


@pytest.mark.parametrize("mask", MASKS)
def test_random_sizes_agree(check, mask):
    rng = np.random.default_rng(MASKS.index(mask))
    check(model(mask), [feeds(rng, mask) for _ in range(40)], backends=["CPU"])
    assert kernels_of(model(mask)) == ["strided_attention"]


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_whole_blocks_of_keys_may_be_hidden(check, queries, hidden):
    feed = feeds(np.random.default_rng(0), MASKS[0], S=queries, T=400)
    feed["mask"][..., :210] = feed["mask"][..., 300:] = hidden
    check(model(MASKS[0]), feed, backends=["CPU"])


@pytest.mark.parametrize("pattern", ["causal", "padded", "padded queries"])
def test_a_full_mask_may_hide_the_last_keys(check, pattern):
    feed = feeds(np.random.default_rng(0), MASKS[1], S=150, T=150)
    row, key = np.ogrid[:150, :150]
    seen = {"causal": key <= row, "padded": key < 101, "padded queries": (key < 101) & (row < 101)}[pattern]
    feed["mask"][:] = np.where(seen, 0, np.finfo(np.float32).min)
    check(model(MASKS[1]), feed, backends=["CPU"])


@pytest.mark.parametrize("queries", [2, 40])
def test_a_nan_spoils_its_own_query_alone(check, queries):
    feed = feeds(np.random.default_rng(0), MASKS[1], B=1, S=queries, T=130)
    feed["mask"][0, 0, 1, 100] = np.nan
    (y,) = check(model(MASKS[1]), feed, backends=["CPU"])
    assert np.isnan(y).any(axis=(0, 2, 3)).nonzero()[0].tolist() == [1]


def test_causal_attention_with_shared_heads_and_a_past(check):
    text = """(float[1,4,S,16] q, float[1,2,S,16] k, float[1,2,S,16] v,
        float[1,2,P,16] pk, float[1,2,P,16] pv) => (float[1,4,S,16] y,
        float[1,2,T,16] nk, float[1,2,T,16] nv) { y, nk, nv = Attention<is_causal=1>(q, k, v, , pk, pv) }"""
    rng = np.random.default_rng(0)
    runs = [
        {
            "q": normal(rng, "1,H,S,D", {"1": 1, "H": 4, "S": s, "D": 16}),
            "pk": np.ones((1, 2, p, 16), np.float32),
        }
        for s, p in [(1, 5), (3, 1), (17, 100), (70, 3), (210, 1)]
    ]
    check(text, runs, opset=23, backends=["CPU"])
