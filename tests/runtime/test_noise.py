import numpy as np

from harness import assert_close, assert_placed, open_session

ZEROS = {"x": np.zeros(1000, np.float32)}


def draws(attributes, runs, **options):
    session = open_session(
        f"""(float[N] x) => (float[N] a, float[N] b) {{
            a = RandomNormalLike{attributes}(x)  b = RandomUniformLike(x) }}""",
        **options,
    )
    assert_placed(session)
    return [session.run(None, ZEROS) for _ in range(runs)]


def test_runs_and_sessions_differ_without_a_seed(backend):
    samples = [run[0] for _ in range(2) for run in draws("", 2, Backend=backend, CPUFallback=0)]
    assert np.abs(np.corrcoef(samples) - np.eye(4)).max() < 0.25  # eight standard deviations


def test_a_seed_repeats_the_sequence_on_every_back_end(backend):
    first, second = draws("<seed = 7.0>", 2), draws("<seed = 7.0>", 2, Backend=backend, CPUFallback=0)
    assert not np.array_equal(first[0][0], first[1][0])
    for ours, theirs in zip(first, second, strict=True):
        assert_close(ours[0], theirs[0])
        assert not np.array_equal(ours[1], theirs[1])
