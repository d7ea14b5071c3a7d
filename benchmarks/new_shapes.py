"""Speed when every call has a length that the session has never seen, as text commonly does."""

import random
import statistics
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.engines import ENGINES, ONNX_RUNTIME, OURS
from benchmarks.timing import seconds_of
from benchmarks.zoo import MODELS
from benchmarks.zoo.inputs import Feed

LENGTHS = range(8, 161)
SESSIONS = 3


def text_of_length(usual: Feed, length: int, batch: int = 1) -> Feed:
    return {name: np.tile(np.resize(array, length), (batch, 1)) for name, array in usual.items()}


def step_after(usual: Feed, length: int) -> Feed:
    """One decoding step whose cache holds `length` tokens."""
    cache = {name: past.take(range(length), 2, mode="wrap") for name, past in usual.items() if past.ndim == 4}
    positions = {"attention_mask": np.ones((1, length + 1), np.int64), "position_ids": np.array([[length]])}
    return usual | cache | positions


FEEDS: dict[str, Callable[[Feed, int], Feed]] = {"minilm": text_of_length, "gpt2": step_after}


def gain(name: str, threads: int) -> float:
    """ONNX Runtime's total time over ours, for each length once, in a shuffled order on new sessions."""
    model = MODELS[name]
    usual, gains = model.feeds()[0], []
    for seed in range(SESSIONS):
        runs = {engine: ENGINES[engine](model.path(), usual, threads) for engine in (OURS, ONNX_RUNTIME)}
        unlisted = FEEDS[name](usual, LENGTHS.start - 1)
        model.compare(runs[OURS](unlisted), runs[ONNX_RUNTIME](unlisted))
        totals = dict.fromkeys(runs, 0.0)
        for turn, length in enumerate(random.Random(seed).sample(LENGTHS, len(LENGTHS))):
            feed = FEEDS[name](usual, length)
            for engine in sorted(runs, reverse=turn % 2 == 1):
                totals[engine] += seconds_of(partial(runs[engine], feed))
        gains.append(totals[ONNX_RUNTIME] / totals[OURS])
    return statistics.median(gains)
