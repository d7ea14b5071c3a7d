"""com.microsoft's WordConvEmbedding and NGramRepeatBlock."""

import numpy as np
import pytest

from harness import make_feeds, make_model, open_whole

EMBEDDING = "com.microsoft.WordConvEmbedding"
BLOCK = "com.microsoft.NGramRepeatBlock"
WORDS = f"""(int32[S,L] ids, float[1,1,2,1] w, float[1] b, float[3,1] c) => (float[S,1] y) {{
    y = {EMBEDDING}(ids, w, b, c) }}"""
PAIRS = f"(int64[B,L] ids, float[N,4] x) => (float[N,4] y) {{ y = {BLOCK}<ngram_size = 2>(ids, x) }}"
WEIGHTS = {"w": [[[[1], [1]]]], "b": [0], "c": [[0.125], [0.25], [0.5]]}


@pytest.mark.parametrize("seed", range(4))
def test_random_words_are_embedded(check_node, seed):
    random, width = np.random.default_rng(seed), 1 + seed
    ids = np.int32(random.integers(1, 9, (7, 5)) * (random.random((7, 5)) < 0.6))
    ids[:, 0] = 3
    sizes = {"embedding_size": 6, "conv_window_size": width, "char_embedding_size": 3} if seed % 2 else {}
    check_node(EMBEDDING, ids, (6, 1, width, 3), (6,), (9, 3), constants=[1, 2, 3][seed:], **sizes)


def test_no_words_give_no_embeddings(check_node):
    check_node(EMBEDDING, np.zeros((0, 4), np.int32), (6, 1, 2, 3), (6,), (9, 3))


def test_an_unknown_character_and_an_empty_word_are_zeros(check):
    """ONNX Runtime leaves the row of an empty word unwritten, so it is no reference."""
    ids = [[1, 3, 0], [2, -1, 0], [0, 2, 2], [1, 0, 0]]
    check(WORDS, WEIGHTS | {"ids": ids}, expected=[np.tanh(np.float32([[0.25], [0.5], [0], [0.375]]))])


@pytest.mark.parametrize("size", [1, 2, 3, 12, 13])
def test_repeated_ngrams_are_banned(check_node, size):
    random = np.random.default_rng(size)
    scores = random.standard_normal((8, 5))
    scores[::2, :2] = np.nan
    check_node(BLOCK, random.integers(0, 3, (8, 12)), scores, ngram_size=size)


def test_only_a_banned_token_must_have_a_score(check):
    check(PAIRS, {"ids": [[7, 1, -5, 9, 7]], "x": [[1, 2, 3, 4]]})


@pytest.mark.parametrize(
    ("graph", "feeds", "message"),
    [
        (PAIRS, {"ids": [[1, 4, 1]], "x": [[0] * 4]}, "banned token 4 is out of range"),
        (PAIRS, {"ids": [[1, -1, 1]], "x": [[0] * 4]}, "banned token -1 is out of range"),
        (PAIRS, {"ids": [[1, 2]]}, "matrices of one height"),
        (WORDS, {"ids": [[1]]}, "a window of 2 characters"),
        (WORDS.replace("(ids, w", "<embedding_size = 5>(ids, w"), {}, "axis 0 of the weight .* has size 5"),
    ],
    ids=["large token", "negative token", "batch", "short word", "attribute"],
)
def test_invalid_input_is_an_error(graph, feeds, message):
    model = make_model(graph)
    with pytest.raises(Exception, match=message):
        open_whole(model).run(None, make_feeds(model, feeds))
