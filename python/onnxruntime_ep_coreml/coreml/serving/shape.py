"""Decides, for each run of one partition at one shape, whether Core ML or the CPU back end serves it."""

from __future__ import annotations

import ctypes
import itertools
import json
import logging
import os
import threading
import time
from collections import defaultdict
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from onnxruntime_ep_coreml import _core
from onnxruntime_ep_coreml.coreml import comparison
from onnxruntime_ep_coreml.coreml.device import calls
from onnxruntime_ep_coreml.coreml.device.compiler import CompileError
from onnxruntime_ep_coreml.coreml.process.forks import fork_safe_lock
from onnxruntime_ep_coreml.coreml.process.scheduler import Job, scheduler
from onnxruntime_ep_coreml.coreml.serving.predictor import Predictor, UnservableRunError
from onnxruntime_ep_coreml.coreml.status import ProgramStatus, State

if TYPE_CHECKING:
    from onnxruntime_ep_coreml.coreml.serving.context import Session
    from onnxruntime_ep_coreml.coreml.serving.loading import Loader

MAX_LOADED = 4  # per partition; each loaded program may hold its own copy of the weights
# A guess at how long compiling takes, which is how much CPU time makes a shape worth it.
COMPILE_SECONDS = 1.0
COMPILE_SECONDS_PER_OP = 0.002
# After this many shapes in a row that the cache lacks, as with a growing key-value cache, a shape is
# looked up only when it comes a second time.
_MAX_MISSES = 16
_RETRY_SECONDS = 3600  # for which other sessions believe a failed compile, unless told to block

_COLD = "this shape has not run long enough to be worth compiling"
_COMPILING = "its program was still compiling"
_FORKED = "Core ML cannot be used in a forked process; start workers with spawn"

_log = logging.getLogger("onnxruntime_ep_coreml")
_clock = itertools.count()
# A child forked in the middle of an import would wait for ever for the modules that it had begun.
_importing = fork_safe_lock()
_loader_imported = threading.Event()


def _import_loader() -> type[Loader]:
    """The first call imports coremltools, which takes seconds."""
    with _importing:
        from onnxruntime_ep_coreml.coreml.serving.loading import Loader

        _loader_imported.set()
    return Loader


class Partition:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.family: str | None = None  # names the weight file that its packages share
        self.misses = 0
        self.active: dict[Shape, None] = {}  # loaded or compiling; any thread changes it, without a lock

    def add_shape(self) -> Shape:
        return Shape(self)

    def close(self) -> None:
        self.active.clear()

    def has_room(self) -> bool:
        return len(self.active) < MAX_LOADED

    def unload_surplus(self) -> None:
        loaded = [shape for shape in self.active.copy() if shape.is_loaded]
        for shape in sorted(loaded, key=lambda shape: shape.last_used)[:-MAX_LOADED]:
            shape.unload("cold", _COLD)


