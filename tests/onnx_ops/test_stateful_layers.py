"""Linear attention and causal convolutions, which carry a state."""

import numpy as np
import onnxruntime as ort
import pytest

from harness import make_model, open_whole
from harness.models import make_feeds
from harness.padding import proving
from harness.programs import kernels_of
from harness.releases import released_before

pytestmark = pytest.mark.skipif(released_before(1, 32), reason="this release lacks the operators")

OFFSETS = np.int32([0, 3, 3, 4, 70])  # one sequence is empty, and one crosses a chunk of Core ML's
SYMBOLIC = """(float[B, T, 8] q, float[B, T, 6] v, float[B, 2, 4, 3] past, float[B, T, 2] g) => (y, state) {
    rate = Sigmoid(g)
    decay = Neg(rate)
    k = Softmax(q)
    y, state = com.microsoft.LinearAttention<q_num_heads = 2, kv_num_heads = 2>(q, k, v, past, decay, rate)
}"""


def uniform(low, high, *shape):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(np.float32)


def linear_attention(check_node, key, decay, beta, readers=2):
    """Two states of 4 by 117, which takes every width of strip that the CPU's kernel has."""
    tokens = key.shape[:2]
    inputs = (*tokens, 4 * readers), key, (*tokens, 2 * 117), (tokens[0], 2, 4, 117), decay, beta
    attributes = {"q_num_heads": readers, "kv_num_heads": 2}
    check_node("com.microsoft.LinearAttention", *inputs, outputs=2, tolerance=1e-4, **attributes)


@pytest.mark.parametrize(
    ("length", "readers", "key_heads", "decays"), [(70, 4, 2, 2), (19, 4, 1, 8), (1, 1, 1, 8), (0, 2, 2, 2)]
)
def test_linear_attention(check_node, length, readers, key_heads, decays):
    key, decay = uniform(-0.5, 0.5, 2, length, 4 * key_heads), uniform(-0.2, 0, 2, length, decays)
    linear_attention(check_node, key, decay, uniform(0, 1, 2, length, 1), readers)


def test_equal_keys_and_a_decay_of_minus_infinity_keep_a_chunk_exact(check_node):
    decay = np.zeros((1, 64, 2), np.float32)
    decay[0, 50] = [-np.inf, -1e6]
    linear_attention(check_node, np.full((1, 64, 8), 0.5, np.float32), decay, np.ones((1, 64, 2), np.float32))


@pytest.mark.parametrize("rule", ["gated", "gated_delta"])
def test_a_nan_reaches_only_later_tokens(check_node, rule):
    query, key, value, decay, beta = inputs = [uniform(0, 0.3, 5, 9, size) for size in (4, 4, 3, 1, 1)]
    for entry, x in enumerate(inputs):
        x[entry, 5, 0] = np.nan
    attributes = {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": rule}
    y, _ = check_node(
        "com.microsoft.LinearAttention", query, key, value, None, -decay, beta, outputs=2, **attributes
    )
    assert np.isfinite(y[:, :5]).all()


def test_the_plan_does_not_grow_with_the_tokens():
    short, long = (kernels_of(SYMBOLIC.replace("T,", f"{length},")) for length in (2, 200))
    assert short == long
    assert long.count("linear_attention") == 1


def test_padding_leaves_the_state_alone():
    model = make_model(SYMBOLIC)
    with proving() as proof:
        session = open_whole(model, Backend="Simulator")
        for batch, length in [(1, 5), (2, 9), (3, 6), (1, 1), (2, 7)]:
            session.run(None, make_feeds(model, {"q": uniform(-1, 1, batch, length, 8)}))
    assert proof.smaller
    assert not proof.refusals
    for padded, exact in proof.pairs:
        np.testing.assert_allclose(padded, exact, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("length", [1, 5])
def test_past_and_present_may_be_one_buffer(length):
    model = make_model(SYMBOLIC)
    session, feeds = (
        open_whole(model, Backend="CPU"),
        make_feeds(model, {"q": uniform(-1, 1, 2, length, 8)}),
    )
    expected = session.run(None, feeds)
    values = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y")
    binding.bind_ortvalue_output("state", values["past"])
    session.run_with_iobinding(binding)
    np.testing.assert_equal(binding.copy_outputs_to_cpu(), expected)


def test_gated_delta_net_on_packed_sequences_shows_its_first_updates(check_node):
    inputs = (70, 2 * 4 + 2 * 3), None, None, OFFSETS, (70, 2), (70, 2), (4, 2, 3, 4), (2,), (2,)
    attributes = {"gate_activation": "softplus", "beta_activation": "sigmoid", "qk_l2_norm": 1}
    counts = np.int32([2, 1, 5, -1])
    check_node(
        "com.microsoft.GatedDeltaNet", *inputs, counts, outputs=3, state_update_capacity=3, **attributes
    )


@pytest.mark.parametrize("gate", ["softplus", "sigmoid"])
def test_the_gate_of_gated_delta_net_chooses_the_epsilon_of_its_norm(check_node, gate):
    tiny = uniform(-1e-3, 1e-3, 2, 3, 1, 4)
    inputs = tiny, tiny, (2, 3, 2, 5), None, (2, 3, 2, 4), uniform(0, 1, 2, 3, 2), None, (2,), (8,)
    check_node("com.microsoft.GatedDeltaNet", *inputs, outputs=2, gate_activation=gate, qk_l2_norm=1)


def test_causal_convolution_with_its_channels_last(check_node):
    inputs = (2, 5, 2, 3), (6, 1, 3), (6,), (2, 4, 2, 3)
    check_node("com.microsoft.CausalConvWithState", *inputs, outputs=2, channels_last=1, dilation=2)


def test_causal_convolution_of_packed_sequences(check_node):
    inputs = (70, 5), (5, 1, 3), OFFSETS, (5,), (4, 5, 4), np.int32([2, 1, 5, -1])
    attributes = {"activation": "silu", "dilation": 2, "state_update_capacity": 3}
    check_node("com.microsoft.VarlenCausalConvWithState", *inputs, outputs=3, constants=[1, 3], **attributes)


@pytest.mark.parametrize(
    "model",
    [
        """(float[4, 1] x, float[1, 1, 2] w, int32[4] offsets, float[3, 1, 1] past) => (y, state) {
            y, state = com.microsoft.VarlenCausalConvWithState(x, w, offsets, "", past) }""",
        """(float[4, 1, 1] x, int32[4] offsets) => (y) {
            y = com.microsoft.GatedDeltaNet<update_rule = "linear">(x, x, x, offsets) }""",
    ],
    ids=["convolution", "attention"],
)
def test_offsets_are_data_and_must_rise_through_all_tokens(check, model):
    check(model, [{"offsets": [0, 1, 2, 4]}, {"offsets": [0, 4, 4, 4]}], backends=["CPU"])
    model = make_model(model)
    session = open_whole(model, Backend="CPU")
    for offsets, message in [
        ([1, 2, 3, 4], "first sequence offset 1"),
        ([0, 3, 2, 4], "sequence length -1"),
        ([0, 1, 2, 3], "tokens after the last sequence 1"),
        ([0, 1, 2, 9], "sequence offset 9"),
    ]:
        with pytest.raises(Exception, match=message):
            session.run(None, make_feeds(model, {"offsets": offsets}))
