import numpy as np
import pytest

from harness import assert_placed, make_feeds, make_model, open_session

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, FEATURES = 4, 3, 6


@pytest.fixture
def check_layer(check_node):
    def run(
        op, direction="forward", lengths=None, hidden=5, peepholes=False, constants=(1, 2, 3), **attributes
    ):
        count = 2 if direction == "bidirectional" else 1
        width, state = GATES[op] * hidden, (count, BATCH, hidden)
        recurrence = np.random.default_rng(1).normal(0, hidden**-0.5, (count, width, hidden))
        inputs = [
            (STEPS, BATCH, FEATURES),
            (count, width, FEATURES),
            recurrence,
            (count, 2 * width),
            lengths,
            state,
        ]
        if op == "LSTM":
            inputs += [state, (count, 3 * hidden) if peepholes else None]
        outputs = 3 if op == "LSTM" else 2
        attributes |= {"direction": direction, "hidden_size": hidden}
        check_node(op, *inputs, outputs=outputs, constants=constants, **attributes)

    return run


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op", GATES)
def test_directions(check_layer, op, direction):
    check_layer(op, direction)


@pytest.mark.parametrize("op", GATES)
def test_padded_batch(check_layer, op):
    check_layer(op, "bidirectional", np.array([2, 4, 0], np.int32))


@pytest.mark.parametrize("op", GATES)
def test_without_optional_inputs(check_node, op):
    check_node(
        op, (STEPS, BATCH, 2), (1, GATES[op] * 3, 2), (1, GATES[op] * 3, 3), constants=(1, 2), hidden_size=3
    )


@pytest.mark.parametrize("op", GATES)
def test_clip(check_layer, op):
    check_layer(op, clip=0.7)


@pytest.mark.parametrize("hidden", [70, 250], ids=["threads share sequences", "threads share units"])
@pytest.mark.parametrize(
    ("op", "extra"), [("LSTM", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1})], ids=str
)
def test_wide_layers(check_layer, op, extra, hidden):
    check_layer(op, "bidirectional", hidden=hidden, **extra)


@pytest.mark.parametrize("op", GATES)
def test_batch_first(check_node, op):
    width = GATES[op] * 5
    inputs = (BATCH, STEPS, 2), (1, width, 2), (1, width, 5)
    check_node(op, *inputs, constants=(1, 2), outputs=2, hidden_size=5, layout=1, by_onnx=True)


def test_lstm_with_peepholes_and_lengths(check_layer):
    check_layer("LSTM", lengths=np.array([2, 4, 1], np.int32), peepholes=True)


def test_lstm_with_coupled_gates(check_layer):
    check_layer("LSTM", input_forget=1)


@pytest.mark.parametrize("op", GATES)
def test_computed_weights(check_layer, op):
    check_layer(op, constants=())


def test_activations_take_their_parameters_in_turn(check_layer):
    names = ["HardSigmoid", "Softsign", "LeakyRelu", "Sigmoid", "ScaledTanh", "Elu"]
    parameters = {"activation_alpha": [0.3, 0.1, 0.8, 0.6], "activation_beta": [0.4, 1.5]}
    check_layer("LSTM", "bidirectional", activations=names, **parameters)


def test_gru_with_linear_before_reset(check_layer):
    check_layer("GRU", linear_before_reset=1)


@pytest.mark.parametrize("op", GATES)
def test_a_sequence_of_no_steps_ends_in_zeros(check, op):
    graph = f"""(float[0,2,3] x, float[1,{GATES[op]},3] w, float[1,{GATES[op]},1] r, float[1,2,1] start)
        => (float[] y, float[] state) {{ y, state = {op}<hidden_size = 1>(x, w, r, , , start) }}"""
    check(graph, expected=[np.zeros((0, 1, 2, 1), np.float32), np.zeros((1, 2, 1), np.float32)])


@pytest.mark.parametrize("length", [-1, 5])
def test_an_impossible_length_is_an_error(backend, length):
    model = make_model("""(float[4,1,3] x, float[1,1,3] w, float[1,1,1] r, int32[1] n) => (float[] y) {
        y = RNN<hidden_size = 1>(x, w, r, , n) }""")
    session = open_session(model, Backend=backend)
    assert_placed(session)
    with pytest.raises(Exception, match=f"sequence length {length} is out of range"):
        session.run(None, make_feeds(model, {"n": [length]}))
