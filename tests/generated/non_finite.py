"""Judges a node that has NaN or infinity among its operands, element by element.

Neither may spread to a result that does not read it. ONNX Runtime shows which results do: they change when
other numbers stand in.
"""

import numpy as np

from generated.growing import scale_of

# The order of the arithmetic decides between infinity and NaN, and whether a factor of 0 counts as reading.
SUMS_OF_PRODUCTS = {"Conv", "ConvTranspose", "DFT", "MatMulFpQ4", "MatMulNBits", "Resize", "STFT", "Upsample"}
# ONNX Runtime loses a NaN in the clip or the maximum within these.
LOSING_NAN = {"AttnLSTM", "GRU", "LSTM", "MoE", "QMoE", "RNN", "WordConvEmbedding"}
STAND_INS = (-3, 5, -1e4, 1e4)


def is_spoilt(x):
    return x.dtype.kind == "f" and not np.isfinite(x).all()


def with_number(operands, number):
    return operands | {
        name: np.where(np.isfinite(x), x, x.dtype.type(number))
        for name, x in operands.items()
        if is_spoilt(x)
    }


def is_explained(node, operands, reference, results, tolerance):
    """`reference` is the node on ONNX Runtime, and `results` are the provider's."""
    if node.op_type not in SUMS_OF_PRODUCTS | LOSING_NAN or not any(map(is_spoilt, operands.values())):
        return False

    def agrees(actual, expected, clean, *others):
        def near(a, b):
            return np.isclose(a, b, rtol=0, atol=tolerance * scale_of(clean), equal_nan=True)

        if actual.shape != expected.shape:
            return False
        is_read = np.any([each != clean for each in others], 0)
        if node.op_type in LOSING_NAN:
            return (near(actual, expected) | (is_read & np.isnan(actual))).all()
        are_spoilt = ~np.isfinite(actual) & ~np.isfinite(expected)
        return (near(actual, expected) | are_spoilt | (~is_read & near(actual, clean))).all()

    feeds = [operands, *(with_number(operands, number) for number in STAND_INS)]
    return all(map(agrees, results, *(reference.run(None, each) for each in feeds)))
