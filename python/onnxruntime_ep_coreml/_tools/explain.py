"""Says how the provider would divide a model, why, and what Core ML would refuse."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onnxruntime_ep_coreml import _core
from onnxruntime_ep_coreml._model.shapes import Shapes, resolve_shapes, shape_text
from onnxruntime_ep_coreml._provider.session import Model, native_session, open_for_inspection
from onnxruntime_ep_coreml._results import Refusal, Result, counted, first_few, refusal_lines
from onnxruntime_ep_coreml._tools.advice import advise
from onnxruntime_ep_coreml.coreml.settings import OPSETS, default_target, wants_fp16

if TYPE_CHECKING:
    import onnxruntime


@dataclass(frozen=True)
class Node:
    name: str  # its first output's, if it has none
    op_type: str


@dataclass(frozen=True)
class Port:
    """An input or output of a partition."""

    name: str
    type: str
    shape: tuple[int | None, ...] | None  # as declared; None for an unknown size or rank
    decides_shape: bool  # each of its values gets a program of its own


@dataclass(frozen=True)
class Boundary:
    """Why a partition is not part of the one before it."""

    node: str
    op_type: str
    data_decides_shape: bool  # otherwise `node` stays with ONNX Runtime and lies between the two
    reason: str


@dataclass(frozen=True)
class CoreMLCheck:
    """Whether Core ML can compute a partition at the given shapes."""

    shapes: dict[str, tuple[int, ...]]
    ops: int  # in the program that Core ML would get
    refusal: str | None


@dataclass(frozen=True)
class Partition:
    index: int
    nodes: tuple[Node, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    body_of: str | None  # the If, Loop or Scan that holds it
    boundary: Boundary | None  # None for the first of a graph
    core_ml: CoreMLCheck | None  # None if its shapes are not known

    def lines(self) -> Iterator[str]:
        where = f" in {self.body_of}" if self.body_of else ""
        kinds = Counter(node.op_type for node in self.nodes).most_common()
        summary = first_few([f"{count} {op_type}" for op_type, count in kinds])
        yield f"Partition {self.index}{where}: {counted(len(self.nodes), 'node')} ({summary})"
        if self.boundary:
            yield f"  It is apart because {self.boundary.reason}."
        known = self.core_ml.shapes if self.core_ml else {}
        inputs = [f"{port.name}{shape_text(known.get(port.name, port.shape))}" for port in self.inputs]
        yield f"  Inputs: {first_few(inputs) or 'none'}"
        if self.core_ml and self.core_ml.refusal:
            yield f"  Core ML refuses it, so the CPU back end runs it: {self.core_ml.refusal}"
        elif self.core_ml:
            yield f"  It lowers to {counted(self.core_ml.ops, 'Core ML op')}."


@dataclass(frozen=True, repr=False)
class Explanation(Result):
    """What `explain` returns."""

    options: dict[str, str]  # as given, in canonical spelling
    partitions: tuple[Partition, ...]
    refusals: tuple[Refusal, ...]
    advice: tuple[str, ...]

    def lines(self) -> Iterator[str]:
        taken = sum(len(partition.nodes) for partition in self.partitions)
        total = counted(taken + len(self.refusals), "node")
        yield f"The provider takes {taken:,} of {total}, in {counted(len(self.partitions), 'partition')}."
        for partition in self.partitions:
            yield ""
            yield from partition.lines()
        yield from refusal_lines(self.refusals)
        if self.advice:
            yield from ["", "What to do", *(f"  - {each}" for each in self.advice)]


def _check_core_ml(
    native: _core.Session, index: int, names: Sequence[str], known: dict[str, tuple[int, ...]]
) -> CoreMLCheck | None:
    """Takes the shapes of the last run, or else `known` ones, to which it adds the partition's outputs."""
    if runs := native.activity(index)["shapes"]:
        program, shapes = native.latest_program(index), dict(zip(names, runs[0]["shapes"], strict=True))
    else:
        try:
            program = native.program(index, dict(known))
        except ValueError:
            return None  # a shape or a value is missing
        except RuntimeError as error:
            raise ValueError(f"The model cannot run with these shapes. {error}") from None
        shapes = {port.name: port.value.shape for port in program.inputs if not port.noise}
        known |= {port.name: port.value.shape for port in program.outputs}
    options = native.options()
    try:
        legal = _core.legalise(
            program, OPSETS[options.get("Target") or default_target()], wants_fp16(options)
        )
    except RuntimeError as error:
        return CoreMLCheck(shapes, 0, str(error))
    return CoreMLCheck(shapes, len(legal.ops), None)


def _partitions(native: _core.Session, known: dict[str, tuple[int, ...]]) -> Iterator[Partition]:
    for index, each in enumerate(native.partitions()):
        inputs = tuple(Port(**port) for port in each["inputs"])
        # A branch may be invalid for shapes that never reach it, so a body is checked only if it has run.
        may_check = not each["body_of"] or native.activity(index)["shapes"]
        yield Partition(
            index=index,
            nodes=tuple(Node(*node) for node in each["nodes"]),
            inputs=inputs,
            outputs=tuple(Port(**port) for port in each["outputs"]),
            body_of=each["body_of"],
            boundary=Boundary(**each["boundary"]) if each["boundary"] else None,
            core_ml=_check_core_ml(native, index, [p.name for p in inputs], known) if may_check else None,
        )


def _free_sizes(session: onnxruntime.InferenceSession) -> dict[str, list[str]]:
    """The sizes that each input leaves open, for those that leave any."""
    sizes = {
        each.name: [size or "?" for size in each.shape if not isinstance(size, int)]
        for each in session.get_inputs()
    }
    return {name: free for name, free in sizes.items() if free}


def explain(
    model: Model,
    *,
    shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
    feeds: Mapping[str, Any] | None = None,
    options: Mapping[str, object] | None = None,
) -> Explanation:
    """Return the model's partitions, the nodes that stay with ONNX Runtime, the reasons, and advice.

    It needs no shapes and compiles nothing. With `shapes` or `dims` it also says what Core ML would refuse.
    Where the data decides a partition's shapes, that needs `feeds`, on which the model is run once.
    """
    session = open_for_inspection(model, options)
    native = native_session(session)
    known = {}
    if feeds is not None:
        session.run(None, dict(feeds))
    elif shapes or dims:
        known = resolve_shapes({v.name: v.shape for v in session.get_inputs()}, shapes or {}, dims or {})
    partitions = tuple(_partitions(native, known))
    refusals = tuple(Refusal(**each) for each in native.refusals())
    advice = advise(partitions, refusals, _free_sizes(session), native.options())
    return Explanation(native.options(), partitions, refusals, tuple(advice))
