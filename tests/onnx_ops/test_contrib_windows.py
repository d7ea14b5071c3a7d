"""com.microsoft's ConvTransposeWithDynamicPads and MaxpoolWithMask."""

import numpy as np
import pytest

from harness import make_feeds, make_model, open_whole

TRANSPOSED = "com.microsoft.ConvTransposeWithDynamicPads"
MASKED_POOL = "com.microsoft.MaxpoolWithMask"


@pytest.mark.parametrize("auto_pad", ["NOTSET", "VALID", "SAME_UPPER"])
def test_dynamic_pads_count_unless_the_padding_is_same(check_node, auto_pad):
    attributes = {"auto_pad": auto_pad, "strides": [2, 1], "group": 2}
    check_node(TRANSPOSED, (2, 4, 3, 5), (4, 3, 3, 2), [1, 0, 2, 1], (6,), constants=[1, 3], **attributes)


def test_dynamic_pads_change_from_run_to_run(check):
    graph = f"""(float[1,2,5] x, float[2,3,3] w, int64[2] pads) => (float[1,3,?] y) {{
        y = {TRANSPOSED}<strides = [2], dilations = [2], output_padding = [1]>(x, w, pads) }}"""
    check(graph, [{"pads": pads} for pads in ([0, 0], [3, 1], [0, 6])])


@pytest.mark.parametrize(("pads", "message"), [([1], "not two for each"), ([0, -1], "out of range")])
def test_invalid_dynamic_pads_are_an_error(pads, message):
    model = make_model(
        f"(float[1,1,3] x, float[1,1,3] w, int64[N] p) => (float[1,1,?] y) {{ y = {TRANSPOSED}(x, w, p) }}"
    )
    with pytest.raises(Exception, match=message):
        open_whole(model).run(None, make_feeds(model, {"p": pads}))


def test_a_masked_window_ends_at_its_first_zero_and_skips_nan(check_node):
    x = np.float32([[[1, 2, 9, 8, np.nan, -np.inf, 3]]])
    y = check_node(MASKED_POOL, x, np.int32([[[1, 1, 0, 1, 1, 1, 0]]]), kernel_shape=[3])
    lowest = np.finfo(np.float32).min
    assert y[0].tolist() == [[[2, 2, lowest, 8, lowest]]]


@pytest.mark.parametrize("shape", [(0, 2, 4), (1, 2, 2)])
def test_a_masked_pool_without_windows_is_empty(check_node, shape):
    check_node(MASKED_POOL, shape, np.ones(shape, np.int32), kernel_shape=[3])


@pytest.mark.parametrize("seed", range(9))
def test_random_masked_pools(check_node, seed):
    random, axes = np.random.default_rng(seed), 1 + seed % 3
    sizes, kernel = random.integers(3, 7, axes).tolist(), random.integers(1, 4, axes).tolist()
    planes = [(1, 1), (2, 1), (2, 7)][seed // 3]
    mask = np.int32(random.random((*planes, *sizes)) < 0.7)
    padding = {"pads": random.integers(0, kernel * 2).tolist()} if seed % 4 else {"auto_pad": "SAME_LOWER"}
    strides = random.integers(1, 4, axes).tolist()
    check_node(MASKED_POOL, (2, 7, *sizes), mask, kernel_shape=kernel, strides=strides, **padding)


def test_same_padding_is_negative_where_the_stride_is_long(check_node):
    mask = np.int32(np.random.default_rng(0).random((1, 1, 10, 10)) < 0.7)
    check_node(MASKED_POOL, (1, 2, 10, 10), mask, kernel_shape=[2, 2], strides=[5, 5], auto_pad="SAME_UPPER")


def test_a_mask_of_another_size_is_an_error():
    model = make_model(f"""(float[1,1,4] x, int32[1,1,N] m) => (float[1,1,3] y) {{
        y = {MASKED_POOL}<kernel_shape = [2]>(x, m) }}""")
    with pytest.raises(Exception, match=r"the mask int32\[1, 1, 3\] does not suit"):
        open_whole(model).run(None, make_feeds(model))
