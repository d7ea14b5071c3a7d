"""Decides when a partition's programs are compiled, loaded and unloaded."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable

from onnxruntime_ep_coreml import _core
from onnxruntime_ep_coreml.coreml.serving.context import Context
from onnxruntime_ep_coreml.coreml.serving.predictor import Predictor
from onnxruntime_ep_coreml.coreml.serving.program import Program, loader_imported

MAX_LOADED = 4  # per partition; each loaded program may hold its own copy of the weights
# A guess at how long compiling takes, which is how much CPU time makes a program worth it.
COMPILE_SECONDS = 1.0
COMPILE_SECONDS_PER_OP = 0.002
# After this many programs in a row that the cache lacks, one is looked up only when it comes a second time.
_MAX_MISSES = 16
_RETRY_SECONDS = 3600  # for which other sessions believe a failed compile, unless told to block

Build = Callable[[], _core.Source]
_clock = itertools.count()


def _is_hot(program: Program) -> bool:
    return program.heat >= COMPILE_SECONDS + COMPILE_SECONDS_PER_OP * program.op_count


class Policy:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._mode = context.settings.compile_mode
        self._family: str | None = None  # names the weight file that the packages share
        self._misses = 0
        self._started: dict[Program, None] = {}  # any thread changes it, without a lock

    def prepare(self, program: Program, build: Build) -> None:
        with program.deciding:
            self._start(program, build, block=self._mode != "Background")

    def obtain(self, program: Program, build: Build) -> Predictor | None:
        """Call before each run. Without a predictor, the CPU back end serves it."""
        program.last_used = next(_clock)
        if predictor := program.predictor:
            return predictor
        if self._mode == "Blocking":
            with program.deciding:
                return self._start(program, build, block=True)
        if program.key or (self._misses >= _MAX_MISSES and not program.fallbacks):
            return None
        return self._start_unless_busy(program, build)

    def warm(self, program: Program, build: Build, seconds: float) -> None:
        """Call after a run that the program could have served."""
        program.heat += seconds
        if program.key and program.state != "loaded":
            self._context.add_note(program.key, heat=program.heat)
        if program.state == "cold" and _is_hot(program):
            self._start_unless_busy(program, build)

    def forget(self, program: Program) -> None:
        self._started.pop(program, None)
        program.close()

    def _start_unless_busy(self, program: Program, build: Build) -> Predictor | None:
        if not program.deciding.acquire(blocking=False):
            return None
        try:
            return self._start(program, build, block=False)
        finally:
            program.deciding.release()

    def _start(self, program: Program, build: Build, *, block: bool) -> Predictor | None:
        """Loads the program, or queues it, or finds that it must wait for heat. Needs `program.deciding`."""
        if program.state != "cold":
            return program.predictor
        source = build()
        if source.op_count == 0:
            program.unload("folded", "")
        elif not program.key:
            program.recall(source)
            note = self._context.note_of(program.key)
            if 0 <= time.time() - note.get("failed_at", 0) < _RETRY_SECONDS and self._mode != "Blocking":
                program.give_up("failed", note["failure"])
        if program.state != "cold":
            return None
        if block:
            return self._load(program, source, build=True)
        cached = self._context.cache.can_serve(program.key)
        self._misses = 0 if cached else self._misses + 1
        has_room = sum(each.state in ("loaded", "compiling") for each in self._started.copy()) < MAX_LOADED
        if cached and has_room and loader_imported.is_set():
            self._load(program, source, build=False)
        eager = has_room and (cached or self._mode == "Background")
        if program.state == "cold" and (eager or _is_hot(program)):
            self._started[program] = None
            program.queue(lambda: self._load(program, source, build=True))
        return program.predictor

    def _load(self, program: Program, source: _core.Source, *, build: bool) -> Predictor | None:
        self._family = program.load(source, self._family, build=build) or self._family
        predictor, program.last_used = program.predictor, next(_clock)
        self._started[program] = None
        loaded = sorted(
            (each for each in self._started.copy() if each.predictor), key=lambda each: each.last_used
        )
        for surplus in loaded[:-MAX_LOADED]:
            self._started.pop(surplus, None)
            surplus.unload()
        return predictor
