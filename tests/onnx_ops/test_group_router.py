"""MoEGroupRouter, against ONNX Runtime's CPU kernel."""

import numpy as np
import pytest

from harness import make_feeds, make_model, open_whole
from harness.releases import released_before

pytestmark = pytest.mark.skipif(released_before(1, 32), reason="ONNX Runtime lacks the operator")

ROUTER = "com.microsoft.MoEGroupRouter"


@pytest.mark.parametrize("seed", range(10))
def test_random_routers(check_node, seed):
    """Logits and biases take few values, so that experts and groups tie."""
    rng = np.random.default_rng(seed)
    groups, size = rng.integers(1, 6, 2).tolist()
    logits = rng.integers(-1, 2, (2, 9, groups * size)).astype(np.float16 if seed % 3 == 0 else np.float32)
    check_node(
        ROUTER,
        logits,
        np.zeros(groups * size) if seed % 2 else (groups * size,),
        top_k=rng.integers(1, groups * size + 1),
        n_group=groups,
        topk_group=rng.integers(1, groups + 1),
        group_topk=rng.integers(1, 3),
        router_sentinel=-50.0,
        tolerance=2e-3 if seed % 3 == 0 else 1e-5,
    )


def test_a_score_of_zero_has_a_finite_logarithm(check_node):
    check_node(ROUTER, np.float32([[-200, -100, 30]]), np.zeros(3), top_k=3)


def test_no_tokens(check_node):
    check_node(ROUTER, (0, 8), (8,), top_k=2, n_group=4, topk_group=2)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_full_scores_of_a_projection(check_node, dtype):
    x, weight = (np.random.default_rng(n).normal(0, 0.3, (n, 256)).astype(dtype) for n in (3, 5))
    check_node(ROUTER, x, (5,), weight, outputs=[False, True, True], constants=[2], top_k=2)


def test_bfloat16(check):
    text = f"""(float[4,8] x, float[8] bias) => (float[4,8] y) {{
        logits = Cast<to = 16>(x)
        routed = {ROUTER}<top_k = 3, n_group = 4, topk_group = 2>(logits, bias)
        y = Cast<to = 1>(routed) }}"""
    check(text, backends=["CPU"], rtol=1e-2)


@pytest.mark.parametrize(
    ("experts", "biases", "message"), [(6, 6, "of 6 experts in 4 equal groups"), (8, 6, "does not fit 8")]
)
def test_sizes_that_do_not_fit_are_an_error(experts, biases, message):
    model = make_model(
        f"(float[2,E] x, float[F] b) => (float[2,E] y) {{ y = {ROUTER}<top_k = 2, n_group = 4>(x, b) }}"
    )
    feeds = make_feeds(model, {"x": np.zeros((2, experts), np.float32), "b": np.zeros(biases, np.float32)})
    with pytest.raises(Exception, match=message):
        open_whole(model).run(None, feeds)
