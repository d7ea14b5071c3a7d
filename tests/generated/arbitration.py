"""Judges a graph on which the provider and ONNX Runtime disagree.

Both can be right. A last-bit difference at a tie changes a comparison or a quantised integer, and ONNX
Runtime can overflow where the true result is finite. So the graph runs again with every value as an output,
and each node is judged on the operands that the provider gave it. An error can be right too, since ONNX
Runtime does not check every shape, and then returns memory that it never wrote.
"""

import re

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from generated.growing import OneNode, are_near, declare, is_near, model_of
from generated.non_finite import by_limit, by_non_finite_operands, by_overflow
from generated.truths import truth_of
from generated.variations import reads_of
from harness import open_reference, session_options
from harness.float64 import run_in_float64


def trace(case, open_model):
    """Every value of the graph by name, as the provider computes it."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.graph.ClearField("output")
    model.graph.output.extend(declare(each.name, each.array, None) for each in case.results)
    # fp16 may stay in fp32 between nodes, so the next node can read another number than the output shows.
    for name in (each.name for each in case.results if each.dtype is np.float16):
        model.graph.node.append(helper.make_node("Cast", [name], [f"{name}/wide"], to=onnx.TensorProto.FLOAT))
        model.graph.output.append(helper.make_empty_tensor_value_info(f"{name}/wide"))
    computed = open_model(model).run(None, case.feeds)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return (
        constants | case.feeds | {each.name: x for each, x in zip(model.graph.output, computed, strict=True)}
    )


def agreement(actual, expected, tolerance):
    """Element by element."""
    if actual.shape != expected.shape:
        return False
    with np.errstate(all="ignore"):
        numbers = np.ma.filled(expected, 0).astype(actual.dtype)
        return np.ma.getmaskarray(expected) | are_near(actual, numbers, tolerance)


def opinions(node, operands, results, allowed):
    """Each says, for each result, where it is right."""
    reference = OneNode(node, operands)
    yield map(agreement, results, reference.run(None, operands), allowed)
    for mark in (lambda x: ~np.isfinite(x), np.isnan):  # the second leaves a mask its -inf
        yield by_non_finite_operands(node, operands, reference, results, max(allowed), mark)
    yield by_limit(node, operands, reference, results, max(allowed))
    yield by_overflow(node, operands, reference, results)
    if truth := truth_of(node, operands):
        yield map(agreement, results, truth, allowed)


def is_right(node, values, tolerances):
    """Whether each element of its results is near ONNX Runtime's or the truth, for the same operands."""
    shown = {name: values[name] for name in reads_of(node) if name in values}
    wide = {
        name: values.get(f"{name}/wide", x.astype(np.float32))
        for name, x in shown.items()
        if x.dtype == np.float16
    }
    results, allowed = [values[name] for name in node.output], [tolerances[name] for name in node.output]
    right = [False] * len(results)
    for operands in [shown, shown | wide] if wide else [shown]:
        for opinion in filter(None, opinions(node, operands, results, allowed)):
            right = [a | b for a, b in zip(right, opinion, strict=True)]
            if all(map(np.all, right)):
                return True
    return False


def quantizes_nan(case):
    """No integer is right for it, and a kernel that also applies the activation gives another."""
    nodes = (node for node in case.model.graph.node if node.op_type == "QuantizeLinear")
    return any(np.isnan(case.values[node.input[0]]).any() for node in nodes)


def first_fault(case, outputs, open_model):
    """What is wrong with the provider's `outputs`, or None if rounding within tolerance explains them."""
    values = trace(case, open_model)
    # The trace has no fused nodes, so it speaks for the outputs only if it reproduces them.
    for output, actual in zip(case.outputs, outputs, strict=True):
        if not is_near(actual, values[output.name], output.tolerance) and not quantizes_nan(case):
            return f"{output.name} changes when every value is an output"
    tolerances = {each.name: each.tolerance for each in case.results}
    for node in case.model.graph.node:
        if not is_right(node, values, tolerances):
            return f"{node.output[0]} ({node.op_type}) matches neither ONNX Runtime nor float64"
    return None


def is_forbidden(node, values):
    """Whether the schema's shape inference or ONNX's evaluator rejects the node with these operands."""
    operands = {name: values[name] for name in node.input if name}
    model = model_of([node], [], list(map(helper.make_empty_tensor_value_info, node.output)), operands)
    open_reference(model, session_options(optimize=False, threads=1))
    try:
        onnx.shape_inference.infer_shapes(model, strict_mode=True)
        if not node.domain:
            run_in_float64(model, {})
    except (onnx.shape_inference.InferenceError, ValueError, IndexError):
        return True
    return False


def forbidden_operator(make_case, error):
    """The operator that the provider's `error` names, if ONNX forbids such a node of the graph."""
    try:
        case = make_case()
        named = (node for node in case.model.graph.node if f"({node.op_type})" in error)
        return next((node.op_type for node in named if is_forbidden(node, case.values)), None)
    except Fail as refusal:
        # ONNX Runtime applies the schemas, those of other domains too, once it knows the shapes.
        found = re.search(r"Op \((\w+)\) \[ShapeInferenceError\]", str(refusal))
        return found[1] if found and f"({found[1]})" in error else None
