"""A second opinion on one node, for where ONNX Runtime's own result is rounded coarsely or means nothing.

A masked element is one that has no right value.
"""

import copy

import numpy as np
import scipy.special
from onnx import helper

from generated.growing import ROUNDING, TOLERANCE, OneNode
from harness.float64 import run_in_float64


def masked(array, where):
    return np.ma.array(array, mask=np.broadcast_to(where, array.shape))


def inverse(node, operands):
    """A matrix whose condition makes one rounding exceed the tolerance is as good as singular."""
    x = np.float64(operands[node.input[0]])
    identity, finite = np.eye(x.shape[-1]), np.isfinite(x).all((-2, -1), keepdims=True)
    condition = np.linalg.cond(np.where(finite, x, 0))[..., None, None]
    regular = condition < TOLERANCE[np.float32] / ROUNDING[np.float32]
    inverses = np.linalg.inv(np.where(regular, x, identity))
    return [masked(inverses, ~regular)]


def quantized_experts(node, operands):
    """ONNX Runtime rounds activations to int8 for 2-bit weights, but not for the same weights in 4 bits."""
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if attributes.get("expert_weight_bits") != 2 or attributes.get("weights_prepacked", 0) > 0:
        return None
    node, operands = copy.deepcopy(node), dict(operands)
    next(each for each in node.attribute if each.name == "expert_weight_bits").i = 4
    for name in {node.input[2], node.input[5]}:
        packed = operands[name]
        codes = (packed[..., None] >> np.uint8([0, 2, 4, 6]) & 3) + (8 - 2)  # the zero points differ
        operands[name] = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(*packed.shape[:-1], -1)
    return OneNode(node, operands).run(None, operands)


def group_router(node, operands):
    """Rounding decides between two scores of a token that differ only in their last bits."""
    (routed,) = OneNode(node, operands).run(None, operands)
    logits, bias = (np.float64(operands[name]) for name in node.input)
    gaps = np.diff(np.sort(scipy.special.expit(logits.reshape(routed.shape)) + bias))
    is_close = ((gaps > 0) & (gaps < ROUNDING[np.float32])).any(-1, keepdims=True)
    return [masked(routed, is_close)]


def word_embedding(node, operands):
    """ONNX Runtime leaves the result unwritten for a row that does not start with a character."""
    (y,) = OneNode(node, operands).run(None, operands)
    return [masked(y, operands[node.input[0]][:, :1] <= 0)]


def max_pool(node, operands):
    """The first NaN wins, as in PyTorch. Whether ONNX Runtime passes one on depends on its place."""
    ((name, x),) = operands.items()
    pool, is_nan = OneNode(node, operands), np.isnan(x)
    maxima = pool.run(None, {name: np.where(is_nan, -np.inf, x).astype(x.dtype)})
    marks = pool.run(None, {name: is_nan.astype(x.dtype)})
    return [np.where(marks[0] == 1, a, b) for a, b in zip([np.nan, *marks[1:]], maxima, strict=True)]


# ONNX's evaluator lacks the operators of other domains.
CONTRIB = {
    "Inverse": inverse,
    "MoEGroupRouter": group_router,
    "QMoE": quantized_experts,
    "WordConvEmbedding": word_embedding,
}


def truth_of(node, model, operands):
    """The results of `model`, which has only the node, or None."""
    if node.op_type in ("MaxPool", "GlobalMaxPool") and np.isnan(operands[node.input[0]]).any():
        return max_pool(node, operands)
    if not node.domain:
        return run_in_float64(model, operands)
    return CONTRIB[node.op_type](node, operands) if node.op_type in CONTRIB else None
