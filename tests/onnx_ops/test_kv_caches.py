"""The attention operators with a KV cache, over whole generations, beside ONNX Runtime."""

import numpy as np
import onnx
import pytest

from harness import assert_close, assert_placed, make_model, open_reference, open_session
from harness.kv_caches import compare, run_shared
from harness.quantized import normal
from harness.releases import needs_1_32

pytestmark = pytest.mark.kernels

TYPES = {np.float32: "float", np.float16: "float16", np.int8: "int8", np.uint8: "uint8"}
TABLES = {"cos": np.cos(normal(700, 8)), "sin": np.sin(normal(700, 8))}


def group_query(
    attributes="", more="", heads=6, depth=16, dtype=np.float32, cache=None, inputs="", **constants
):
    real, stored = TYPES[dtype], TYPES[cache or dtype]
    past = f"{stored}[B,2,C,{depth // 2 if cache == np.uint8 else depth}]"
    text = f"""({real}[B,S,{heads * depth}] q, {real}[B,N,{2 * depth}] k, {real}[B,N,{2 * depth}] v,
        {past} keys, {past} values, int32[B] last, int32 total {inputs})
        => ({real}[B,S,?] y, {past} new_keys, {past} new_values) {{
        y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads = {heads}, kv_num_heads = 2,
            do_rotary = 1 {attributes}>(q, k, v, keys, values, last, total, cos, sin {more}) }}"""
    return make_model(
        text, initializers={name: table.astype(dtype) for name, table in TABLES.items()} | constants
    )


def generation(counts, heads=6, depth=16, dtype=np.float32, batch=1):
    rng, total = np.random.default_rng(0), 0
    for count in counts:
        total += count
        sizes = {"q": heads * depth, "k": 2 * depth, "v": 2 * depth}
        feeds = {
            name: rng.standard_normal((batch, count, size)).astype(dtype) for name, size in sizes.items()
        }
        yield feeds | {"last": np.full(batch, total - 1, np.int32), "total": np.array(total, np.int32)}


def empty_caches(capacity, depth=16, dtype=np.float32, batch=1):
    return {name: np.full((batch, 2, capacity, depth), 3, dtype) for name in ("keys", "values")}


@pytest.mark.parametrize("seed", range(12))
def test_random_generations(seed):
    """Lengths pass the kernels' blocks and ranges, and heads fill their tiles unevenly."""
    rng = np.random.default_rng(seed)
    heads, depth = 2 * rng.choice([1, 2, 3, 4, 5, 7, 18]), rng.choice([16, 32, 48, 64, 80, 128])
    dtype = rng.choice([np.float32, np.float16])
    attributes = rng.choice(["", ", softcap = 2.0"]) + rng.choice(
        ["", f", local_window_size = {rng.integers(1, 200)}"]
    )
    sink = {"sink": normal(heads).astype(dtype)} if rng.random() < 0.5 else {}
    model = group_query(attributes, ",,, sink" * len(sink), heads, depth, dtype, **sink)
    counts = [rng.integers(1, 300), 1, rng.integers(2, 8), 1, rng.integers(8, 200), 1, 1]
    runs, caches = generation(counts, heads, depth, dtype), empty_caches(520, depth, dtype)
    compare(model, runs, caches, "CPU", tolerance=2e-5 if dtype == np.float32 else 8e-3)


