"""Tries the options that can matter on this machine, and picks the fastest that stays accurate."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnxruntime as ort

from onnxruntime_ep_coreml.cli.inputs.workload import UNAIDED, backend_of, why_unavailable
from onnxruntime_ep_coreml.cli.measure.agreement import Reference, default_tolerance
from onnxruntime_ep_coreml.cli.measure.timing import Stopwatch
from onnxruntime_ep_coreml.cli.terminal import one_line
from onnxruntime_ep_coreml.coreml.settings import default_target, has_core_ml

Options = dict[str, str]

_MARGIN = 1.03  # a later, less usual choice must win by more than the noise
_HINTS = {"SpecializationStrategy": "FastPrediction", "AllowLowPrecisionAccumulationOnGPU": "1"}


@dataclass(frozen=True)
class Trial:
    options: Options
    median: float | None  # in seconds
    speedup: float | None  # over ONNX Runtime's CPU provider, timed beside it
    error: float | None
    dropped: str | None  # why it cannot be chosen


def _candidates(given: Options) -> Iterator[Options]:
    """An option that was given is not varied."""
    choices: list[Options] = [{}]
    named = given.get("Backend", "Auto")
    if named == "Simulator":
        choices.append({"Precision": "Float16"})
    elif backend_of(given) == "CoreML":
        choices += [{"MLComputeUnits": units} for units in ("CPUOnly", "CPUAndGPU")]
        choices.append({"Precision": "Float16"})
        for units in ("CPUOnly", "CPUAndGPU", "CPUAndNeuralEngine"):
            choices.append({"Precision": "Float16", "MLComputeUnits": units})
    if named in ("Auto", "CPU"):
        cpu = {"Backend": "CPU"} if has_core_ml() else {}
        choices += [cpu, cpu | {"Precision": "BFloat16"}, {"Backend": "XNNPACK"}]
    fixed = {key: value for key, value in given.items() if (key, value) != ("Backend", "Auto")}
    seen = []
    for options in (choice | fixed for choice in choices):
        if options not in seen and not why_unavailable(options):
            seen.append(options)
            yield options


def best_of(trials: list[Trial]) -> Trial | None:
    best = None
    for trial in trials:
        if not trial.dropped and (not best or (trial.speedup or 0) > (best.speedup or 0) * _MARGIN):
            best = trial
    return best


def _hints_for(options: Options) -> Iterator[Options]:
    if backend_of(options) != "CoreML" or default_target() == "macOS14":
        return
    uses_gpu = options.get("MLComputeUnits", "ALL") in ("ALL", "CPUAndGPU")
    for key, value in _HINTS.items():
        if key not in options and (uses_gpu or not key.endswith("GPU")):
            yield {key: value}


@dataclass(frozen=True)
class Tuner:
    stopwatch: Stopwatch
    baseline: ort.InferenceSession
    reference: Reference
    tolerance: float | None
    show: Callable[[str], None]

    def _try(self, options: Options) -> Trial:
        self.show(f"Trying {options or 'the defaults'}")
        workload = self.stopwatch.workload
        limit = default_tolerance(workload.model, options) if self.tolerance is None else self.tolerance
        try:
            session = self.stopwatch.open(UNAIDED | options)
            agreement = self.reference.judge(workload.run(session), limit)
        except Exception as error:  # another choice may still work
            return Trial(options, None, None, None, one_line(str(error)))
        if agreement.verdict == "failed":
            return Trial(options, None, None, agreement.error, f"its error is over {limit:g}")
        if agreement.verdict == "inconclusive" and options.get("Precision") in ("Float16", "BFloat16"):
            return Trial(options, None, None, agreement.error, "its accuracy cannot be checked")
        ours, theirs = self.stopwatch.race(session, self.baseline)
        return Trial(options, ours.median, theirs.median / ours.median, agreement.error, None)

    def tune(self, given: Options) -> list[Trial]:
        trials = [self._try(options) for options in _candidates(given)]
        on_core_ml = [trial for trial in trials if backend_of(trial.options) == "CoreML"]
        if best := best_of(on_core_ml):
            for hint in _hints_for(best.options):
                trials.append(self._try(best.options | hint))
                best = best_of([best, trials[-1]]) or best
        return trials
