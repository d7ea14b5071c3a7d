"""Sends each run to a Core ML program or to the CPU back end. bindings/accelerator.cc calls these objects."""

from __future__ import annotations

import json
import time
from dataclasses import asdict

from onnxruntime_ep_coreml import _core
from onnxruntime_ep_coreml.coreml import comparison
from onnxruntime_ep_coreml.coreml.device import calls
from onnxruntime_ep_coreml.coreml.serving.context import Context
from onnxruntime_ep_coreml.coreml.serving.policy import Policy
from onnxruntime_ep_coreml.coreml.serving.predictor import Predictor, UnservableRunError
from onnxruntime_ep_coreml.coreml.serving.program import Program

_FORKED = "Core ML cannot be used in a forked process; start workers with spawn"


class Session(Context):
    def add_partition(self) -> Partition:
        return Partition(self)


class Partition:
    def __init__(self, context: Context) -> None:
        self._context, self._policy = context, Policy(context)

    def add_shape(self) -> Shape:
        return Shape(self._context, self._policy)

    def close(self) -> None:
        """Its shapes have closed their programs."""


class Shape:
    """A partition with one set of input shapes."""

    def __init__(self, context: Context, policy: Policy) -> None:
        self._context, self._policy, self._program = context, policy, Program(context)

    def prepare(self, call: _core.Call) -> bool:
        """A failure is raised by the first run. Raised here, it would make ONNX Runtime drop the provider."""
        if not self._context.is_forked():
            self._policy.prepare(self._program, call.build)
        self._context.raise_warnings()
        return self._program.predictor is not None

    def run(self, call: _core.Call) -> bool:
        """Writes the outputs, and returns False if that was a fallback to the CPU back end."""
        program = self._program
        if self._context.is_forked():
            call.run_on_cpu()
            served = self._fall_back(program, _FORKED)
        elif predictor := self._policy.obtain(program, call.build):
            served = self._predict(program, predictor, call)
        else:
            served = self._run_on_cpu(program, call)
        self._context.raise_warnings()
        return served

    def status(self) -> str:
        return json.dumps(asdict(self._program.status()))

    def close(self) -> None:
        self._policy.forget(self._program)

    def _run_on_cpu(self, program: Program, call: _core.Call) -> bool:
        state, cause = program.state, program.cause
        start = time.perf_counter()
        call.run_on_cpu()
        seconds = time.perf_counter() - start
        if state == "folded":
            return _count(program, seconds)
        if state in ("failed", "rejected"):
            return self._fall_back(program, cause)
        program.fallbacks[cause] += 1
        self._policy.warm(program, call.build, seconds)
        return False

    def _predict(self, program: Program, predictor: Predictor, call: _core.Call) -> bool:
        start, staging = time.perf_counter(), predictor.staging
        try:
            results = predictor.predict(call)
        except Exception as error:
            cause = calls.describe(error)
            if not isinstance(error, UnservableRunError):
                cause = f"predicting failed: {cause}"
                program.give_up("failed", cause)
            call.run_on_cpu()  # for a bad index, this raises the proper error
            return self._fall_back(program, cause)
        call.deliver(staging, results)
        seconds = time.perf_counter() - start
        suspect = staging.uses_fp16 and not comparison.all_finite(results)
        if suspect or not program.verification.trusted:
            if rejection := program.verification.check(staging, call, suspect=suspect):
                program.give_up("rejected", rejection)
                return self._fall_back(program, rejection)
            call.deliver(staging, results)
        return _count(program, seconds)

    def _fall_back(self, program: Program, cause: str) -> bool:
        settings = self._context.settings
        if not settings.cpu_fallback:
            raise RuntimeError(f"CPUFallback=0, and {settings.name} cannot serve this run: {cause}.")
        program.fallbacks[cause] += 1
        self._context.warn_of_fallback(cause)
        return False


def _count(program: Program, seconds: float) -> bool:
    program.runs += 1
    program.seconds += seconds
    return True
