"""A second opinion on one node, for where ONNX Runtime's own result is rounded coarsely or means nothing.

A masked element is one that has no right value.
"""

import copy

import numpy as np
import scipy.special
from onnx import helper

from generated.growing import ROUNDING, TOLERANCE, OneNode, model_of
from generated.non_finite import is_spoilt
from harness.float64 import run_in_float64


def attributes_of(node):
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def in_float64(node, operands):
    outputs = list(map(helper.make_empty_tensor_value_info, node.output))
    return run_in_float64(model_of([node], [], outputs, operands), {})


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


def in_four_bits(node, operands):
    """ONNX Runtime rounds activations to int8 for 2-bit weights, but not for the same weights in 4 bits."""
    attributes = attributes_of(node)
    if attributes.get("expert_weight_bits") != 2 or attributes.get("weights_prepacked", 0) > 0:
        return node, operands
    node, operands = copy.deepcopy(node), dict(operands)
    next(each for each in node.attribute if each.name == "expert_weight_bits").i = 4
    for name in {node.input[2], node.input[5]}:
        packed = operands[name]
        codes = (packed[..., None] >> np.uint8([0, 2, 4, 6]) & 3) + (8 - 2)  # the zero points differ
        operands[name] = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(*packed.shape[:-1], -1)
    return node, operands


def group_router(node, operands):
    """By its schema. ONNX Runtime's sigmoid is 0 below about -18, and the logarithm shows that."""
    attributes = attributes_of(node)
    logits, bias = (np.float64(operands[name]) for name in node.input)
    scores = scipy.special.expit(logits.reshape(-1, logits.shape[-1]))
    groups = (scores + bias).reshape(len(scores), attributes["n_group"], -1)

    def best(x, count):
        """Which they are, and whether rounding or a NaN could decide that. Equal ones go by their order."""
        gaps = np.abs(np.diff(np.sort(x)))
        is_unsure = ((gaps > 0) & (gaps < ROUNDING[np.float32])).any(-1) | np.isnan(x).any(-1)
        return np.argsort(np.argsort(-x, stable=True)) < count, is_unsure

    sums = np.sort(groups)[..., -attributes["group_topk"] :].sum(-1)
    in_group, unsure_of_groups = best(sums, attributes["topk_group"])
    candidates = np.where(in_group[..., None], groups, -np.inf).reshape(scores.shape)
    chosen, unsure = best(candidates, attributes["top_k"])
    logs = np.log(np.maximum(scores, 1e-20))
    routed = np.where(chosen & (candidates > -np.inf), logs, attributes["router_sentinel"])
    return [masked(routed, (unsure | unsure_of_groups)[:, None])]


def experts(node, operands):
    """A token that is not finite has no right experts, and ONNX Runtime's activations can lose its NaN."""
    x, scores = (operands[name] for name in node.input[:2])
    if node.op_type == "QMoE":
        node, operands = in_four_bits(node, operands)
    (y,) = OneNode(node, operands).run(None, operands)
    is_finite = np.isfinite(x).all(-1) & np.isfinite(scores).all(-1).reshape(x.shape[:-1])
    return [masked(y, ~is_finite[..., None])]


def transposed_convolution(node, operands):
    x, weight, pads, *bias = node.input
    attributes = attributes_of(node) | {"pads": operands[pads].tolist()}
    return in_float64(
        helper.make_node("ConvTranspose", [x, weight, *bias], node.output, **attributes), operands
    )


def word_embedding(node, operands):
    """ONNX Runtime leaves the result unwritten for a row that does not start with a character."""
    (y,) = OneNode(node, operands).run(None, operands)
    return [masked(y, operands[node.input[0]][:, :1] <= 0)]


def scaled_product(node, operands):
    """ONNX Runtime applies the weight's scale to the bias too, if that is a matrix such as [1, 1]."""
    position = 6 if node.op_type == "MatMulIntegerToFloat" else 4
    if not (bias := "".join(node.input[position:])):
        return None
    node = helper.make_node(node.op_type, node.input[:position], node.output, domain=node.domain)
    others = {name: operands[name] for name in node.input if name}
    return [OneNode(node, others).run(None, others)[0] + operands[bias]]


def dynamic_quantization(node, operands):
    """A NaN is no part of the range. Whether it is in ONNX Runtime depends on its place."""
    ((name, x),) = operands.items()
    y, *parameters = OneNode(node, operands).run(None, {name: np.where(np.isnan(x), x.dtype.type(0), x)})
    return [masked(y, np.isnan(x)), *parameters]


def dynamic_product(node, operands):
    x = operands[node.input[0]]
    clean = operands | {node.input[0]: np.where(np.isnan(x), x.dtype.type(0), x)}
    (y,) = OneNode(node, clean).run(None, clean)
    return [masked(y, np.isnan(x).any(-1, keepdims=True))]


def cast(node, operands):
    """No integer is right for NaN or infinity."""
    (x,), (y,) = operands.values(), in_float64(node, operands)
    return [masked(y, ~np.isfinite(x) & (y.dtype.kind in "iu"))]


def max_pool(node, operands):
    """The first NaN wins, as in PyTorch. Whether ONNX Runtime passes one on depends on its place.

    Some of its kernels also start from the lowest finite float, and so never give -inf.
    """
    ((name, x),) = operands.items()
    pool, is_nan = OneNode(node, operands), np.isnan(x)
    maxima = pool.run(None, {name: np.where(is_nan, -np.inf, x).astype(x.dtype)})
    (above,), (seen,) = (pool.run(None, {name: each.astype(x.dtype)})[:1] for each in (x > -np.inf, ~is_nan))
    maxima[0][(seen == 1) & (above == 0)] = -np.inf
    marks = pool.run(None, {name: is_nan.astype(x.dtype)})
    return [np.where(marks[0] == 1, a, b) for a, b in zip([np.nan, *marks[1:]], maxima, strict=True)]


# ONNX's evaluator lacks the operators of other domains, and takes NaN for something else in these.
CONTRIB = {
    "ConvTransposeWithDynamicPads": transposed_convolution,
    "Inverse": inverse,
    "DynamicQuantizeMatMul": scaled_product,
    "MatMulIntegerToFloat": scaled_product,
    "MoE": experts,
    "MoEGroupRouter": group_router,
    "QMoE": experts,
    "WordConvEmbedding": word_embedding,
}
WITH_NAN = {
    "Cast": cast,
    "DynamicQuantizeLinear": dynamic_quantization,
    "DynamicQuantizeMatMul": dynamic_product,
    "GlobalMaxPool": max_pool,
    "MaxPool": max_pool,
}


def truth_of(node, operands):
    """The node's results, or None."""
    compute = CONTRIB.get(node.op_type) if node.domain else in_float64
    if node.op_type in WITH_NAN and is_spoilt(operands[node.input[0]]):
        compute = WITH_NAN[node.op_type]
    with np.errstate(all="ignore"):
        return compute(node, operands) if compute else None
