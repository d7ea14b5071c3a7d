"""Times the provider beside ONNX Runtime's CPU provider."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort
import psutil

from onnxruntime_ep_coreml._provider.registration import register
from onnxruntime_ep_coreml.cli.inputs.files import Array
from onnxruntime_ep_coreml.cli.inputs.workload import Workload, open_session, session_settings

_TURNS = 10  # the two take turns, so that a change in the machine's load falls on both
_MAX_RUNS_PER_TURN = 10_000


@dataclass(frozen=True)
class Latency:
    """In seconds."""

    median: float
    p90: float
    p99: float
    runs: int

    @classmethod
    def of(cls, samples: list[float]) -> Latency:
        median, p90, p99 = np.percentile(samples, [50, 90, 99]).tolist()
        return cls(median, p90, p99, len(samples))


@dataclass(frozen=True)
class Startup:
    load_seconds: float
    first_run_seconds: float
    memory_bytes: int  # by which the process's resident memory grew


@dataclass(frozen=True)
class Stopwatch:
    """How to time a workload."""

    workload: Workload
    threads: int
    seconds: float  # for each side
    runs: int | None  # takes the place of `seconds`

    def open(self, options: Mapping[str, str] | None) -> ort.InferenceSession:
        return open_session(self.workload.model.path, options, _settings(self.threads))

    def race(self, *sessions: ort.InferenceSession) -> list[Latency]:
        samples: list[list[float]] = [[] for _ in sessions]
        turns = min(_TURNS, self.runs or _TURNS)
        for session in sessions:
            self.workload.run(session)
        for turn in range(turns):
            count = len(range(turn, self.runs, turns)) if self.runs else None
            for session, own in zip(sessions, samples, strict=True):
                own += self._take_turn(session, count)
        return list(map(Latency.of, samples))

    def _take_turn(self, session: ort.InferenceSession, count: int | None) -> list[float]:
        samples: list[float] = []
        end = time.perf_counter() + self.seconds / _TURNS
        for _ in range(count or _MAX_RUNS_PER_TURN):
            start = time.perf_counter()
            session.run(None, self.workload.feeds)
            samples.append(time.perf_counter() - start)
            if not count and start + samples[-1] >= end:
                break
        return samples

    def startup(self, options: Mapping[str, str] | None) -> Startup:
        """In a new process, since memory that this one has freed would be used again unseen."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            path, feeds = self.workload.model.path, self.workload.feeds
            return process.submit(_start_up, path, options, feeds, self.threads).result()


def _settings(threads: int) -> ort.SessionOptions:
    settings = session_settings(threads)
    settings.add_session_config_entry("session.set_denormal_as_zero", "1")  # as our kernels do
    return settings


def _start_up(
    path: Path, options: Mapping[str, str] | None, feeds: dict[str, Array], threads: int
) -> Startup:
    register()
    memory, start = psutil.Process().memory_info().rss, time.perf_counter()
    session = open_session(path, options, _settings(threads))
    loaded = time.perf_counter()
    session.run(None, feeds)
    ran = time.perf_counter()
    return Startup(loaded - start, ran - loaded, max(psutil.Process().memory_info().rss - memory, 0))
