"""The attention operators with a KV cache, where the model also wants their scores."""

import numpy as np
import pytest

from harness.releases import released_before

pytestmark = pytest.mark.skipif(released_before(1, 32), reason="ONNX Runtime lacks some of these forms")

GROUP_QUERY = "com.microsoft.GroupQueryAttention"
HEADS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 4}


def tokens(batch, count):
    return (batch, count, 32), (batch, count, 16), (batch, count, 16)


@pytest.mark.parametrize("seed", range(8))
def test_group_query_scores(check_node, seed):
    rng = np.random.default_rng(seed)
    count, total = (1, 6) if seed % 4 < 2 else (3, 7)
    last = np.int32([total - 1, 2] if count == 1 else [total - 2])
    past = (len(last), 2, total, 8)
    options = {"softcap": 1.5, "local_window_size": 3, "smooth_softmax": 1}
    attributes = {name: value for name, value in options.items() if rng.random() < 0.5}
    bias, sink = (shape if rng.random() < 0.5 else None for shape in [(1, 4, count, total), (4,)])
    inputs = [*tokens(len(last), count), past, past, last, np.int32(total), None, None, None, bias, sink]
    check_node(GROUP_QUERY, *inputs, qk_output=1 + seed % 2, **HEADS, **attributes)


@pytest.mark.parametrize("stage", [1, 2])
def test_scores_of_a_prompt_with_padding(check_node, stage):
    inputs = [*tokens(2, 4), None, None, np.int32([3, 1]), np.int32(4)]
    check_node(GROUP_QUERY, *inputs, qk_output=stage, local_window_size=2, **HEADS)


def test_scores_of_a_chunk_with_padding(check):
    text = f"""(float[2,3,8] q, float[2,3,8] k, float[2,1,6,8] past, int32[2] last, int32 total,
        int32[2] valid) => (float[2,1,3,T] scores) {{
        y, keys, values, scores = {GROUP_QUERY}<num_heads = 1, kv_num_heads = 1, qk_output = 2>(
            q, k, k, past, past, last, total,,,,,,,,,, valid) }}"""
    check(text, {"last": [3, 1], "total": 4, "valid": [3, 1]})


def test_the_total_length_is_not_rounded_up_where_it_sizes_the_scores(check):
    text = f"""(float[1,1,8] q, float[1,1,300,8] past, int32[1] last, int32 total)
        => (float[1,1,1,T] scores) {{
        y, keys, values, scores = {GROUP_QUERY}<num_heads = 1, kv_num_heads = 1, qk_output = 1>(
            q, q, q, past, past, last, total) }}"""
    check(text, [{"last": [total - 1], "total": total} for total in (5, 6)], backends=["CPU"])


def shared_cache(node, count, more=""):
    return f"""(float[2,{count},16] q, float[2,{count},16] k, float[2,{count},16] v, float[2,2,6,8] keys,
        float[2,2,6,8] values, int32[1] past {more})
        => (float[2,{count},16] y, float[2,2,{count},T] scores) {{
        y, new_keys, new_values, scores = com.microsoft.{node} }}"""


@pytest.mark.parametrize("count", [1, 2])
def test_multi_head_scores_with_a_shared_cache(check, count):
    node = "MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, v,,,, keys, values, past, beams)"
    runs = [{"past": [past], "beams": np.zeros((2, 1, 6), np.int32)} for past in (0, 3)]
    check(shared_cache(node, count, ", int32[2,1,6] beams"), runs)


def test_decoder_scores_follow_the_beams(check):
    node = """DecoderMaskedMultiHeadAttention<num_heads = 2, past_present_share_buffer = 1, output_qk = 1>(
        q, k, v, mask,, keys, values, past, width, beams)"""
    feeds = {"past": [3], "width": [2], "mask": [[1, 0, 1, 1], [1, 1, 1, 1]]}
    feeds["beams"] = [[[0, 1, 1, 0, 0, 0], [1, 0, 1, 0, 0, 0]]]
    check(shared_cache(node, 1, ", int32[2,4] mask, int32[1] width, int32[1,2,6] beams"), feeds)
