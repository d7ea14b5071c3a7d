"""The page of `explain --html`: one file that needs no network. page.html is its template."""

from __future__ import annotations

import html
from collections import Counter
from dataclasses import dataclass
from importlib import resources

import jinja2
import plotly.graph_objects as go

from .._explain import Explanation, Partition
from .._results import counted, printable
from .._shapes import shape_text
from .costs import NodeCost
from .terminal import duration

_COLOURS = ("#2f6fb3", "#23856d", "#7a56b0", "#a8497f", "#4f7f26", "#1c7f99")
_LEFT_COLOUR = "#b45309"
_MAX_SCOPES = 8  # a name such as /encoder/layer.0/attention/MatMul has three
_MAX_LABEL = 40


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


def _label(text: str) -> str:
    """Plotly reads tags in its labels."""
    short = text if len(text) <= _MAX_LABEL else f"…{text[-_MAX_LABEL:]}"
    return html.escape(printable(short), quote=False)


def _treemap(parts: list[Part], timed: bool) -> str:
    """Nodes nest by the scopes in their names, or else by operator."""
    own: dict[tuple[str, ...], float] = {}
    weights: dict[tuple[str, ...], float] = {}  # with all that a box holds
    for part in parts:
        for row in (row for row in part.rows if row.weight):
            *scopes, last = [each for each in row.name.split("/") if each] or [row.name]
            path = ("Model", part.title, *(scopes[:_MAX_SCOPES] or [row.op_type]), last)
            own[path] = own.get(path, 0) + row.weight
            for depth in range(1, len(path) + 1):
                weights[path[:depth]] = weights.get(path[:depth], 0) + row.weight
    ids = {path: str(number) for number, path in enumerate(weights)}
    colours = {part.title: part.colour for part in parts}
    treemap = go.Treemap(
        ids=list(ids.values()),
        parents=[ids.get(path[:-1], "") for path in weights],
        labels=[_label(path[-1]) for path in weights],
        values=[own.get(path, 0) for path in weights],
        text=[duration(weight) if timed else counted(int(weight), "node") for weight in weights.values()],
        marker={
            "colors": [colours[path[1]] if len(path) > 1 else "#57606a" for path in weights],
            "line": {"color": "white", "width": 0.5},
        },
        textfont={"color": "white"},
        hoverinfo="label+text+percent root",
        maxdepth=6,
        pathbar={"thickness": 28},
        tiling={"pad": 0},
    )
    layout = {
        "margin": {"t": 24, "l": 0, "r": 0, "b": 0},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "template": "none",
        "uniformtext": {"minsize": 11, "mode": "hide"},
    }
    figure = go.Figure(treemap, layout)
    return str(figure.to_html({"displayModeBar": False}, full_html=False, default_height=480, div_id="map"))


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
        treemap=_treemap(parts, costs is not None),
    )
