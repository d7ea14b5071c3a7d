"""What a session costs besides its runs: the wait for its first result, and memory. Each is a new process."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from benchmarks.engines import ENGINES, ONNX_RUNTIME, OURS
from benchmarks.new_shapes import text_of_length
from benchmarks.zoo import MODELS
from benchmarks.zoo.inputs import Feed

Result = TypeVar("Result")
PROCESSES = 7
SHAPES = range(29, 129)


@dataclass(frozen=True)
class Footprint:
    first_result_seconds: float
    resident_bytes: float  # gained since before the session was opened


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def observe(engine: str, model: Path, usual: Feed, threads: int) -> Footprint:
    before, start = resident_bytes(), time.perf_counter()
    run = ENGINES[engine](model, usual, threads)
    run(usual)
    seconds = time.perf_counter() - start
    for length in SHAPES:
        run(text_of_length(usual, length))
    return Footprint(seconds, resident_bytes() - before)


def measure(threads: int) -> dict[str, Footprint]:
    """MiniLM's medians on this provider and on ONNX Runtime's."""
    path, usual = MODELS["minilm"].path(), MODELS["minilm"].feeds()[0]
    seen: dict[str, list[Footprint]] = {OURS: [], ONNX_RUNTIME: []}
    for _ in range(PROCESSES):
        for engine, footprints in seen.items():
            footprints.append(in_new_process(observe, engine, path, usual, threads))
    return {
        engine: Footprint(
            statistics.median(each.first_result_seconds for each in footprints),
            statistics.median(each.resident_bytes for each in footprints),
        )
        for engine, footprints in seen.items()
    }
