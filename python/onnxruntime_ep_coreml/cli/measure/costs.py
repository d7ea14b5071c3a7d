"""Finds what each ONNX node costs: by timing it on the CPU, or from Core ML's compute plan."""

import json
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from onnxruntime_ep_coreml._provider.registration import get_ep_name
from onnxruntime_ep_coreml._provider.session import core_session
from onnxruntime_ep_coreml._tools.profile import StepTime, profile
from onnxruntime_ep_coreml._tools.report import report
from onnxruntime_ep_coreml.cli.inputs.workload import Workload, open_session, session_settings

_MICROSECOND = 1e-6
_TICK = 1e-10  # below the resolution of the clock
ONNX_RUNTIME = "ONNX Runtime"


@dataclass(frozen=True)
class Span:
    """One run of a step or of a node of ONNX Runtime, or one op of a compute plan."""

    node: str
    op_type: str
    kernel: str
    device: str
    partition: int | None  # None for a node that ONNX Runtime ran
    start: float  # in seconds since the run began
    seconds: float
    own_seconds: float  # without the body of an If, Loop or Scan
    flops: int = 0


@dataclass(frozen=True)
class NodeCost:
    node: str
    op_type: str
    kernels: list[str]
    devices: list[str]
    partition: int | None
    calls: int
    seconds: float
    share: float
    flops: int


def by_node(spans: list[Span]) -> list[NodeCost]:
    """The costliest first."""
    groups: dict[tuple[int | None, str], list[Span]] = {}
    for span in spans:
        groups.setdefault((span.partition, span.node), []).append(span)
    total = sum(span.own_seconds for span in spans) or 1.0
    costs = []
    for (partition, node), own in groups.items():
        seconds, flops = sum(span.own_seconds for span in own), sum(span.flops for span in own)
        kernels = list(dict.fromkeys(span.kernel for span in own))
        devices = list(dict.fromkeys(span.device for span in own))
        costs.append(
            NodeCost(
                node, own[0].op_type, kernels, devices, partition, len(own), seconds, seconds / total, flops
            )
        )
    return sorted(costs, key=lambda cost: -cost.seconds)


def _with_own_time(events: list[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], int]]:
    """ONNX Runtime records an event when it ends, so those of a body come just before their owner's."""
    ended: list[dict[str, Any]] = []
    for event in events:
        own = event["dur"]
        while ended and event["args"]["op_name"] in ("If", "Loop", "Scan") and ended[-1]["ts"] >= event["ts"]:
            own -= ended.pop()["dur"]
        ended.append(event)
        yield event, max(own, 0)


def _calls_by_partition(steps: list[StepTime]) -> dict[int, deque[list[StepTime]]]:
    """A partition in a loop runs many times, and its clock starts again each time."""
    calls: defaultdict[int, deque[list[StepTime]]] = defaultdict(deque)
    for step in steps:
        own = calls[step.partition]
        if not own or step.start < own[-1][-1].start + own[-1][-1].seconds - _TICK:
            own.append([])
        own[-1].append(step)
    return calls


def _spans_of(events: list[dict[str, Any]], began: int, steps: list[StepTime]) -> Iterator[Span]:
    calls = _calls_by_partition(steps)
    for event, own in _with_own_time(events):
        start, op_type = (event["ts"] - began) * _MICROSECOND, event["args"]["op_name"]
        if event["args"]["provider"] != get_ep_name():
            name, seconds = event["name"].removesuffix("_kernel_time"), event["dur"] * _MICROSECOND
            yield Span(name, op_type, op_type, ONNX_RUNTIME, None, start, seconds, own * _MICROSECOND)
            continue
        # Fused nodes are numbered in the order in which they were compiled, as partitions are.
        partition = int(op_type.rpartition("_")[2])
        for s in calls[partition].popleft() if calls[partition] else ():
            yield Span(
                s.node, s.op_type, s.kernel, "CPU", partition, start + s.start, s.seconds, s.seconds, s.flops
            )


def time_nodes(workload: Workload, options: Mapping[str, str], threads: int, runs: int) -> list[Span]:
    """The fastest of `runs` runs after a warm-up, with each kernel's best time as its `own_seconds`.

    ONNX Runtime's profiler times the nodes that it keeps.
    """
    with tempfile.TemporaryDirectory() as folder:
        settings = session_settings(threads)
        settings.enable_profiling, settings.profile_file_prefix = True, str(Path(folder, "profile"))
        session = open_session(workload.model.path, options, settings)
        profiles = [profile(session, workload.feeds) for _ in range(runs + 1)]
        events = json.loads(Path(session.end_profiling()).read_text("utf-8", "replace"), strict=False)
    ends = [i for i, event in enumerate(events) if event["name"] == "model_run"]
    timed = []
    for (before, end), steps in zip(pairwise(ends), profiles[1:], strict=False):
        kernels = [event for event in events[before:end] if event["cat"] == "Node"]
        timed.append(list(_spans_of(kernels, events[end]["ts"], steps)))
    if not timed:
        raise RuntimeError("The model runs more nodes than ONNX Runtime's profiler can record.")
    fastest = min(timed, key=lambda spans: sum(span.own_seconds for span in spans))
    alike = [spans for spans in timed if len(spans) == len(fastest)]
    return [
        replace(span, own_seconds=min(spans[i].own_seconds for spans in alike))
        for i, span in enumerate(fastest)
    ]


def plan_nodes(workload: Workload, options: Mapping[str, str], threads: int, runs: int) -> list[Span]:
    """Core ML gives only estimated shares, so each partition's measured time is divided by those."""
    planned = {**options, "ProfileComputePlan": "1", "CPUFallback": "0"}
    session = open_session(workload.model.path, planned, session_settings(threads))
    for _ in range(runs + 1):
        workload.run(session)
    spans, start = [], 0.0
    for partition, own in zip(report(session).partitions, core_session(session).partitions(), strict=True):
        op_types = dict(own["nodes"])
        for shape in partition.shapes:
            plan = shape.program.compute_plan if shape.program else None
            if plan and plan.unavailable:
                raise RuntimeError(f"{plan}. Profile with --option Backend=CPU instead.")
            for op in plan.ops if plan else ():
                seconds = op.cost * shape.counts.fastest_seconds
                op_type = op_types.get(op.node, "")
                spans.append(
                    Span(op.node, op_type, op.op, op.device, partition.index, start, seconds, seconds)
                )
                start += seconds
    return spans
