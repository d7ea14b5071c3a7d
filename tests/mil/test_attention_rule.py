"""Attention as the common exporters write it."""

import numpy as np
import pytest

from harness.programs import ops_of

LOWEST = np.finfo(np.float32).min
CONSTANTS = {
    "factor": np.float32(0.3),
    "zero": np.float32(0),
    "lowest": np.float32(LOWEST),
    "mild": np.float32(-3),
    "merged": np.array([6, -1, 8]),
    "merged_scores": np.array([6, 5, 7]),
    "split_scores": np.array([2, 3, 5, 7]),
    "split_keys": np.array([2, 3, 8, 7]),
    "split": np.array([2, 3, -1, 8]),
}
KEYS = "kt = Transpose<perm=[0,1,3,2]>(k)"
END = "p = Softmax(s) y = MatMul(p, v)"

FORMS = {
    "bare": f"{KEYS} s = MatMul(q, kt) {END}",
    "scaled and masked": f"{KEYS} a = MatMul(q, kt) b = Div(a, factor) s = Add(mask, b) {END}",
    "masked, then scaled": f"{KEYS} a = MatMul(q, kt) b = Add(a, mask) s = Mul(b, factor) {END}",
    "both operands scaled": f"{KEYS} a = Mul(q, factor) b = Mul(kt, factor) s = MatMul(a, b) {END}",
    "filled": f"{KEYS} a = MatMul(q, kt) s = Where(seen, lowest, a) {END}",
    "chosen and masked": f"{KEYS} a = MatMul(q, kt) b = Where(seen, a, lowest) s = Add(b, mask) {END}",
    "heads in the batch": """q3 = Reshape(q, merged) k3 = Reshape(k, merged) v3 = Reshape(v, merged)
        kt = Transpose<perm=[0,2,1]>(k3) a = MatMul(q3, kt) b = Reshape(a, split_scores) c = Add(b, mask)
        s = Reshape(c, merged_scores) p = Softmax(s) o = MatMul(p, v3) y = Reshape(o, split)""",
    "keys transposed in the batch": f"""k3 = Reshape(k, merged) t = Transpose<perm=[0,2,1]>(k3)
        kt = Reshape(t, split_keys) s = MatMul(q, kt) {END}""",
}


def graph(body, outputs=""):
    return f"""(float[2,3,5,8] q, float[2,3,7,8] k, float[2,3,7,8] v, float[2,1,1,7] mask, bool[5,7] seen)
        => (float[2,3,5,8] y {outputs}) {{ {body} }}"""


def checked_ops(check, model, feeds=None):
    check(model, feeds, initializers=CONSTANTS)
    return ops_of(model, initializers=CONSTANTS)


@pytest.mark.parametrize("form", FORMS)
def test_attention_is_recognised(check, form):
    seen = np.tri(5, 7, dtype=bool)
    seen[2] = form == "filled"  # this query sees no key, and so weighs them all alike
    ops = checked_ops(check, graph(FORMS[form]), {"seen": seen})
    assert ops[-1] == "attention"
    assert not {"matmul", "softmax", "transpose"} & set(ops)


def test_a_guard_against_nan_is_kept(check):
    body = f"""{KEYS} a = MatMul(q, kt) s = Add(a, mask) p = Softmax(s) bad = IsNaN(p) w = Where(bad, zero, p)
        y = MatMul(w, v)"""
    mask = np.zeros((2, 1, 1, 7), np.float32)
    mask[0], mask[1, ..., 3:] = -np.inf, -np.inf
    assert checked_ops(check, graph(body), {"mask": mask}) == ["guarded_attention"]


def test_repeated_key_heads_are_read_once(check):
    model = f"""(float[1,6,5,8] q, float[1,2,1,7,8] k0, float[1,2,1,7,8] v0) => (float[1,6,5,8] y)
        <int64[5] wide = {{1, 2, 3, 7, 8}}, int64[4] flat = {{1, 6, 7, 8}}> {{
        k1 = Expand(k0, wide) k = Reshape(k1, flat) v1 = Expand(v0, wide) v = Reshape(v1, flat)
        {FORMS["bare"]} }}"""
    assert checked_ops(check, model) == ["attention"]


def test_weights_that_are_an_output_are_still_computed(check):
    assert "softmax" in checked_ops(check, graph(FORMS["bare"], ", float[2,3,5,7] p"))


@pytest.mark.parametrize(
    "body",
    [
        f"{KEYS} s = MatMul(q, kt) p = Softmax<axis=2>(s) y = MatMul(p, v)",
        f"{KEYS} a = MatMul(q, kt) s = Where(seen, a, mild) {END}",
        f"{KEYS} a = MatMul(q, kt) s = Tanh(a) {END}",
    ],
    ids=["another axis", "a mild fill", "capped scores"],
)
def test_a_near_miss_is_left_alone(check, body):
    assert "attention" not in checked_ops(check, graph(body))
