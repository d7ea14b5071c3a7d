"""Fills the cache ahead of time, so that an application's first run is served by Core ML."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from onnxruntime_ep_coreml._provider.options import ProviderOptions
from onnxruntime_ep_coreml._provider.registration import provider
from onnxruntime_ep_coreml._provider.session import Model
from onnxruntime_ep_coreml._tools.report import Report, report
from onnxruntime_ep_coreml.coreml.status import ProgramStatus


@dataclass(frozen=True)
class CompiledProgram:
    """One partition at one shape. It failed if `status.cause` is set."""

    partition: int
    shapes: dict[str, tuple[int, ...]]
    status: ProgramStatus


def precompile(
    model: Model, feeds: Iterable[Mapping[str, Any]] = (), **options: Unpack[ProviderOptions]
) -> list[CompiledProgram]:
    """Compile and check the programs that the model's fixed shapes and each of `feeds` need.

    It runs the model, because only that tells the shapes of later partitions. Give the application's options.
    """
    import onnxruntime

    name, parsed = provider(**options)
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4  # errors arrive as exceptions
    source = model if isinstance(model, str | os.PathLike | bytes) else model.SerializeToString()
    providers = [(name, parsed | {"CompileMode": "Blocking", "SizeClasses": "Off"}), "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(source, settings, providers=providers, enable_fallback=0)
    first = report(session)
    if first.core_ml is None:
        raise ValueError(
            f"There is nothing to compile for Backend={first.backend}. Compile on the Mac that will run the "
            "model, or try it here with Backend=Simulator."
        )
    programs = dict(_programs(first))
    for feed in feeds:
        session.run(None, dict(feed))
        programs.update(_programs(report(session)))  # after each, as a partition forgets its oldest shapes
    return sorted(programs.values(), key=lambda program: program.partition)


def _programs(result: Report) -> Iterator[tuple[str, CompiledProgram]]:
    for partition in result.partitions:
        for shape in partition.shapes:
            if (status := shape.program) and (status.package or status.cause):
                key = repr((partition.index, shape.inputs, shape.values))
                yield key, CompiledProgram(partition.index, shape.inputs, status)
