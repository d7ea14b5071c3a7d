"""Turns what `explain` found into things that a user can do."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from onnxruntime_ep_coreml._results import Refusal, first_few
from onnxruntime_ep_coreml.coreml.settings import wants_fp16

if TYPE_CHECKING:
    from onnxruntime_ep_coreml._tools.explain import Partition

_CONTROL_FLOW = {"If", "Loop", "Scan"}
# Nothing in a graph marks a key-value cache, but exporters agree on its name.
_CACHE_NAME = re.compile("past|cache", re.IGNORECASE)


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


def _for_free_sizes(free_sizes: Mapping[str, Sequence[str]]) -> Iterator[str]:
    if caches := [name for name in free_sizes if _CACHE_NAME.search(name)]:
        yield (
            f"A key-value cache that grows ({first_few(caches)}) has a new shape at every step, so decoding "
            "stays on the CPU back end. For Core ML, export a cache of fixed length with a mask."
        )
    elif free_sizes:
        sizes = list(dict.fromkeys(size for each in free_sizes.values() for size in each if size != "?"))
        which = first_few(sizes) if sizes else f"the sizes of {first_few(list(free_sizes))}"
        yield (
            f"Core ML compiles one program for each shape, and {which} can vary. Fix a size with "
            "SessionOptions.add_free_dimension_override_by_name, or pad inputs to a few sizes. "
            "The CPU back end serves a shape until it has run often enough to be compiled."
        )


def advise(
    partitions: Sequence[Partition],
    refusals: Sequence[Refusal],
    free_sizes: Mapping[str, Sequence[str]],
    options: Mapping[str, str],
) -> Iterator[str]:
    yield from _for_refusals(refusals)
    if not partitions:
        return
    yield from _for_free_sizes(free_sizes)
    if cut := [str(each.index) for each in partitions if each.boundary and each.boundary.data_decides_shape]:
        yield (
            f"The data decides the shapes in partition {first_few(cut)}, so most runs of that stay on the "
            "CPU back end. For Core ML, export that part alone and pad its input to a few sizes."
        )
    if any(each.core_ml is None for each in partitions):
        yield "Give shapes, or real inputs where the data decides them, to see what Core ML would refuse."
    types = {port.type for each in partitions for port in (*each.inputs, *each.outputs)}
    if "float" in types and not wants_fp16(options):
        yield (
            "The Neural Engine computes in fp16 only: set Precision=Float16. `ort-coreml verify MODEL "
            "--option Backend=Simulator --option Precision=Float16` tells whether the model survives that."
        )