class Shape:
    def __init__(self, partition: Partition) -> None:
        self.last_used = 0
        self._partition = partition
        self._session = partition.session
        self._settings = partition.session.settings
        self._deciding = threading.Lock()
        self._closed = False

        self._state: State = "cold"
        self._cause = _COLD  # why there is no predictor
        self._key = ""  # until the cache has been asked
        self._heat = 0.0
        self._hot_at = COMPILE_SECONDS
        self._job: Job | None = None
        self._predictor: Predictor | None = None
        self._trusted = not self._settings.verify

        self._details = ProgramStatus()
        self._runs, self._seconds = 0, 0.0
        self._fallbacks: defaultdict[str, int] = defaultdict(int)

    @property
    def is_loaded(self) -> bool:
        return self._predictor is not None

    def prepare(self, call: _core.Call) -> bool:
        """A failure here waits for the first run: ONNX Runtime would answer an error by leaving us out."""
        if self._session.process == os.getpid():
            with self._deciding:
                self._start(call, block=self._settings.compile_mode != "Background")
        self._session.raise_warnings()
        return self.is_loaded

    def run(self, call: _core.Call) -> bool:
        """Writes the outputs, and returns False if that was a fallback to the CPU back end."""
        self.last_used = next(_clock)
        if self._session.process != os.getpid():
            call.run_on_cpu()
            served = self._fall_back(_FORKED)
        elif predictor := self._predictor or self._obtain(call):
            served = self._predict(predictor, call)
        else:
            served = self._run_without_program(call)
        self._session.raise_warnings()
        return served

    def status(self) -> str:
        counts = {"runs": self._runs, "seconds": self._seconds, "fallbacks": dict(self._fallbacks)}
        return json.dumps(asdict(self._details) | counts | {"state": self._state})

    def close(self) -> None:
        self._closed = True
        if self._predictor and self._session.process != os.getpid():
            # Freeing the model, even at exit, would call into Core ML.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._predictor))
        if job := self._job:
            scheduler.cancel(job)
        self._job = None
        self.unload("cold", _COLD)

    def unload(self, state: State, cause: str) -> None:
        self._partition.active.pop(self, None)  # first, since a cold shape may be loaded again at once
        self._cause, self._state, self._predictor, self._heat = cause, state, None, 0.0

    # Getting a program

    def _obtain(self, call: _core.Call) -> Predictor | None:
        if self._settings.compile_mode == "Blocking":
            with self._deciding:
                return self._start(call, block=True)
        if self._key or (self._partition.misses >= _MAX_MISSES and not self._fallbacks):
            return None
        if not self._deciding.acquire(blocking=False):
            return None
        try:
            return self._start(call, block=False)
        finally:
            self._deciding.release()

    def _start(self, call: _core.Call, *, block: bool) -> Predictor | None:
        """Loads the program, or queues it, or finds that it must wait for heat. Needs `_deciding`."""
        if self._predictor or self._state != "cold":
            return self._predictor
        source = call.build()
        if source.op_count == 0:
            self._state = "folded"
            return None
        if not self._key:
            self._recall(source)
        if self._state != "cold":
            return None
        if block:
            return self._load(source, build=True)
        partition = self._partition
        cached = self._session.cache.can_serve(self._key)
        partition.misses = 0 if cached else partition.misses + 1
        loads_quickly = cached and partition.has_room() and _loader_imported.is_set()
        if loads_quickly and (predictor := self._load(source, build=False)):
            return predictor
        eager = partition.has_room() and (cached or self._settings.compile_mode == "Background")
        if self._state == "cold" and (eager or self._heat >= self._hot_at):
            self._queue(source)
        return None

    def _recall(self, source: _core.Source) -> None:
        """Takes up what earlier sessions learnt about this program."""
        self._key = self._session.key_of(source)
        self._hot_at = COMPILE_SECONDS + COMPILE_SECONDS_PER_OP * source.op_count
        note = self._session.note_of(self._key)
        self._heat += note.get("heat", 0.0)
        if self._settings.verify and "verdict" in note:
            self._accept_verdict(note["verdict"], note["error"])
        failed_lately = 0 <= time.time() - note.get("failed_at", 0) < _RETRY_SECONDS
        if failed_lately and self._settings.compile_mode != "Blocking":
            self._give_up("failed", note["failure"])

    def _queue(self, source: _core.Source) -> None:
        def work() -> None:
            self._load(source, build=True)
            self._job = None

        self._cause, self._state = _COMPILING, "compiling"
        self._partition.active[self] = None
        self._job = Job(self._session, lambda: self._heat, work)
        try:
            scheduler.submit(self._job)
        except RuntimeError as error:  # a limit on threads, or Python is exiting
            self._job = None
            self._give_up("failed", f"compiling failed: {error}")

    def _load(self, source: _core.Source, *, build: bool) -> Predictor | None:
        start = time.perf_counter()
        try:
            return self._try_load(source, start, build=build)
        except Exception as error:  # whatever went wrong, the CPU back end can serve
            cause = f"compiling failed: {calls.describe(error)}"
            self._details = replace(self._details, compile_seconds=time.perf_counter() - start)
            self._give_up("failed", cause)
            if isinstance(error, CompileError):
                self._remember(failure=cause, failed_at=time.time())
            return None
        finally:
            self._session.tidy_cache()

    def _try_load(self, source: _core.Source, start: float, *, build: bool) -> Predictor | None:
        loader = _import_loader()(source, self._key, self._settings, self._session.cache)
        if loader.folded:
            self.unload("folded", "")
            return None
        loaded = loader.load(self._partition.family, build=build)
        if loaded is None:
            return None
        if not loaded.cached:
            self._session.note_compile()
        self._partition.family = loaded.family
        self._details = replace(
            self._details,
            compile_seconds=time.perf_counter() - start,
            cached=loaded.cached,
            package=loaded.package,
            compute_plan=loaded.compute_plan,
        )
        if loaded.compute_plan:
            # It was asked for, and Python's logging shows nothing below this level until it is set up.
            _log.warning("Compute plan of %s\n%s", loaded.description, loaded.compute_plan)
        self.last_used = next(_clock)
        self._partition.active[self] = None
        self._predictor, self._state = loaded.predictor, "loaded"
        if self._session.note_of(self._key).keys() & {"heat", "failed_at"}:
            self._remember(heat=0.0, failed_at=0)
        self._partition.unload_surplus()
        if self._closed:
            self.unload("cold", _COLD)
        return loaded.predictor

    # Serving a run

    def _run_without_program(self, call: _core.Call) -> bool:
        state, cause = self._state, self._cause
        start = time.perf_counter()
        call.run_on_cpu()
        seconds = time.perf_counter() - start
        if state == "folded":
            return self._count(seconds)
        if state in ("failed", "rejected"):
            return self._fall_back(cause)
        self._fallbacks[cause] += 1
        self._heat += seconds
        if self._key and self._state != "loaded":
            self._session.add_note(self._key, heat=self._heat)
        if self._state == "cold" and self._heat >= self._hot_at and self._deciding.acquire(blocking=False):
            try:
                self._start(call, block=False)
            finally:
                self._deciding.release()
        return False

    def _predict(self, predictor: Predictor, call: _core.Call) -> bool:
        start = time.perf_counter()
        staging = predictor.staging
        try:
            results = predictor.predict(call)
        except Exception as error:
            cause = calls.describe(error)
            if not isinstance(error, UnservableRunError):
                cause = f"predicting failed: {cause}"
                self._give_up("failed", cause)
            call.run_on_cpu()  # for a bad index, this raises the proper error
            return self._fall_back(cause)
        call.deliver(staging, results)
        seconds = time.perf_counter() - start
        suspect = staging.uses_fp16 and not comparison.all_finite(results)
        if suspect or not self._trusted:
            if not self._confirm(staging, call, suspect=suspect):
                return self._fall_back(self._cause)
            call.deliver(staging, results)
        return self._count(seconds)

    def _confirm(self, staging: _core.Staging, call: _core.Call, *, suspect: bool) -> bool:
        """Whether the delivered outputs stand. If not, they have been replaced by the CPU back end's."""
        inputs = call.inputs(staging)
        # Warm-up runs often feed zeros, which prove little: the first other input is compared too.
        blank = bool(inputs) and not any(array.any() for array in inputs)
        if blank and not suspect and self._details.verdict in ("passed", "inconclusive"):
            return True
        actual = call.outputs(staging)
        call.run_on_cpu()
        expected = call.outputs(staging)
        if suspect and comparison.overflowed(actual, expected):
            self._give_up("rejected", "fp16 gave NaN or infinity where fp32 does not; try Precision=Float32")
            return False
        if self._trusted:
            return True
        verdict, error = comparison.judge(
            actual, expected, inputs, lambda arrays: call.try_on_cpu(staging, arrays), fp16=staging.uses_fp16
        )
        if self._state == "rejected":  # meanwhile, by another thread's inputs
            return False
        self._accept_verdict(verdict, error, final=not blank)
        if verdict == "failed" or not blank:
            self._remember(verdict=verdict, error=error)
        return verdict != "failed"

    def _accept_verdict(self, verdict: Any, error: float, *, final: bool = True) -> None:
        self._details = replace(self._details, verdict=verdict, error=min(error, comparison.LARGEST_ERROR))
        difference = f"its first result differed from the CPU back end's by {error:.2g} of the largest output"
        if verdict == "failed":
            self._give_up("rejected", difference)
            return
        self._trusted = final
        if verdict == "inconclusive":
            self._session.warn_once(
                f"Checking a program on {self._settings.name} was inconclusive: {difference}, but rounding "
                "the inputs moves the CPU back end's result as much. The program stays in use."
            )

    # Keeping the record

    def _count(self, seconds: float) -> bool:
        self._runs += 1
        self._seconds += seconds
        return True

    def _remember(self, **fields: Any) -> None:
        self._session.add_note(self._key, **fields)
        self._session.save_notes()

    def _give_up(self, state: State, cause: str) -> None:
        self.unload(state, cause)
        self._details = replace(self._details, cause=cause)
        if self._settings.cpu_fallback:
            self._warn(cause)

    def _fall_back(self, cause: str) -> bool:
        if not self._settings.cpu_fallback:
            raise RuntimeError(f"CPUFallback=0, and {self._settings.name} cannot serve this run: {cause}.")
        self._fallbacks[cause] += 1
        self._warn(cause)
        return False

    def _warn(self, cause: str) -> None:
        self._session.warn_once(f"The CPU back end takes over from {self._settings.name}: {cause}.")
