"""The page of `explain --html`: one file that needs no network. page.html is its template."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from importlib import resources

import jinja2

from onnxruntime_ep_coreml._model.shapes import shape_text
from onnxruntime_ep_coreml._results import counted, printable
from onnxruntime_ep_coreml._tools.explain import Explanation
from onnxruntime_ep_coreml._tools.partition import Partition
from onnxruntime_ep_coreml.cli.measure.costs import NodeCost
from onnxruntime_ep_coreml.cli.terminal import duration

_COLOURS = ("#2f6fb3", "#23856d", "#7a56b0", "#a8497f", "#4f7f26", "#1c7f99")
_LEFT_COLOUR = "#b45309"
_ROOT_COLOUR = "#57606a"
_MAX_SCOPES = 8  # a name such as /encoder/layer.0/attention/MatMul has three


@dataclass(frozen=True)
class Row:
    name: str
    op_type: str
    weight: float  # seconds if the model was run, else 1
    note: str = ""


@dataclass(frozen=True)
class Part:
    """A partition, or the nodes that stay with ONNX Runtime."""

    title: str
    colour: str
    rows: list[Row]  # the costliest first
    partition: Partition | None

    @property
    def weight(self) -> float:
        return sum(row.weight for row in self.rows)

    @property
    def operators(self) -> list[tuple[str, int]]:
        return Counter(row.op_type for row in self.rows).most_common()


@dataclass
class Box:
    """A scope or a node in the flame graph."""

    colour: str
    weight: float = 0  # with all that it holds
    inside: dict[str, Box] = field(default_factory=dict)


def _parts(explanation: Explanation, costs: list[NodeCost] | None) -> list[Part]:
    seconds = {(cost.partition, cost.node): cost.seconds for cost in costs or ()}

    def weight(partition: int | None, name: str) -> float:
        return 1 if costs is None else seconds.pop((partition, name), 0.0)

    parts = []
    for each in explanation.partitions:
        rows = [Row(node.name, node.op_type, weight(each.index, node.name)) for node in each.nodes]
        parts.append(Part(f"Partition {each.index}", _COLOURS[each.index % len(_COLOURS)], rows, each))
    left = [
        Row(each.node, each.op_type, weight(None, each.node), each.reason) for each in explanation.refusals
    ]
    left += (
        Row(cost.node, cost.op_type, cost.seconds, "ONNX Runtime's own name for one or more of these nodes")
        for cost in costs or ()
        if cost.partition is None and (None, cost.node) in seconds
    )
    if left:
        parts.append(Part("ONNX Runtime", _LEFT_COLOUR, left, None))
    for part in parts:
        part.rows.sort(key=lambda row: -row.weight)
    return parts


def _flame_graph(parts: list[Part]) -> Box:
    """Nodes nest by the scopes in their names, or else by operator."""
    root = Box(_ROOT_COLOUR)
    for part in parts:
        for row in (row for row in part.rows if row.weight):
            *scopes, last = [each for each in row.name.split("/") if each] or [row.name]
            box = root
            box.weight += row.weight
            for name in (part.title, *(scopes[:_MAX_SCOPES] or [row.op_type]), last):
                box = box.inside.setdefault(name, Box(part.colour))
                box.weight += row.weight
    return root


def render(title: str, explanation: Explanation, costs: list[NodeCost] | None, inputs: str) -> str:
    parts = _parts(explanation, costs)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"text": printable, "duration": duration, "counted": counted, "shape": shape_text}
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        title=title,
        summary=next(explanation.lines()),
        explanation=explanation,
        parts=parts,
        total=sum(part.weight for part in parts) or 1,
        timed=costs is not None,
        inputs=inputs,
        root=_flame_graph(parts),
    )
