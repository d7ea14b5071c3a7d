"""Endless, seeded streams of inputs whose sizes vary as an application's do."""

import json
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np

from benchmarks.zoo import inputs
from benchmarks.zoo.inputs import Array, Feed

# Each feed is answered with its outputs, from which a decoder takes its next token and its cache.
Feeds = Generator[Feed, Sequence[Array], None]

WORDS = " ".join(inputs.SENTENCES).split()
# The first five of those sentences, as Piper spells them.
SPOKEN = (
    "ðə fˈɛɹi lˈiːvz ðə hˈɑːɹbɚ æt sˈɛvən ˈɛvɹi mˈɔːɹnɪŋ, pˈæsɪndʒɚz hˌuː mˈɪs ɪt kæn tˈeɪk ðə kˈoʊstəl "
    "tɹˈeɪn, wˌɪtʃ ɪz slˈoʊɚ bˌʌt stˈɑːps ɪn ˈɛvɹi vˈɪlɪdʒ, ɪn wˈɪntɚ ðə kɹˈɔsɪŋ ɪz ˈɔfən kˈænsəld, "
    "stˈoːɹmz ɚɹˈaɪv fɹʌm ðə wˈɛst wɪð lˈɪɾəl wˈɔːɹnɪŋ, ænd ðɪ ˈoʊld pˈɪɹ ˈɑːfɚz nˈoʊ ʃˈɛltɚ tʊ ɐ "
    "wˈeɪɾɪŋ kɹˈaʊd, lˈæst jˈɪɹ ðə kˈaʊnsəl vˈoʊɾᵻd tə bˈɪld ɐ bɹˈɪdʒ, ɔːlðˈoʊ nˈoʊbɑːdi kʊd ɐɡɹˈiː "
    "ˌɑːn hˌaʊ tə pˈeɪ fɔːɹ ɪt,"
)
GENERATED_TOKENS = 500
GPT2_CACHES = [f"past_key_values.{layer}.{part}" for layer in range(6) for part in ("key", "value")]


def excerpt(random: Random, words: Sequence[str], count: int) -> str:
    start = random.randrange(len(words))
    return " ".join(words[(start + i) % len(words)] for i in range(count))


def queries(random: Random) -> Feeds:
    while True:
        tokens = random.randint(3, 256)
        yield inputs.encode([excerpt(random, WORDS, tokens)], tokens)


def passages(random: Random) -> Feeds:
    while True:
        texts = [excerpt(random, WORDS, random.randint(20, 160)) for _ in range(random.randint(3, 8))]
        yield inputs.encode(texts, 256)


def text_lines(random: Random) -> Feeds:
    while True:
        line = inputs.page(random.randint(320, 1400), 48, (excerpt(random, WORDS, 24),), 28)
        yield {"x": inputs.planes(line)}


def pages(random: Random) -> Feeds:
    while True:
        width, height = (random.randrange(320, 961, 32) for _ in range(2))
        lines = tuple(excerpt(random, WORDS, random.randint(4, 16)) for _ in range(24))
        yield {"x": inputs.planes(inputs.page(width, height, lines, random.randint(18, 28)))}


def sentences(random: Random) -> Feeds:
    """The noise scales are 0, so that runs can be compared."""
    table = json.loads(inputs.hub_file(inputs.PIPER, inputs.PIPER_VOICE + ".json").read_bytes())
    while True:
        text = excerpt(random, SPOKEN.split(), random.randint(3, 20)).rstrip(",")
        ids = [table["phoneme_id_map"][symbol][0] for symbol in "_".join(f"^{text}.$")]
        yield {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array([0, 1, 0], np.float32),
        }


def generations(random: Random) -> Feeds:
    """A prompt, then greedy decoding. Only the length ends a generation."""
    tokenizer = inputs.tokenizer("distilbert/distilgpt2")
    while True:
        ids = tokenizer.encode(excerpt(random, WORDS, random.randint(4, 60))).ids
        cache: Sequence[Array] = [np.zeros((1, 12, 0, 64), np.float32)] * len(GPT2_CACHES)
        while (past := cache[0].shape[2]) < GENERATED_TOKENS:
            logits, *cache = yield {
                "input_ids": np.array([ids], np.int64),
                "attention_mask": np.ones((1, past + len(ids)), np.int64),
                "position_ids": np.arange(past, past + len(ids), dtype=np.int64)[None],
                **dict(zip(GPT2_CACHES, cache, strict=True)),
            }
            ids = [int(logits[0, -1].argmax())]


@dataclass(frozen=True)
class Stream:
    title: str
    model: str  # in the zoo
    feeds: Callable[[Random], Feeds]
    runs: int  # that are measured after the warm-up


STREAMS = {
    "queries": Stream("MiniLM, queries of 3 to 256 tokens", "minilm", queries, 200),
    "passages": Stream("MiniLM, batches of 3 to 8 passages", "minilm", passages, 60),
    "lines": Stream("OCR, lines 320 to 1,400 wide", "ocr-rec", text_lines, 100),
    "pages": Stream("OCR, pages of 320 to 960 on each side", "ocr-det", pages, 50),
    "sentences": Stream("Piper, sentences of 3 to 20 words", "piper", sentences, 50),
    "decoding": Stream("GPT-2, decoding to 500 tokens", "gpt2", generations, GENERATED_TOKENS),
}
