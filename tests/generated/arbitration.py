"""Judges a graph on which the provider and ONNX Runtime disagree.

Both can be right. A last-bit difference at a tie changes a comparison or a quantised integer, and ONNX
Runtime can overflow where the true result is finite. So the graph runs again with every value as an output,
and each node is judged on the operands that the provider gave it. An error can be right too, since ONNX
Runtime does not check every shape, and then returns memory that it never wrote.
"""

import onnx
from onnx import helper, numpy_helper

from generated.growing import OneNode, declare, is_near, model_of
from generated.variations import reads_of
from harness.float64 import run_in_float64


def trace(case, open_model):
    """Every value of the graph by name, as the provider computes it."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.graph.ClearField("output")
    model.graph.output.extend(declare(each.name, each.array, None) for each in case.results)
    computed = open_model(model).run(None, case.feeds)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return constants | case.feeds | {each.name: x for each, x in zip(case.results, computed, strict=True)}


def is_right(node, values, tolerances):
    """Whether the node's results are near ONNX Runtime's or near float64's, for the same operands."""
    feeds = {name: values[name] for name in reads_of(node) if name in values}
    reference = OneNode(node, feeds)

    def matches(expected):
        return all(
            is_near(values[name], array.astype(values[name].dtype), tolerances[name])
            for name, array in zip(node.output, expected, strict=True)
        )

    # ONNX's evaluator lacks the operators of other domains.
    return matches(reference.run(None, feeds)) or (
        not node.domain and matches(run_in_float64(reference.model, feeds))
    )


def first_fault(case, outputs, open_model):
    """What is wrong with the provider's `outputs`, or None if rounding within tolerance explains them."""
    values = trace(case, open_model)
    # The trace has no fused nodes, so it speaks for the outputs only if it reproduces them.
    for output, actual in zip(case.outputs, outputs, strict=True):
        if not is_near(actual, values[output.name], output.tolerance):
            return f"{output.name} changes when every value is an output"
    tolerances = {each.name: each.tolerance for each in case.results}
    for node in case.model.graph.node:
        if not is_right(node, values, tolerances):
            return f"{node.output[0]} ({node.op_type}) matches neither ONNX Runtime nor float64"
    return None


def is_forbidden(node, values):
    """Whether ONNX's shape inference or its evaluator rejects the node with these operands."""
    operands = {name: values[name] for name in node.input if name}
    model = model_of([node], [], list(map(helper.make_empty_tensor_value_info, node.output)), operands)
    try:
        onnx.shape_inference.infer_shapes(model, strict_mode=True)
        run_in_float64(model, {})
    except (onnx.shape_inference.InferenceError, ValueError, IndexError):
        return True
    return False


def forbidden_operator(case, error):
    """The operator that the provider's `error` names, if ONNX forbids such a node of the graph."""
    named = (node for node in case.model.graph.node if not node.domain and f"({node.op_type})" in error)
    return next((node.op_type for node in named if is_forbidden(node, case.values)), None)
