"""GroupQueryAttention reads nothing beyond the end of a sequence."""

import numpy as np
import pytest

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
