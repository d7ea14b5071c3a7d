"""com.microsoft's AttnLSTM."""

import numpy as np
import pytest

from harness import make_feeds, make_model, open_whole

OP = "com.microsoft.AttnLSTM"
WEIGHTS = [1, 2, 3, 7, 8, 9, 10, 13]
OPTIONAL = [3, 4, 5, 6, 7, 12, 13]
GRAPH = f"""(float[T,B,1] x, float[1,4,I] w, float[1,4,1] r, float[1,1,1] q, float[1,1] v, float[B,S,1] m,
    int32[B] n) => (float[T,1,B,1] y) {{
    y = {OP}<hidden_size = 1>(x, w, r, "", "", "", "", "", q, q, v, m, n) }}"""


def operands(random, steps, directions, absent=()):
    batch, width, hidden, units, memory_steps, depth = 3, 2, 4, 5, 6, 3
    found = depth if 13 in absent else 7
    given = [
        *[(steps, batch, width), (directions, 4 * hidden, width + found), (directions, 4 * hidden, hidden)],
        *[(directions, 8 * hidden), np.int32(random.integers(1, steps + 1, batch))],
        *[(directions, batch, hidden), (directions, batch, hidden), (directions, 3 * hidden)],
        *[(directions, hidden, units), (directions, depth, units), (directions, units)],
        *[(batch, memory_steps, depth), np.int32(random.integers(1, memory_steps + 1, batch))],
        (directions, hidden + depth, found),
    ]
    given = [random.standard_normal(each) / 2 if isinstance(each, tuple) else each for each in given]
    return [None if i in absent else each for i, each in enumerate(given)]


@pytest.mark.parametrize("seed", range(6))
def test_random_layers(check_node, seed):
    random, direction = np.random.default_rng(seed), ["forward", "reverse", "bidirectional"][seed % 3]
    absent = [i for i in OPTIONAL if random.random() < seed / 5]
    inputs = operands(random, [4, 3, 3, 1, 2, 3][seed], 1 + (direction == "bidirectional"), absent)
    constants = WEIGHTS if seed % 2 else []
    check_node(OP, *inputs, outputs=3, constants=constants, hidden_size=4, direction=direction)


def test_clip_coupled_gates_and_other_activations(check_node):
    activations = {"activations": ["HardSigmoid", "LeakyRelu", "Softsign"], "activation_alpha": [0.3, 0.1]}
    inputs = operands(np.random.default_rng(0), 3, 1)
    check_node(OP, *inputs, outputs=3, hidden_size=4, clip=0.6, input_forget=1, **activations)


@pytest.mark.parametrize("data", [[], [11]])
def test_a_layer_of_constants(check_node, data):
    inputs = operands(np.random.default_rng(0), 3, 1)
    check_node(OP, *inputs, constants=set(range(14)) - set(data), hidden_size=4)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_empty_input_gives_empty_output(check, steps, batch):
    """ONNX Runtime ends the process for these."""
    feeds = {"x": np.ones((steps, batch, 1), np.float32), "w": [[[1, 1]] * 4], "n": [1] * batch}
    check(GRAPH, feeds, expected=[np.zeros((steps, 1, batch, 1), np.float32)])


@pytest.mark.parametrize(
    ("width", "length", "message"),
    [
        (2, 0, "last memory step -1 is out"),
        (2, 4, "last memory step 3 is out"),
        (1, 1, r"W must be \[1, 4, 2\]"),
    ],
)
def test_invalid_input_is_an_error(width, length, message):
    model = make_model(GRAPH)
    with pytest.raises(Exception, match=message):
        open_whole(model).run(None, make_feeds(model, {"w": [[[1] * width] * 4], "n": [length]}))
