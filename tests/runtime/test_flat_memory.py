"""Each test has its own process, warms up, and then bounds the growth of its resident memory."""

import pytest

from harness import run_python

pytestmark = pytest.mark.no_sanitizer

PROLOGUE = """
import gc, numpy as np, psutil, harness

# Its position table depends on the shape, and its transposed weight does not.
model = harness.make_model(
    '''(float[N,256] x) => (float[N,256] y) <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}> {
        s = Shape(x)  n = Gather(s, zero)  r = Range(zero, n, one)  f = Cast<to = 1>(r)
        positions = Unsqueeze(f, last)  a = Add(x, positions)  t = Transpose(w)  y = MatMul(a, t) }''',
    initializers={"w": np.ones((256, 256), np.float32)},
)
x = np.ones((6000, 256), np.float32)

def open_one(backend="CPU"):
    settings = harness.session_options(optimize=False, threads=1)
    session = harness.open_session(model, settings, Backend=backend, CPUFallback=0)
    harness.assert_placed(session)
    return session

def print_growth(step, warm_up, count):
    sizes = []
    for steps in (range(warm_up), range(warm_up, warm_up + count)):
        for i in steps:
            step(i)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    print((sizes[1] - sizes[0]) / 2**20)
"""


def growth_in_mib(code):
    return float(run_python(PROLOGUE + code, timeout=600))


@pytest.mark.parametrize("backend", ["CPU", pytest.param("Simulator", marks=pytest.mark.slow)])
def test_over_100000_runs(backend):
    code = f"s = open_one({backend!r}); print_growth(lambda i: s.run(None, dict(x=x[:1])), 2000, 100_000)"
    assert growth_in_mib(code) < 2


@pytest.mark.slow
def test_over_5000_shapes():
    """The largest come first, so that the arenas have their final size."""
    code = "s = open_one(); print_growth(lambda i: s.run(None, dict(x=x[: 6000 - i])), 1000, 5000)"
    assert growth_in_mib(code) < 4


@pytest.mark.parametrize("backend", ["CPU", pytest.param("Simulator", marks=pytest.mark.slow)])
def test_over_500_sessions(backend):
    code = f"print_growth(lambda i: open_one({backend!r}).run(None, dict(x=x[:8])), 50, 500)"
    assert growth_in_mib(code) < 8
