"""Judges a node that has NaN or infinity among its operands, element by element.

Neither may spread to a result that does not read it. ONNX Runtime shows which results do: they change when
other numbers stand in.
"""

import numpy as np

from generated.growing import are_near

# The order of the arithmetic decides between infinity and NaN, and whether a factor of 0 counts as reading.
SUMS = {
    "Conv",
    "ConvTranspose",
    "DFT",
    "STFT",
    "Resize",
    "Upsample",
    "MatMulFpQ4",
    "MatMulNBits",
    "GatedDeltaNet",
    "LinearAttention",
    "LogSoftmax",
}
# ONNX Runtime loses a NaN in a clip or a maximum, or skips padding. The numbers are of the inputs that hold
# data. The others are weights, which every result reads.
LOSING_NAN = {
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
STAND_INS = (-3, 5, -1e4, 1e4)


def is_spoilt(x):
    return x.dtype.kind == "f" and not np.isfinite(x).all()


def with_number(operands, number):
    return operands | {
        name: np.where(np.isfinite(x), x, x.dtype.type(number))
        for name, x in operands.items()
        if is_spoilt(x)
    }


def explained(node, operands, reference, results, tolerance):
    """For each result on the provider, where it is right. `reference` is the node on ONNX Runtime."""
    data = LOSING_NAN.get(node.op_type, LOSING_NAN.get(f"{node.domain}.{node.op_type}"))
    spoilt = {i for i, name in enumerate(node.input) if name and is_spoilt(operands[name])}
    if not spoilt or (data is None and node.op_type not in SUMS):
        return [False] * len(results)

    def places(actual, expected, clean, *others):
        if actual.shape != expected.shape:
            return False
        is_read = np.any([each != clean for each in others], 0)
        is_right = ~np.isfinite(actual) & ~np.isfinite(expected)
        is_right |= ~is_read & are_near(actual, clean, tolerance)
        if data is not None:
            is_right |= np.isnan(actual) & (is_read | (expected != clean) | bool(spoilt - set(data)))
        return is_right

    feeds = [operands, *(with_number(operands, number) for number in STAND_INS)]
    return list(map(places, results, *(reference.run(None, each) for each in feeds)))
