"""`ort-coreml profile`."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxruntime_ep_coreml._results import counted, versions
from onnxruntime_ep_coreml.cli import flags
from onnxruntime_ep_coreml.cli.inputs.workload import Request, backend_of
from onnxruntime_ep_coreml.cli.measure.costs import NodeCost, Span, by_node, plan_nodes, time_nodes
from onnxruntime_ep_coreml.cli.terminal import (
    BadInputError,
    check_writable,
    duration,
    progress,
    say,
    show_json,
    show_table,
)

_MAX_TOTALS = 8


def _trace(spans: list[Span], estimated: bool) -> dict[str, Any]:
    """The Trace Event format, which Perfetto opens. Its times are in microseconds."""
    numbers = {device: i for i, device in enumerate(dict.fromkeys(span.device for span in spans), 1)}
    suffix = " (estimated)" if estimated else ""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": device + suffix}}
        for device, number in numbers.items()
    ]
    events += (
        {
            "ph": "X",
            "name": span.node or span.kernel,
            "cat": span.op_type,
            "pid": 1,
            "tid": numbers[span.device],
            "ts": span.start * 1e6,
            "dur": span.seconds * 1e6,
            "args": {"kernel": span.kernel, "partition": span.partition, "flops": span.flops},
        }
        for span in spans
    )
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": versions()}


def _totals(spans: list[Span], key: Callable[[Span], str]) -> str:
    seconds: defaultdict[str, float] = defaultdict(float)
    for span in spans:
        seconds[key(span)] += span.own_seconds
    total = sum(seconds.values()) or 1
    largest = sorted(seconds.items(), key=lambda item: -item[1])[:_MAX_TOTALS]
    return ", ".join(f"{name} {own / total:.1%}" for name, own in largest)


def _show(costs: list[NodeCost], spans: list[Span], top: int, estimated: bool) -> None:
    shown = costs[: top or None]
    columns = 6 if any(span.device != "CPU" for span in spans) else 5
    rows = []
    for cost in shown:
        rate = f"{cost.flops / cost.seconds / 1e9:.1f}" if cost.flops and cost.seconds else ""
        row = [cost.node, cost.op_type, duration(cost.seconds), f"{cost.share:.1%}", rate]
        rows.append([*row, ", ".join(cost.devices)][:columns])
    show_table(["Node", "Operator", ">Time", ">Share", ">GFLOP/s", "Runs on"][:columns], rows)
    if rest := costs[len(shown) :]:
        say(f"and {counted(len(rest), 'other node')}: {sum(cost.share for cost in rest):.1%}")
    say(f"\nTotal: {duration(sum(cost.seconds for cost in costs))}")
    say(f"By operator: {_totals(spans, lambda span: span.op_type or span.kernel)}")
    say(f"By device: {_totals(spans, lambda span: span.device)}")
    if estimated:
        say("The shares are Core ML's estimates. Only each partition's time is measured.")
    else:
        say("Nodes that were fused go by one of their names, and those that fold away cost nothing.")


def profile(
    model: flags.ModelArgument,
    shape: flags.ShapeFlag = None,
    dim: flags.DimFlag = None,
    value: flags.ValueFlag = None,
    inputs: flags.InputsFlag = None,
    seed: flags.SeedFlag = 0,
    option: flags.OptionFlag = None,
    trace: Annotated[Path | None, typer.Option(help="Write a trace for ui.perfetto.dev.")] = None,
    top: Annotated[int, typer.Option(min=0, help="How many nodes to list; 0 is all.")] = 20,
    runs: Annotated[int, typer.Option(min=1, max=100, help="Each node's best time in these counts.")] = 5,
    threads: flags.ThreadsFlag = 0,
    as_json: flags.JsonFlag = False,
) -> None:
    """Show the time of each ONNX node on the CPU back end, or Core ML's compute plan.

    Example: ort-coreml profile model.onnx --shape input_ids=1x128 --trace trace.json
    """
    options = flags.read_options(option)
    backend = backend_of(options)
    if backend == "Simulator":
        raise BadInputError("The Simulator has no compute plan. Profile with --option Backend=CPU.")
    if trace:
        check_writable(trace, "--trace", model)
    workload = Request.read(model, shape, dim, value, inputs, seed).workload()
    estimated = backend == "CoreML"
    logging.getLogger("onnxruntime_ep_coreml").addHandler(logging.NullHandler())  # it logs the plan too
    with progress(f"Running {workload.model.path.name}"), workload.blamed():
        spans = (plan_nodes if estimated else time_nodes)(workload, options, threads, runs)
    costs = by_node(spans)
    if trace:
        trace.write_text(json.dumps(_trace(spans, estimated)), "utf-8")
    if as_json:
        seconds = sum(cost.seconds for cost in costs)
        summary = {"shapes": workload.shapes, "backend": backend, "estimated": estimated, "seconds": seconds}
        show_json(summary | {"nodes": costs})
        return
    say(f"{workload}\nBack end {backend}\n")
    _show(costs, spans, top, estimated)
    if trace:
        say(f"The trace is in {trace}. Open it at https://ui.perfetto.dev.")
