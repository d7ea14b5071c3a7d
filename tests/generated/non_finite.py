"""Judges a node that has NaN or infinity among its operands, element by element.

Neither may spread to a result that does not read it. ONNX Runtime shows which results do: they change when
other numbers stand in.
"""

import re

import numpy as np

from generated.growing import are_near, scale_of

# The order of the arithmetic decides between infinity and NaN, and whether a factor of 0 counts as reading.
# So it does in the operators of other domains, which have no definition to the last step.
SUMS = {
    "Conv",
    "ConvTranspose",
    "DFT",
    "STFT",
    "Resize",
    "LinearAttention",
    "LogSoftmax",
}
# ONNX Runtime loses a NaN in a clip or a maximum, or skips padding. The numbers are of the inputs that hold
# data. The others are weights, which every result reads.
LOSING_NAN = {
    "Attention": range(3),
    "AttnLSTM": [0, 10],
    "CausalConvWithState": [0, 3],
    "com.microsoft.nchwc.Conv": [0, 3],
    "GroupQueryAttention": range(5),
    "MoE": [0],
    "QMoE": [0],
    "ScatterElements": [0, 2],
    "ScatterND": [0, 2],
    "WordConvEmbedding": [],
    **{name: [0] for name in ("GRU", "LSTM", "RNN")},
}
# The order of a sum also decides whether it overflows on the way, if a term is nearly the largest float.
MAY_OVERFLOW = re.compile(
    "Conv|MatMul|Gemm|Einsum|Pool|Reduce|CumSum|Norm|Resize|Upsample|GridSample|FT|CDist|MoE"
)
HUGE = 1e37
STAND_INS = (-3, 5, -1e4, 1e4)


def is_spoilt(x):
    return x.dtype.kind == "f" and not np.isfinite(x).all()


def are_huge(x):
    return np.isfinite(x) & (np.abs(x) > np.float64(HUGE))


def reading(operands, reference, marks):
    """For each result, its value with ordinary numbers in the marked places, and where it reads those."""
    runs = [
        reference.run(
            None,
            operands
            | {
                name: np.where(mark, operands[name].dtype.type(number), operands[name])
                for name, mark in marks.items()
            },
        )
        for number in STAND_INS
    ]
    return [
        (clean, np.any([each != clean for each in others], 0)) for clean, *others in zip(*runs, strict=True)
    ]


def by_non_finite_operands(node, operands, reference, results, tolerance, mark):
    """For each result on the provider, where it is right. `reference` is the node on ONNX Runtime."""
    marks = {name: mark(x) for name, x in operands.items() if is_spoilt(x) and mark(x).any()}
    data = LOSING_NAN.get(node.op_type, LOSING_NAN.get(f"{node.domain}.{node.op_type}"))
    if not marks or not (data is not None or node.op_type in SUMS or node.domain):
        return None
    in_weights = data is not None and any(name in marks for i, name in enumerate(node.input) if i not in data)
    has_nan = any(np.isnan(operands[name]).any() for name in marks)
    may_give_nan = data is not None or has_nan

    def places(actual, expected, dependence):
        clean, is_read = dependence
        if actual.shape != expected.shape:
            return False
        is_right = ~np.isfinite(actual) & ~np.isfinite(expected)
        is_right |= ~is_read & are_near(actual, clean, tolerance)
        if node.op_type == "GroupQueryAttention" and not has_nan:
            # For scores of -inf, ONNX Runtime's kernels give either.
            is_right |= np.isnan(expected) & (actual == 0)
        is_in_changed_row = np.atleast_1d(expected != clean).any(-1, keepdims=True) & (data is not None)
        return is_right | (np.isnan(actual) & may_give_nan & (is_read | is_in_changed_row | in_weights))

    return map(places, results, reference.run(None, operands), reading(operands, reference, marks))


def by_limit(node, operands, reference, results, tolerance):
    """Where the result settles as a number grows, that is right for infinity too."""
    if not node.domain or not any(x.dtype == np.float32 and np.isinf(x).any() for x in operands.values()):
        return None

    def bounded(size):
        finite = {name: np.clip(x, -size, size) for name, x in operands.items() if x.dtype == np.float32}
        return reference.run(None, operands | finite)

    return [
        actual.shape == far.shape and (far == farther) & are_near(actual, far, tolerance / scale_of(far))
        for actual, far, farther in zip(results, bounded(1e8), bounded(1e12), strict=True)
    ]


def by_overflow(node, operands, reference, results):
    marks = {name: are_huge(x) for name, x in operands.items() if x.dtype.kind == "f" and are_huge(x).any()}
    if not marks or not MAY_OVERFLOW.search(node.op_type):
        return None
    return [
        is_read & ~(np.isfinite(actual) & np.isfinite(expected))
        for actual, expected, (_, is_read) in zip(
            results, reference.run(None, operands), reading(operands, reference, marks), strict=True
        )
    ]
