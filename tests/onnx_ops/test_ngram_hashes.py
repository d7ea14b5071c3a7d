"""com.microsoft's NGramHashMapping and VarlenNGramHashMapping."""

import numpy as np
import pytest
from onnx import helper

from harness import make_feeds, make_model, open_whole
from harness.releases import released_before

pytestmark = pytest.mark.skipif(
    released_before(1, 32), reason="this release lacks the operators or some inputs"
)

DENSE = ["ids", "multipliers", "sizes", "past", "offsets", "eos", "segments"]
PACKED = [*DENSE[:3], "starts", *DENSE[3:], "past_segments", "wanted"]
GRAPH = """(int32[T] ids, int32[M] multipliers, int32[2] sizes, int32[N] starts) => (int32[T,2] y) {
    y = com.microsoft.VarlenNGramHashMapping<max_ngram_size = 3, n_head_per_ngram = 1, pad_id = 0>(
        ids, multipliers, sizes, starts) }"""


def random_node(random, dtype, shape, requests):
    """Attributes and feeds. Ids are few, so that ends of sequence occur, and products and sums wrap."""
    history, heads, limits = random.integers(1, 4), random.integers(1, 3), np.iinfo(dtype)
    attributes = {"max_ngram_size": history + 1, "n_head_per_ngram": heads, "pad_id": -3}
    feeds = {
        "ids": random.integers(-1, 4, shape, dtype),
        "multipliers": random.integers(limits.min, limits.max, history + random.integers(1, 3), dtype),
        "sizes": random.integers(1, random.choice([100, limits.max]), history * heads, dtype),
    }
    optional = {
        "past": random.integers(-1, 4, (requests, history), dtype),
        "offsets": random.integers(limits.min, limits.max, history * heads, dtype),
        "eos": np.array(2, dtype),
        "segments": np.int32(random.random(shape) < 0.3),
    }
    feeds |= {name: array for name, array in optional.items() if random.random() < 0.6}
    return attributes | {"reset_on_eos": int(random.random() < 0.7)}, feeds


def check_mapping(check, op, names, outputs, attributes, feeds, weights):
    def declared(name, array):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    inputs = [name if name in feeds else "" for name in names]
    model = make_model("() => () {}")
    model.graph.node.append(helper.make_node(op, inputs, outputs, domain="com.microsoft", **attributes))
    model.graph.input.extend(declared(*each) for each in feeds.items())
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs if name)
    initializers = {name: feeds.pop(name) for name in weights if name in feeds}
    backends = ["CPU"] if feeds["ids"].dtype == np.int64 else None
    check(model, feeds, initializers=initializers, backends=backends)


def type_and_weights(seed):
    """Only int32 reaches the Simulator, which is slow."""
    return np.int64 if seed % 7 else np.int32, ["multipliers", "sizes", "offsets", "eos"] if seed % 2 else []


@pytest.mark.parametrize("seed", range(24))
def test_random_batches(check, seed):
    random, (dtype, weights) = np.random.default_rng(seed), type_and_weights(seed)
    batch, length = 0 if seed == 1 else 3, [9, 2, 1, 0, 6][seed % 5]
    attributes, feeds = random_node(random, dtype, (batch, length), batch)
    if "offsets" in feeds:  # here they may not wrap
        feeds["offsets"] %= np.iinfo(dtype).max - feeds["sizes"]
    check_mapping(check, "NGramHashMapping", DENSE, ["y", "present"], attributes, feeds, weights)


@pytest.mark.parametrize("seed", range(24))
def test_random_packed_requests(check, seed):
    random, (dtype, weights) = np.random.default_rng(seed), type_and_weights(seed)
    lengths = random.integers(1, 6, 1 + seed % 4)
    attributes, feeds = random_node(random, dtype, lengths.sum(), len(lengths))
    feeds["starts"] = np.int32([0, *lengths.cumsum()])
    if "segments" in feeds and random.random() < 0.5:
        feeds["past_segments"] = random.integers(
            0, 2, (len(lengths), attributes["max_ngram_size"] - 1), np.int32
        )
    if capacity := seed % 3 * 2:
        feeds["wanted"] = random.integers(-1, 6, len(lengths), np.int32)
    attributes["state_update_capacity"] = capacity
    outputs = ["y", "present", "present_segments" if "segments" in feeds else "", "captured"]
    check_mapping(check, "VarlenNGramHashMapping", PACKED, outputs, attributes, feeds, weights)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"sizes": [5, 0]}, "non-positive vocab_sizes"),
        ({"multipliers": [1, 3]}, "not a vector of at least 3"),
        ({"starts": [1, 3]}, "first sequence offset"),
        ({"starts": [0, 2]}, "tokens after the last sequence"),
        ({"starts": [0, 2, 1, 3]}, "sequence length"),
    ],
)
def test_invalid_input_is_an_error(feeds, message):
    model = make_model(GRAPH)
    with pytest.raises(Exception, match=message):
        open_whole(model).run(None, make_feeds(model, {"sizes": [5, 7], "starts": [0, 3]} | feeds))


@pytest.mark.parametrize("offset", [-1, 2**31 - 5])
def test_an_offset_that_leaves_the_ids_of_a_batch_is_an_error(offset):
    model = make_model("""(int32[1,3] x, int32[2] m, int32[1] sizes, int32[1] offsets) => (int32[1,3,1] y) {
        y = com.microsoft.NGramHashMapping<max_ngram_size = 2, n_head_per_ngram = 1, pad_id = 0>(
            x, m, sizes, "", offsets) }""")
    with pytest.raises(Exception, match="negative or overflowing head_offsets"):
        open_whole(model).run(None, make_feeds(model, {"sizes": [5], "offsets": [offset]}))
