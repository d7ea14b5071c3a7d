"""How far a model's outputs may lie from those of ONNX Runtime's CPU provider."""

from collections.abc import Sequence

import numpy as np

from benchmarks.zoo.inputs import Array, power_spectra


def largest_error(got: Array, want: Array) -> float:
    """The largest difference, relative to the largest output."""
    return float(np.abs(got - want).max(initial=0) / np.abs(want).max(initial=np.finfo(np.float32).tiny))


def rms_error(got: Array, want: Array) -> float:
    """For dynamic quantisation, where a last-bit difference can move a value to the next integer."""
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def spectral_error(got: Array, want: Array) -> float:
    """The mean distance in decibels between spectra, down to 60 dB below the peak. It ignores phase."""
    ours, theirs = (power_spectra(wave, 1024, 256) for wave in (got, want))
    floor = theirs.max() * 1e-6
    return float(np.abs(10 * np.log10((ours + floor) / (theirs + floor))).mean())


def require_same_layout(got: Sequence[Array], want: Sequence[Array]) -> None:
    ours, theirs = ([f"{array.dtype}{list(array.shape)}" for array in arrays] for arrays in (got, want))
    if ours != theirs:
        raise AssertionError(f"The outputs are {ours}, but ONNX Runtime's are {theirs}.")
