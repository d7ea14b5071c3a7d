"""What the Core ML side contributes to a report. Importing this does not import coremltools."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

State = Literal["cold", "compiling", "loaded", "failed", "rejected", "folded"]
Verdict = Literal["unchecked", "passed", "inconclusive", "failed"]


class CoreMLWarning(RuntimeWarning):
    """The results are right, but something did not run as the options asked."""


def warn(message: str) -> None:
    """Uses Python's warnings, because libraries mute ONNX Runtime's log."""
    warnings.warn(message, CoreMLWarning, stacklevel=2)


@dataclass(frozen=True)
class PlannedOp:
    """Where Core ML means to run one op."""

    node: str
    op: str
    device: str
    cost: float  # its share of the program's estimated cost


@dataclass(frozen=True)
class ComputePlan:
    """Core ML's plan for one program, or the reason why there is none."""

    ops: tuple[PlannedOp, ...] = ()
    unavailable: str | None = None
    totals: dict[str, float] = field(init=False)  # each device's share of the cost, largest first

    def __post_init__(self) -> None:
        totals: dict[str, float] = {}
        for op in self.ops:
            totals[op.device] = totals.get(op.device, 0.0) + op.cost
        object.__setattr__(self, "totals", dict(sorted(totals.items(), key=lambda item: -item[1])))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ComputePlan:
        return cls(tuple(PlannedOp(**op) for op in data["ops"]), data["unavailable"])

    def __str__(self) -> str:
        if self.unavailable:
            return f"No compute plan is available: {self.unavailable}"
        lines = [f"{op.cost:7.2%}  {op.device:<12}  {op.node} ({op.op})" for op in self.ops]
        lines.append("Total: " + ", ".join(f"{device} {cost:.1%}" for device, cost in self.totals.items()))
        return "\n".join(lines)


@dataclass(frozen=True)
class ProgramStatus:
    """A Core ML program, with its runs at one shape or in one size class."""

    state: State = "cold"  # "folded": nothing is left to compute, which is not a fallback
    cause: str | None = None  # why it failed or was rejected
    runs: int = 0  # that this program served
    seconds: float = 0.0  # that those took
    fallbacks: dict[str, int] = field(default_factory=dict)  # runs that the CPU back end served, by cause
    verdict: Verdict = "unchecked"
    error: float | None = None  # of the first result, relative to the largest output
    compile_seconds: float = 0.0
    cached: bool = False
    package: str | None = None
    compute_plan: ComputePlan | None = None
    size_class: dict[str, tuple[int, ...]] | None = None  # the input shapes that this shape is padded to
    not_padded: str | None = None  # why this shape cannot run in a size class

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ProgramStatus:
        plan = ComputePlan.from_dict(plan) if (plan := data.get("compute_plan")) else None
        shapes = _tuples(shapes) if (shapes := data.get("size_class")) else None
        return cls(**{**data, "compute_plan": plan, "size_class": shapes})


@dataclass(frozen=True)
class ClassStatus:
    """One program for a range of a partition's sizes."""

    inputs: dict[str, tuple[int, ...]]  # the shapes that its runs are padded to
    values: dict[str, tuple[float, ...]]  # likewise the elements of the inputs that decide a shape
    flops: int  # of each run
    padding: float  # the share of its arithmetic so far that was spent on padding
    program: ProgramStatus

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ClassStatus:
        program = ProgramStatus.from_dict(data["program"])
        return cls(_tuples(data["inputs"]), _tuples(data["values"]), data["flops"], data["padding"], program)


def _tuples(lists: dict[str, list[Any]]) -> dict[str, tuple[Any, ...]]:
    return {name: tuple(each) for name, each in lists.items()}


@dataclass(frozen=True)
class SessionStatus:
    """What the options came to on this machine."""

    target: str
    precision: str
    cache_directory: str
    ignored_options: dict[str, str]  # why each had no effect
    warnings: list[str]
