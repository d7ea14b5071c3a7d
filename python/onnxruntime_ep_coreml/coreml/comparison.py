"""Compares Core ML's results with the CPU back end's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_coreml.coreml.status import Verdict

Arrays = list[NDArray[Any]]

LARGEST_ERROR = 1e30  # stands for infinity, which JSON lacks

_TRIALS = 3
# A device rounds after every op and we only at the inputs, so they move by several steps of the precision,
# and moving half as far as the device counts as moving as much.
_STEPS = 4
_SHARE = 0.5


def tolerance(fp16: bool) -> float:
    return 5e-2 if fp16 else 1e-3


def distance(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """The largest error relative to the largest value; for integers and bools, the share that differs."""
    if expected.size == 0:
        return 0.0
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected))
    finite = np.isfinite(expected)
    if not np.isfinite(actual[finite]).all():
        return float("inf")
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return float("inf")
    wanted = expected[finite].astype(np.float64)
    scale = np.abs(wanted).max(initial=0.0) or 1.0
    return float(np.abs(actual[finite] - wanted).max(initial=0.0) / scale)


def all_finite(arrays: Sequence[NDArray[Any]]) -> bool:
    return all(array.dtype.kind != "f" or np.isfinite(array).all() for array in arrays)


def overflowed(actual: Arrays, expected: Arrays) -> bool:
    """Whether `actual` has a NaN or an infinity where `expected` has a number."""
    return any((~np.isfinite(a) & np.isfinite(e)).any() for a, e in zip(actual, expected, strict=True))


def judge(
    actual: Arrays, expected: Arrays, inputs: Arrays, run_on_cpu: Callable[[Arrays], Arrays], *, fp16: bool
) -> tuple[Verdict, float]:
    """Gives the verdict and the error. A miss is inconclusive if rounding the inputs does as much."""
    errors = np.array([distance(a, e) for a, e in zip(actual, expected, strict=True)])
    error, missed = float(errors.max(initial=0.0)), errors > tolerance(fp16)
    if not missed.any():
        return "passed", error
    if np.isfinite(error) and any(array.dtype.kind == "f" for array in inputs):
        step = _STEPS * float(np.finfo(np.float16 if fp16 else np.float32).eps)
        random, moved = np.random.default_rng(0), np.zeros_like(errors)
        for _ in range(_TRIALS):
            try:
                outputs = run_on_cpu([_perturbed(array, step, random) for array in inputs])
            except RuntimeError:  # such as an index, computed from a float, that is now out of range
                continue
            distances = np.array([distance(a, e) for a, e in zip(outputs, expected, strict=True)])
            moved = np.maximum(moved, np.where(np.isfinite(distances), distances, 0.0))
            if (moved[missed] >= _SHARE * errors[missed]).all():
                return "inconclusive", error
    return "failed", error


def _perturbed(array: NDArray[Any], step: float, random: np.random.Generator) -> NDArray[Any]:
    if array.dtype.kind != "f":
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        moved = np.asarray(array * (1 + random.uniform(-step, step, array.shape)), array.dtype)
    return np.where(np.isfinite(moved), moved, array)
