"""Decides whether the provider's outputs agree with those of ONNX Runtime's CPU provider."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx

from ..coreml import checks
from ..coreml.settings import wants_fp16
from .input_files import Array
from .model_file import ModelFile
from .workload import Workload, backend_of, open_session, session_settings

Verdict = Literal["passed", "inconclusive", "failed"]

# A miss proves nothing if ONNX Runtime differs from itself by this share of it.
_SHARE = 0.5


@dataclass(frozen=True)
class OutputError:
    name: str
    error: float  # relative to the largest value; for integers, the share that differs
    cosine: float | None


@dataclass(frozen=True)
class Agreement:
    verdict: Verdict
    error: float
    tolerance: float
    outputs: list[OutputError]
    reference_spread: float | None = None  # between two runs of ONNX Runtime; measured after a miss

    def __str__(self) -> str:
        amount = f"by {self.error:.1e} of the largest value (tolerance {self.tolerance:g})"
        if self.verdict == "passed":
            return f"The outputs agree with ONNX Runtime's: they differ {amount}."
        if not math.isfinite(self.error):
            amount = "in shape, or in where they are finite"
        if self.verdict == "failed":
            return f"The outputs differ from ONNX Runtime's {amount}."
        return (
            f"Inconclusive: the outputs differ {amount}, but so do two runs of ONNX Runtime, with and "
            "without its optimisations. The model is random, or amplifies rounding."
        )


def _arrays(value: Any) -> Iterator[Array]:
    """The tensors in a sequence or map."""
    if isinstance(value, dict):
        yield from (np.array(list(value)), np.array(list(value.values())))
    elif isinstance(value, list):
        for item in value:
            yield from _arrays(item)
    elif value is not None:
        yield np.asarray(value)


def _types(value: Any) -> list[tuple[np.dtype[Any], tuple[int, ...]]]:
    return [(each.dtype, each.shape) for each in _arrays(value)]


def error_of(actual: Any, expected: Any) -> float:
    if _types(actual) != _types(expected):
        return math.inf
    return max(map(checks.distance, _arrays(actual), _arrays(expected)), default=0.0)


def _cosine(actual: Any, expected: Any) -> float | None:
    if not isinstance(expected, np.ndarray) or expected.dtype.kind != "f" or actual.shape != expected.shape:
        return None
    finite = np.isfinite(expected)
    ours, theirs = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
    norms = float(np.linalg.norm(ours) * np.linalg.norm(theirs))
    return float(ours @ theirs / norms) if 0 < norms < math.inf else None


def default_tolerance(model: ModelFile, options: Mapping[str, str]) -> float:
    graph = model.proto.graph
    types = {tensor.data_type for tensor in graph.initializer}
    types |= {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    lowered = wants_fp16(options) and backend_of(options) in ("CoreML", "Simulator")
    return checks.tolerance(
        lowered or options.get("Precision") == "BFloat16" or onnx.TensorProto.FLOAT16 in types
    )


class Reference:
    """ONNX Runtime's outputs for the graph as it was written."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        session = open_session(workload.model.path, None, session_settings(optimise=False))
        self._names = [output.name for output in session.get_outputs()]
        self._expected = workload.run_reference(session)
        self._spreads: list[float] | None = None

    def has_shapes_of(self, actual: Sequence[Any]) -> bool:
        return _types(list(actual)) == _types(list(self._expected))

    def judge(self, actual: Sequence[Any], tolerance: float) -> Agreement:
        outputs = [
            OutputError(name, error_of(ours, theirs), _cosine(ours, theirs))
            for name, ours, theirs in zip(self._names, actual, self._expected, strict=True)
        ]
        error = max((output.error for output in outputs), default=0.0)
        if error <= tolerance:
            return Agreement("passed", error, tolerance, outputs)
        spreads = self._measure_spreads()
        excused = all(
            output.error <= tolerance or spread >= _SHARE * output.error
            for output, spread in zip(outputs, spreads, strict=True)
        )
        return Agreement("inconclusive" if excused else "failed", error, tolerance, outputs, max(spreads))

    def _measure_spreads(self) -> list[float]:
        if self._spreads is None:
            session = open_session(self._workload.model.path, None, session_settings())
            self._workload.run(session)  # every session's first run draws the same noise
            self._spreads = list(map(error_of, self._workload.run(session), self._expected))
        return self._spreads
