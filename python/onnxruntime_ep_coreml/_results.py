"""What `report` and `explain` have in common: how a result prints, and the nodes that were left out."""

import dataclasses
import functools
import html
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

FORMAT_VERSION = 1
# A reason that names a tensor, split around the name.
_NAMES_TENSOR = re.compile(r"(.*?\b(?:input|rank of) )(.+?)( (?:has|is) .*)", re.DOTALL)


@functools.cache
def installed_version(distribution: str = "onnxruntime-ep-coreml", otherwise: str = "unknown") -> str:
    from importlib import metadata  # it is slow to import

    return next((each.version for each in metadata.distributions(name=distribution)), otherwise)


def versions() -> dict[str, Any]:
    """What every JSON report starts with: the version of its format, and the release that wrote it."""
    return {"version": FORMAT_VERSION, "provider_version": installed_version()}


class Result:
    """A dataclass that prints as text in a terminal and a notebook, and turns into JSON."""

    def lines(self) -> Iterable[str]:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """Dictionaries, lists, text and numbers only, with `version` and `provider_version`."""
        return {**versions(), **as_json_value(self)}

    def __repr__(self) -> str:
        return "\n".join(map(printable, self.lines()))

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'


def as_json_value(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: as_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no infinity
    return str(value) if isinstance(value, Path) else value


def printable(text: str) -> str:
    """Spell out control characters, so that a name in a model cannot steer a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Collection[str], limit: int = 3) -> str:
    rest = len(names) - limit
    return ", ".join(list(names)[:limit]) + (f" and {rest:,} more" if rest > 0 else "")


@dataclass(frozen=True)
class Refusal:
    """A node that stays with ONNX Runtime."""

    node: str
    op_type: str
    reason: str
    cause: Literal["unsupported", "option", "trivial", "assigned"]
    body_of: str | None  # the If, Loop or Scan that holds it


def refusal_lines(refusals: Sequence[Refusal]) -> list[str]:
    """One line for each reason, whichever tensor it names, with the nodes that could have been taken last."""
    if not refusals:
        return []
    groups: dict[tuple[str, str], list[tuple[Refusal, str]]] = {}
    for each in sorted(refusals, key=lambda each: each.cause == "trivial"):
        match = _NAMES_TENSOR.fullmatch(each.reason)
        before, tensor, after = match.groups() if match else (each.reason, "", "")
        groups.setdefault((before, after), []).append((each, tensor))
    lines = ["", f"Left to ONNX Runtime: {counted(len(refusals), 'node')}"]
    for (before, after), members in groups.items():
        nodes = first_few([f"{each.node} ({each.op_type})" for each, _ in members])
        first, *others = dict.fromkeys(tensor for _, tensor in members)
        tensors = f"({first_few([first, *others])})" if others else first
        lines.append(f"  {nodes}: {before}{tensors}{after}.")
    return lines