@needs_1_32
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_cache(backend, bits, per_channel):
    kind, stored = "PER_CHANNEL" if per_channel else "PER_TENSOR", np.int8 if bits == 8 else np.uint8
    shape = (1, 2, 1, 48) if per_channel else (1,)
    scales = {
        name: (1 + normal(*shape, seed=i) ** 2) / 2 ** (bits - 2) for i, name in enumerate(["ks", "vs"])
    }
    attributes = f', k_quant_type = "{kind}", v_quant_type = "{kind}", kv_cache_bit_width = {bits}'
    model = group_query(attributes, ",,,, ks, vs", depth=48, cache=stored, **scales)
    compare(model, generation([20, 1, 3, 9, 1], depth=48), empty_caches(40, 48 * bits // 8, stored), backend)


@needs_1_32
@pytest.mark.parametrize("capacity", [5, 8])
@pytest.mark.parametrize("biased", [False, True])
def test_a_cache_that_holds_only_a_window(backend, capacity, biased):
    def resident(feeds):
        total, stride = int(feeds["total"]), capacity - 5 + 1
        return total - stride * max(0, -((capacity - total) // stride))

    attributes = ", local_window_size = 5, sliding_window_cache = 1"
    model = group_query(attributes, ",, bias" * biased, inputs=", float[1,6,S,T] bias" * biased)
    runs = [
        feeds | ({"bias": normal(1, 6, feeds["q"].shape[1], int(feeds["total"]))} if biased else {})
        for feeds in generation([3, 1, 1, 1, 1, 1, 1, 11, 1, 2, 1])
    ]
    compare(model, runs, empty_caches(capacity), backend, in_use=resident)


@needs_1_32
@pytest.mark.parametrize("attributes", ["", ", local_window_size = 4, sliding_window_cache = 1"])
def test_chunks_with_padding(backend, attributes):
    model = group_query(attributes, ",,,,,,,, valid", inputs=", int32[B] valid")
    runs, lengths = [], np.zeros(2, np.int32)
    for feeds, valid in zip(generation([9] * 3, batch=2), np.int32([[9, 4], [2, 9], [5, 3]]), strict=True):
        lengths = lengths + valid
        runs.append(feeds | {"valid": valid, "last": lengths - 1, "total": np.array(32, np.int32)})
    compare(model, runs, empty_caches(6 if attributes else 32, batch=2), backend, in_use=lambda _: 4)


@needs_1_32
def test_a_layer_that_reads_another_layers_cache(backend):
    runs = [feeds | {"k": feeds["k"][:, :0], "v": feeds["v"][:, :0]} for feeds in generation([9, 1, 2])]
    caches = {"keys": normal(1, 2, 16, 16), "values": normal(1, 2, 16, 16, seed=1)}
    compare(group_query(), runs, caches, backend)


@needs_1_32
def test_query_and_key_norms(backend):
    """ONNX Runtime's CPU provider lacks them, so it runs the nodes that they stand for."""
    weights = {"qw": normal(16), "kw": normal(16, seed=1)}
    model = group_query(", qk_norm_epsilon = 0.1, k_norm_epsilon = 0.5", ",,,,,, qw, kw", **weights)
    plain = group_query(**weights, split=np.array([0, 0, -1, 16]), joined=np.array([0, 0, -1]))
    attention = plain.graph.node.pop()
    for i, (name, epsilon) in enumerate([("q", 0.1), ("k", 0.5)]):
        plain.graph.node.extend(
            [
                onnx.helper.make_node("Reshape", [name, "split"], [f"{name}1"]),
                onnx.helper.make_node(
                    "SimplifiedLayerNormalization", [f"{name}1", f"{name}w"], [f"{name}2"], epsilon=epsilon
                ),
                onnx.helper.make_node("Reshape", [f"{name}2", "joined"], [f"{name}3"]),
            ]
        )
        attention.input[i] = f"{name}3"
    plain.graph.node.append(attention)
    compare(model, generation([9, 1]), empty_caches(12), backend, reference=plain)


def by_heads(node, inputs=""):
    cache = "float[4,2,24,8]"
    return make_model(f"""(float[4,S,16] q, float[4,S,16] k, float[4,S,16] v, {cache} keys, {cache} values,
        int32[1] past {inputs}) => (float[4,S,16] y, {cache} new_keys, {cache} new_values) {{
        y, new_keys, new_values = com.microsoft.{node} }}""")


def steps(counts):
    past = 0
    for i, count in enumerate(counts):
        feeds = {name: normal(4, count, 16, seed=3 * i + j) for j, name in enumerate("qkv")}
        yield feeds | {"past": np.int32([past])}
        past += count


BY_HEADS = {"keys": normal(4, 2, 24, 8), "values": normal(4, 2, 24, 8, seed=1)}


@pytest.mark.parametrize("masked", [False, True])
@needs_1_32
def test_multi_head_attention(backend, masked):
    operands = f"q, k, v,, {'mask' * masked},, keys, values, past, beams"
    model = by_heads(
        f"MultiHeadAttention<num_heads = 2, unidirectional = 1>({operands})",
        ", int32[2,2,24] beams" + ", int32[4,T] mask" * masked,
    )
    rng, runs = np.random.default_rng(0), []
    for feeds in steps([9, 1, 1]):
        mask = np.ones((4, feeds["past"][0] + feeds["q"].shape[1]), np.int32)
        mask[1, 2:4] = 0
        runs.append(
            feeds | {"beams": rng.integers(0, 2, (2, 2, 24), np.int32)} | ({"mask": mask} if masked else {})
        )
    compare(model, runs, BY_HEADS, backend)


@needs_1_32
def test_decoder_masked_attention(backend):
    attributes = "num_heads = 2, past_present_share_buffer = 1"
    model = by_heads(f"DecoderMaskedMultiHeadAttention<{attributes}>(q, k, v,,, keys, values, past)")
    compare(model, steps([1, 1, 1]), BY_HEADS, backend)


def test_projecting_attention(backend):
    """ONNX Runtime's CPU provider cannot share this past, so it runs with one that grows."""

    def model(shared):
        node = f"Attention<num_heads = 2, unidirectional = 1, past_present_share_buffer = {shared}>"
        text = f"""(float[4,S,16] q, float[2,4,2,P,8] both {", int32[1] past" * shared}) => (y, new_both) {{
            y, new_both = com.microsoft.{node}(q, w, b,, both {",, past" * shared}) }}"""
        return make_model(text, initializers={"w": normal(16, 48) / 4, "b": normal(48)})

    session, reference = open_session(model(1), backend=backend), open_reference(model(0))
    assert_placed(session)
    shared, grown = np.full((2, 4, 2, 14, 8), 7, np.float32), np.zeros((2, 4, 2, 0, 8), np.float32)
    for feeds in steps([9, 1, 2]):
        y = run_shared(session, {"q": feeds["q"], "past": feeds["past"]}, {"both": shared})
        expected, grown = reference.run(None, {"q": feeds["q"], "both": grown})
        assert_close(y, expected)
        assert_close(shared[:, :, :, : grown.shape[3]], grown)
        assert (shared[:, :, :, grown.shape[3] :] == 7).all()


@needs_1_32
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("masked", [False, True])
def test_the_standard_operators(backend, masked, dtype):
    real = TYPES[dtype]
    cache = f"{real}[2,2,24,8]"
    model = make_model(
        f"""({real}[2,4,S,8] q, {real}[2,2,S,8] k, {real}[2,2,S,8] v, {cache} keys, {cache} values,
            int64[2] at, int64[2] ends {", bool[S,24] mask" * masked})
            => (y, {cache} new_keys, {cache} new_values) {{
        new_keys = TensorScatter(keys, k, at)
        new_values = TensorScatter(values, v, at)
        y = Attention<is_causal = 1>(q, new_keys, new_values, {"mask" * masked},,, ends) }}""",
        opset=24,
    )
    runs, at = [], np.array([0, 3])
    for count in (9, 1, 2):
        feeds = {
            name: normal(2, heads, count, 8, seed=count + i)
            for i, (name, heads) in enumerate(zip("qkv", (4, 2, 2), strict=True))
        }
        feeds = {name: array.astype(dtype) for name, array in feeds.items()} | {"at": at, "ends": at + count}
        runs.append(feeds | ({"mask": normal(count, 24) > -1} if masked else {}))
        at = at + count
    caches = {name: array[:2].astype(dtype) for name, array in BY_HEADS.items()}
    compare(model, runs, caches, backend, tolerance=2e-5 if dtype == np.float32 else 8e-3)
