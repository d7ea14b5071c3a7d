"""Ways to extend a graph with com.microsoft's operators on matrices, windows, tokens and hashes."""

import numpy as np

from generated.growing import Unfit
from generated.layer_moves import SINGLE, groups, image, window
from harness.releases import released_before


def sample(g):
    g.add("com.microsoft.SampleOp", g.tensor(SINGLE, special=True), rounds=False)


def padding(g):
    x, mode = g.tensor(SINGLE, (1, 5), empty=False), g.one_of("constant", "reflect", "edge")
    pads = [g.integer(0, min(size - 1, 2)) for size in x.shape * 2]
    value = [g.given(g.numbers(g.one_of((), (1,)), x.dtype))][: g.integer(0, 1)]
    pads = g.constant(g.one_of(pads, [pads]), np.int64)
    g.add("com.microsoft.Pad", x, pads, *value, mode=mode, rounds=False)


def distances(g):
    a = g.tensor(SINGLE, (2, 2), empty=False)
    b = g.like((g.size(empty=True), a.shape[1]), a.dtype)
    g.add("com.microsoft.CDist", a, b, metric=g.one_of("sqeuclidean", "euclidean"), rounds=4)


def inverse(g):
    size, dtype = g.size(), g.one_of(np.float32, np.float32, np.float16)
    x = g.like((*g.shape(g.integer(0, 2 if size < 9 else 0), empty=True), size, size), dtype)
    # A large element in each row and column keeps the matrix far from singular.
    strong = g.constant(np.eye(size)[g.random.permutation(size)] * (2 * size + 2), dtype)
    g.add("com.microsoft.Inverse", g.add("Add", x, strong), rounds=4)


def convolution_with_dynamic_pads(g):
    x = image(g, SINGLE)
    (group, width), rank = groups(g, x), x.rank - 2
    kernel, strides, dilations = ([g.integer(1, most) for _ in range(rank)] for most in (4, 3, 2))
    pads = g.given(np.int64([g.integer(0, (size - 1) // 2) for size in kernel * 2]))
    weight, bias = g.weight((x.shape[1], width, *kernel), x.dtype), g.weight([group * width], x.dtype)
    attributes = {"group": group, "strides": strides, "dilations": dilations}
    attributes["output_padding"] = [g.integer(0, stride - 1) for stride in strides]
    op = "com.microsoft.ConvTransposeWithDynamicPads"
    g.add(op, x, weight, pads, *[bias][: g.integer(0, 1)], **attributes)


def masked_pooling(g):
    x = image(g, SINGLE)
    attributes = window(g, x, dilate=False)
    attributes.pop("dilations", None)
    shape = (*(g.one_of(1, size) for size in x.shape[:2]), *x.shape[2:])
    mask = g.given(np.int32(g.random.random(shape) > g.one_of(0.1, 0.5)))
    # A window with nothing left gives the lowest float, which is too large for other moves.
    y = g.add("com.microsoft.MaxpoolWithMask", x, mask, rounds=False, limit=np.inf, **attributes)
    g.add("Max", y, -4.0, rounds=False)


def word_embedding(g):
    words, length, characters, depth, filters = (
        g.size(empty=True),
        *(g.integer(2, 9) for _ in range(3)),
        g.size(),
    )
    # Variations shuffle the ids, and ONNX Runtime leaves the result unwritten for a word that starts with 0.
    ids = g.random.integers(1, characters, (words, length), np.int32)
    shapes = (filters, 1, g.integer(1, length), depth), [filters], (characters, depth)
    g.add("com.microsoft.WordConvEmbedding", g.given(ids), *(g.weight(shape, np.float32) for shape in shapes))


def repeat_block(g):
    scores = g.tensor(SINGLE, (2, 2), special=True, empty=False)
    ids = g.given(g.random.integers(0, min(scores.shape[1], 3), (scores.shape[0], g.size(empty=True))))
    g.add("com.microsoft.NGramRepeatBlock", ids, scores, ngram_size=g.integer(1, 4), rounds=False)


def ngram_hashes(g):
    if released_before(1, 32):
        raise Unfit
    packed, dtype, history, heads = (
        g.sometimes(),
        g.one_of(np.int64, np.int32),
        g.integer(1, 3),
        g.integer(1, 3),
    )
    lengths = [g.size() for _ in range(g.integer(1, 3))]
    shape = [sum(lengths)] if packed else [len(lengths), g.size(empty=True)]

    def optional(shape, dtype):
        return g.like(shape, dtype) if g.sometimes() else None

    inputs = [
        g.like(shape, dtype),
        g.constant(g.random.integers(1, np.iinfo(dtype).max, history + 1), dtype),
        g.given(g.random.integers(1, 1000, history * heads, dtype)),
        *[g.given(np.int32(np.cumsum([0, *lengths])))][:packed],
        optional((len(lengths), history), dtype),
        g.given(g.random.integers(0, 1000, history * heads, dtype)) if g.sometimes() else None,
        optional((), dtype),
        g.given(np.int32(g.random.random(shape) < 0.2)) if g.sometimes() else None,
    ]
    attributes = {"max_ngram_size": history + 1, "n_head_per_ngram": heads, "pad_id": g.integer(-1, 2)}
    op = "com.microsoft.VarlenNGramHashMapping" if packed else "com.microsoft.NGramHashMapping"
    g.add(op, *inputs, outputs=2, reset_on_eos=g.integer(0, 1), rounds=False, **attributes)


def attention_lstm(g):
    x = g.tensor(SINGLE, (3, 3), empty=False)
    steps, batch, width = x.shape
    if steps > 9:
        raise Unfit
    direction = g.one_of("forward", "reverse", "bidirectional")
    count, has_layer = 1 + (direction == "bidirectional"), g.sometimes()
    hidden, units, memory_steps, depth, found = (g.integer(1, 9) for _ in range(5))

    def weight(*shape, present=True):
        return g.weight((count, *shape), x.dtype) if present else None

    def lengths(most):
        return g.given(g.random.integers(1, most + 1, batch, np.int32)) if g.sometimes() else None

    inputs = [
        *(weight(4 * hidden, width + (found if has_layer else depth)), weight(4 * hidden, hidden)),
        *(weight(8 * hidden, present=g.sometimes()), lengths(steps)),
        *(weight(batch, hidden, present=g.sometimes()) for _ in range(2)),
        weight(3 * hidden, present=g.sometimes(3)),
        *(weight(hidden, units), weight(depth, units), weight(units)),
        *(g.like((batch, memory_steps, depth), x.dtype), lengths(memory_steps)),
        weight(hidden + depth, found, present=has_layer),
    ]
    attributes = {"hidden_size": hidden, "direction": direction, "input_forget": g.integer(0, 1)}
    g.add("com.microsoft.AttnLSTM", x, *inputs, outputs=3, rounds=4, **attributes)


def murmur_hash(g):
    x = g.tensor((np.int64, np.int32))
    # A hash is too large for other moves, so they get its remainder.
    hashes = g.add(
        "com.microsoft.MurmurHash3", x, seed=g.integer(0, 99), positive=0, rounds=False, limit=np.inf
    )
    g.add("Mod", hashes, g.constant(97, np.int32), rounds=False)


MOVES = [
    *(sample, padding, distances, inverse, convolution_with_dynamic_pads, masked_pooling),
    *(word_embedding, repeat_block, ngram_hashes, attention_lstm, murmur_hash),
]
