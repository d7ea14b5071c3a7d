"""GroupQueryAttention reads nothing beyond the end of a sequence."""

import numpy as np
import pytest

from harness import assert_close, assert_placed, make_model, open_session
from harness.padding import proving
from harness.releases import released_before


@pytest.mark.skipif(released_before(1, 32), reason="the padding's own rows differ between releases")
@pytest.mark.parametrize("attributes", [{}, {"softcap": 5.0}, {"local_window_size": 2}], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("filler", [np.nan, np.inf])
def test_the_padding_of_a_prompt_may_hold_anything(check_node, attributes, dtype, filler):
    rng = np.random.default_rng(0)
    query, key, value = (rng.standard_normal((2, 20, size)).astype(dtype) for size in (32, 16, 16))
    value[1, 7:] = filler
    if dtype == np.float32:  # in fp16 such a key looks like an overflow, and the guard stops the run
        key[1, 7:] = filler
    past = np.zeros((2, 2, 20, 8), dtype)
    y, _, _ = check_node(
        "com.microsoft.GroupQueryAttention",
        *(query, key, value, past, past, np.int32([19, 6]), np.int32(20)),
        outputs=3,
        num_heads=4,
        kv_num_heads=2,
        tolerance=1e-5 if dtype == np.float32 else 5e-3,
        **attributes,
    )
    assert np.isfinite(y).all()


def test_a_ragged_batch_has_size_classes(empty_cache):
    model = make_model("""(float[2,1,16] x, float[2,1,P,16] past, int32[2] last, int32 total) => (y, k, v) {
        y, k, v = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
            x, x, x, past, past, last, total) }""")
    rng = np.random.default_rng(0)
    with proving() as proof:
        session = open_session(model, Backend="Simulator")
        assert_placed(session)
        for past in range(3, 12):
            x, cache = (rng.standard_normal(shape, np.float32) for shape in [(2, 1, 16), (2, 1, past, 16)])
            lengths = {"last": np.int32([past, 2]), "total": np.array(past + 1, np.int32)}
            session.run(None, {"x": x, "past": cache} | lengths)
    assert proof.padded > 0 and not proof.refusals
    for padded, exact in proof.pairs:
        assert_close(padded, exact)
