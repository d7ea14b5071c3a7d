"""ONNX fixes the distributions but not the generator, so these test moments, with seeds."""

import numpy as np
import pytest

from harness import assert_placed, make_feeds, make_model, open_session
from harness.checking import STRICT


def draw(backend, graph, feeds=None, runs=1):
    model = make_model(graph)
    session = open_session(model, Backend=backend, **STRICT)
    assert_placed(session)
    return [session.run(None, make_feeds(model, feeds)) for _ in range(runs)]


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormal<shape = [20000], mean = 3.0, scale = 2.0, seed = 1.0>()", 3, 2),
        ("RandomNormalLike<seed = 1.0>(x)", 0, 1),
        ("RandomUniform<shape = [20000], seed = 1.0>()", 0.5, 12**-0.5),
        ("RandomUniformLike<low = -1.0, high = 5.0, seed = 1.0>(x)", 2, 6 * 12**-0.5),
        ("Bernoulli<seed = 1.0>(x)", 0.2, 0.4),
    ],
)
def test_a_distribution_has_its_moments_and_differs_between_runs(backend, node, mean, deviation):
    graph = f"(float[20000] x) => (float[20000] y) {{ y = {node} }}"
    (first,), (second,) = draw(backend, graph, {"x": [0.2] * 20000}, runs=2)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.04 * deviation)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.04


def test_a_seed_gives_every_session_and_back_end_the_same_numbers():
    graph = "(float[9] x) => (float16[9] y) { y = RandomNormalLike<seed = 7.0, dtype = 10>(x) }"
    np.testing.assert_array_equal(draw("CPU", graph), draw("Simulator", graph))


def test_two_equal_nodes_draw_different_numbers(backend):
    graph = "(float[9] x) => (float[9] y, float[9] z) { y = RandomNormalLike(x) z = RandomNormalLike(x) }"
    ((y, z),) = draw(backend, graph)
    assert not np.array_equal(y, z)


def test_multinomial_follows_its_logits(backend):
    graph = "(float[2,3] x) => (int64[] y) { y = Multinomial<sample_size = 9000, dtype = 7, seed = 1.0>(x) }"
    ((y,),) = draw(backend, graph, {"x": [np.log([2, 6, 12]), [5, 5, -np.inf]]})
    shares = np.array([np.bincount(row, minlength=3) / 9000 for row in y])
    np.testing.assert_allclose(shares, [[0.1, 0.3, 0.6], [0.5, 0.5, 0]], rtol=0.1)


def test_dropout_does_nothing_unless_it_trains(check_node):
    check_node("Dropout", (2, 3), np.float32(0.5), np.bool_(False), outputs=2)
    check_node("Dropout", (2, 3), ratio=0.5, opset=10)


def test_dropout_in_training_scales_what_it_keeps(backend):
    graph = "(float[9000] x, float r, bool t) => (float[] y, bool[] m) { y, m = Dropout<seed = 1>(x, r, t) }"
    ((y, kept),) = draw(backend, graph, {"x": [1] * 9000, "r": 0.75, "t": True})
    assert kept.mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_array_equal(y, kept * 4)
