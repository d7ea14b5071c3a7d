"""Ops between two convolutions give the right values, and leave the channels last."""

import numpy as np
import pytest

from harness import make_model
from harness.programs import kernels_of

pytestmark = pytest.mark.kernels

RNG = np.random.default_rng(0)
CONSTANTS = {
    "w": RNG.standard_normal((20, 20, 1, 1), np.float32) / 4,
    "by_channel": RNG.standard_normal((20, 1, 1), np.float32),
    "by_column": RNG.standard_normal(9, np.float32),
    "gamma": RNG.standard_normal(20, np.float32),
    "twice": np.array([1, 1, 2, 2], np.float32),
    "uneven": np.array([1, 1, 1.7, 0.6], np.float32),
    "pads": np.array([0, 0, 1, 2, 0, 0, 3, 0]),
    "flat": np.array([2, 20, 1, -1]),
    "spatial": np.array([2, 3]),
    "channel": np.array([1]),
    "starts": np.array([1, 2]),
    "ends": np.array([6, 8]),
    "grouped": np.array([2, 4, -1]),
    "four": RNG.standard_normal(4, np.float32),
    "picks": np.array([3, 0, 3]),
}


@pytest.mark.parametrize(
    "middle",
    [
        "s = Sigmoid(a) t = Mul(s, by_channel) u = Add(t, by_column) b = Max(u, a)",
        "b = PRelu(a, by_channel)",
        "s = GlobalAveragePool(a) t = Conv(s, w) b = Mul(a, t)",
        "s = ReduceMax(a, channel) b = Sub(a, s)",
        "s = ReduceSum(a, spatial) b = Add(a, s)",
        "b = Softmax<axis = 1>(a)",
        "b = Concat<axis = 3>(a, a)",
        "s, t = Split<axis = 1, num_outputs = 2>(a) b = Concat<axis = 1>(t, s)",
        "b = Slice(a, starts, ends, spatial)",
        "b = Gather<axis = 2>(a, picks)",
        "b = Pad(a, pads)",
        'b = Pad<mode = "reflect">(a, pads)',
        "b = Reshape(a, flat)",
        "b = Resize(a, , twice)",
        'b = Resize<mode = "linear">(a, , uneven)',
        "b = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(a)",
        "b = InstanceNormalization(a, gamma, gamma)",
        "b = GroupNormalization<num_groups = 4>(a, gamma, gamma)",
        "g = Reshape(a, grouped) n = InstanceNormalization(g, four, four) s = Shape(a) b = Reshape(n, s)",
    ],
)
def test_only_the_edges_of_a_region_are_transposed(check, middle):
    model = make_model(
        f"(float[2,20,31,9] x) => (float[2,20,?,?] y) {{ a = Conv(x, w) {middle} y = Conv(b, w) }}",
        initializers=CONSTANTS,
    )
    check(model, backends=["CPU"], atol=1e-4)
    assert kernels_of(model).count("transpose") == 2


@pytest.mark.parametrize(
    ("rank", "rest"),
    [
        (3, "y = ReduceMean<keepdims = 0>(a, channel)"),
        (2, "y = ReduceMin<keepdims = 0>(a, spatial)"),
        (3, "i = ArgMax<axis = 2, keepdims = 0>(a) y = Cast<to = 1>(i)"),
        (2, "y = Flatten(a)"),
        (4, "y = Add(x, a)"),
        (4, "y = Concat<axis = 0>(x, a, x)"),
        (4, "y = DepthToSpace<blocksize = 2>(a)"),
        (4, "y = LayerNormalization(a, by_column)"),
    ],
)
def test_a_region_ends_in_the_models_own_layout(check, rank, rest):
    model = f"(float[2,20,31,9] x) => (float[{','.join('?' * rank)}] y) {{ a = Conv(x, w) {rest} }}"
    check(model, initializers=CONSTANTS, backends=["CPU"])


def test_a_narrowing_convolution_reads_joined_channels_where_they_are(check):
    model = make_model(
        """(float[1,20,60,60] x) => (float[1,8,30,30] y) {
            a = Conv(x, w) b = Tanh(a) joined = Concat<axis = 1>(a, b, a)
            c = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(joined, wide, bias) y = Relu(c) }""",
        initializers={
            "w": CONSTANTS["w"],
            "wide": np.random.default_rng(1).standard_normal((8, 60, 3, 3), np.float32) / 20,
            "bias": CONSTANTS["gamma"][:8],
        },
    )
    check(model, backends=["CPU"])
    assert "concat" not in kernels_of(model)


@pytest.mark.parametrize(
    ("pads", "value", "joins"),
    [
        ([0, 0, 0, 1, 0, 0, 1, 2], 0, True),
        ([0, 0, 0, 1, 0, 0, 1, 2], 3, False),
        ([1, 0, 0, 0, 0, 0, 1, 1], 0, False),
    ],
)
def test_only_spatial_zeros_become_a_convolutions_own_padding(check, pads, value, joins):
    model = make_model(
        """(float[1,20,8,9] x) => (float[?,20,?,?] y) {
            p = Pad(x, pads, value) y = Conv<group = 20, pads = [1, 0, 0, 0]>(p, w) }""",
        initializers={
            "pads": pads,
            "value": np.float32(value),
            "w": np.random.default_rng(2).random((20, 1, 3, 3), "f"),
        },
    )
    check(model)
    assert ("pad" not in kernels_of(model)) == joins


def test_instance_normalisation_keeps_a_small_variance_beside_a_large_mean(check):
    x = 1000 + np.random.default_rng(0).standard_normal((1, 20, 900), np.float32)
    exact = (x - x.mean(2, np.float64, keepdims=True)) / x.std(2, np.float64, keepdims=True)
    check(
        """(float[1,20,900] x) => (float[1,20,900] y) {
            a = Conv(x, w) y = InstanceNormalization(a, one, zero) }""",
        {"x": x},
        initializers={
            "w": np.eye(20, dtype="f")[..., None],
            "one": np.ones(20, "f"),
            "zero": np.zeros(20, "f"),
        },
        expected=[exact.astype(np.float32)],
        backends=["CPU"],
        atol=2e-4,
    )
