"""Turns what `explain` found into things that a user can do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from onnxruntime_ep_coreml._results import Refusal, first_few
from onnxruntime_ep_coreml._tools.partition import Partition
from onnxruntime_ep_coreml.coreml.settings import wants_fp16

_CONTROL_FLOW = {"If", "Loop", "Scan"}


def _for_refusals(refusals: Sequence[Refusal]) -> Iterator[str]:
    unsupported = [each for each in refusals if each.cause == "unsupported"]
    doubles = [each for each in unsupported if "uses double" in each.reason]
    if doubles:
        yield "Export the model in float32: Core ML has no double."
    op_types = {each.op_type for each in unsupported if "uses double" not in each.reason}
    if flow := sorted(op_types & _CONTROL_FLOW):
        yield (
            f"ONNX Runtime runs {first_few(flow)} and the provider takes the bodies. For one partition, "
            "export only the branch that you use, or unroll the loop."
        )
    if others := sorted(op_types - _CONTROL_FLOW):
        yield (
            f"{first_few(others)} can cut the model in two. Where that is pre- or post-processing, "
            "leave it out of the export, or cut it off with onnx.utils.extract_model."
        )
    for option, value in [("RequireStaticInputShapes", 0), ("EnableOnSubgraphs", 1)]:
        if any(each.cause == "option" and option in each.reason for each in refusals):
            yield f"Set {option}={value} to let the provider take the nodes that this option keeps out."


def _for_size_classes(partitions: Sequence[Partition]) -> Iterator[str]:
    checks = [each.size_classes for each in partitions if each.size_classes]
    states = {each.state for each in checks}
    if "padded" in states:
        yield (
            "Feed inputs at their own sizes: the provider pads them to size classes, and the CPU back end "
            "serves a class until it is compiled. To compile ahead, give `ort-coreml compile` ranges, as in "
            "--dim NAME=1..512."
        )
    if "refused" in states:
        nodes = first_few([each.node for each in checks if each.node]) or "A partition"
        yield (
            f"{nodes} cannot be padded, so Core ML serves only the shapes that run often enough to be "
            "compiled. Keep to a few shapes, and compile them ahead with `ort-coreml compile`."
        )
    if "off" in states:
        yield "Leave SizeClasses at Auto to let varying sizes share Core ML programs."


def advise(
    partitions: Sequence[Partition],
    refusals: Sequence[Refusal],
    options: Mapping[str, str],
) -> Iterator[str]:
    yield from _for_refusals(refusals)
    if not partitions:
        return
    yield from _for_size_classes(partitions)
    if any(each.core_ml is None for each in partitions):
        yield "Give shapes, or real inputs where the data decides them, to see what Core ML would refuse."
    types = {port.type for each in partitions for port in (*each.inputs, *each.outputs)}
    if "float" in types and not wants_fp16(options):
        yield (
            "The Neural Engine computes in fp16 only: set Precision=Float16. `ort-coreml verify MODEL "
            "--option Backend=Simulator --option Precision=Float16` tells whether the model survives that."
        )
