"""SparseAttention over whole generations. ONNX Runtime runs it only where past and present are one buffer."""

import numpy as np
import pytest

import onnxruntime_ep_coreml as coreml
from harness import assert_close, make_model, open_reference, open_whole
from harness.kv_caches import compare, run_shared
from harness.quantized import normal
from harness.releases import released_before

pytestmark = pytest.mark.skipif(released_before(1, 32), reason="older releases rotate later chunks wrongly")

HEADS, GROUPS, DEPTH = 4, 2, 16


def compressed(layouts):
    """Bool [layouts, blocks, blocks] as the operator's two inputs."""
    columns = np.full((len(layouts), layouts.sum((1, 2)).max()), -1, np.int32)
    for listed, layout in zip(columns, layouts, strict=True):
        listed[: layout.sum()] = layout.nonzero()[1]
    return {"starts": np.int32(np.pad(layouts.sum(2).cumsum(1), [(0, 0), (1, 0)])), "columns": columns}


def sparse_attention(block, layouts=None, *, attributes="", packed=False, dtype=np.float32):
    """The layouts are inputs unless they are given."""
    real = "float" if dtype == np.float32 else "float16"
    past = f"{real}[B,{GROUPS},C,{DEPTH}]"
    fresh = f"{real}[B,S,?] q" + f", {real}[B,S,?] k, {real}[B,S,?] v" * (not packed)
    text = f"""({fresh}, {past} keys, {past} values, int32[L,R] starts, int32[L,N] columns, int32 total,
        int32[B] lengths) => ({real}[B,S,?] y, {past} new_keys, {past} new_values) {{
        y, new_keys, new_values = com.microsoft.SparseAttention<num_heads = {HEADS}, kv_num_heads = {GROUPS},
            sparse_block_size = {block} {attributes}>(
            {"q,," if packed else "q, k, v"}, keys, values, starts, columns, total, lengths, cos, sin) }}"""
    tables = {"cos": dtype(np.cos(normal(320, 8))), "sin": dtype(np.sin(normal(320, 8)))}
    return make_model(text, initializers=tables | (layouts or {}))


def generation(counts, *, batch=1, packed=False, dtype=np.float32):
    rng, total = np.random.default_rng(0), 0
    widths = {"q": HEADS + 2 * GROUPS} if packed else {"q": HEADS, "k": GROUPS, "v": GROUPS}
    for count in counts:
        total += count
        feeds = {name: dtype(rng.standard_normal((batch, count, n * DEPTH))) for name, n in widths.items()}
        yield feeds | {"total": np.array(total, np.int32), "lengths": np.full(batch, total, np.int32)}


def caches(capacity, batch=1, dtype=np.float32):
    return {name: np.full((batch, GROUPS, capacity, DEPTH), 3, dtype) for name in ("keys", "values")}


@pytest.mark.parametrize("seed", range(8))
def test_random_generations(seed):
    """Some queries see no block, and some layouts list blocks that are still to come."""
    rng = np.random.default_rng(seed)
    block, blocks = rng.choice([3, 16, 64]), 4
    layouts = rng.random((rng.choice([1, 2, 4]), blocks, blocks)) < 0.6
    layouts = compressed(np.tril(layouts) if seed % 4 else layouts)
    form = {"packed": rng.random() < 0.5, "dtype": np.float16 if seed % 3 == 2 else np.float32}
    attributes = rng.choice(["", ", do_rotary = 1", ", do_rotary = 1, rotary_interleaved = 1, scale = 0.5"])
    constant, batch = seed % 2, rng.integers(1, 3)
    model = sparse_attention(block, layouts if constant else None, attributes=attributes, **form)
    runs = generation([2 * block + 1, 1, block, 1], batch=batch, **form)
    runs = [run if constant else run | layouts for run in runs]
    tolerance = 2e-5 if form["dtype"] == np.float32 else 8e-3
    compare(model, runs, caches(blocks * block + 1, batch, form["dtype"]), "CPU", tolerance)


@pytest.mark.parametrize("constant", [False, True])
def test_local_blocks_and_a_stride(backend, constant):
    row, column = np.indices((5, 5))
    layouts = compressed(np.tril([(row == column) | (column % 2 == turn) for turn in (0, 1)]))
    model = sparse_attention(4, layouts if constant else None, attributes=", do_rotary = 1")
    compare(
        model, [run if constant else run | layouts for run in generation([14, 1, 1])], caches(20), backend
    )


@pytest.mark.parametrize(("count", "lengths"), [(1, [11, 6]), (3, [5, 11]), (11, [11, 6])])
def test_entries_of_different_lengths_give_what_each_does_alone(backend, count, lengths):
    """In one batch, ONNX Runtime reads another head's weights for the shorter entry."""
    model = sparse_attention(4, compressed(np.eye(3, dtype=bool)[None]), attributes=", do_rotary = 1")
    feeds = next(generation([count], batch=2)) | {
        "total": np.array(11, np.int32),
        "lengths": np.int32(lengths),
    }
    past = {name: normal(2, GROUPS, 12, DEPTH, seed=i) for i, name in enumerate(["keys", "values"])}
    y = open_whole(model, backend=backend).run(None, feeds | past)[0]
    for entry, length in enumerate(lengths):
        alone = {name: feeds[name][[entry], :length] for name in "qkv"}
        alone |= {"total": np.array(length, np.int32), "lengths": np.int32([length])}
        expected = run_shared(open_reference(model), alone, {name: x[[entry]] for name, x in past.items()})
        assert_close(y[[entry], :length], expected)


def test_one_program_serves_many_tokens():
    session = open_whole(sparse_attention(16, compressed(np.eye(8, dtype=bool)[None])))
    cache = caches(300)
    for feeds in generation([5] + [1] * 20):
        run_shared(session, feeds, cache)
    assert len(coreml.report(session).partitions[0].shapes) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"columns": [[0, 2]]}, "block column"),
        ({"columns": [[0, -1]]}, "block column"),
        ({"starts": [[0, 1, 3]]}, "start of a layout's row"),
        ({"starts": [[0, 2, 1]]}, "length of a layout's row"),
        ({"starts": [[0, 1, 2]] * 3, "columns": [[0, 1]] * 3}, "no layouts for 4 heads"),
        ({"lengths": [9], "total": 8}, "length of the keys"),
        ({"lengths": [2], "total": 5}, "length of the past"),
        ({"total": 9}, "total_sequence_length is 9"),
    ],
)
def test_invalid_layouts_and_lengths_are_an_error(change, message):
    feeds = next(generation([3])) | compressed(np.eye(2, dtype=bool)[None]) | caches(8)
    feeds |= {name: np.array(value, np.int32) for name, value in change.items()}
    with pytest.raises(Exception, match=message):
        open_whole(sparse_attention(4)).run(None, feeds)
