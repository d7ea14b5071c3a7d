"""Seeded integers and scales for quantised models."""

import ml_dtypes
import numpy as np


def integers(dtype, *shape, seed=0, bits=8):
    """Values over the type's range, or with fewer `bits` around its middle.

    ONNX Runtime's products saturate on CPUs without VNNI unless the weights have 7 bits.
    """
    limits = ml_dtypes.iinfo(dtype)
    middle, half = (limits.min + limits.max + 1) // 2, 2 ** (min(bits, limits.bits) - 1)
    random = np.random.default_rng([seed, *shape])
    return np.asarray(random.integers(middle - half, middle + half, shape)).astype(dtype)


def scales(*shape, around=0.02, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(0.5, 1.5, shape) * around, np.float32)


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)
