"""Fills the cache ahead of time, so that an application's first run is served by Core ML."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from . import _core
from ._options import ProviderOptions
from ._registration import provider
from ._session import Model, native_session
from .coreml.status import ProgramStatus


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
    providers = [(name, parsed | {"CompileMode": "Blocking"}), "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(source, settings, providers=providers, enable_fallback=0)
    native = native_session(session)
    if native.status() is None:
        raise ValueError(
            f"There is nothing to compile for Backend={native.backend()}. Compile on the Mac that will run "
            "the model, or try it here with Backend=Simulator."
        )
    programs = dict(_programs(native))
    for feed in feeds:
        session.run(None, dict(feed))
        programs.update(_programs(native))  # after each, as a partition forgets its oldest shapes
    return sorted(programs.values(), key=lambda program: program.partition)


def _programs(native: _core.Session) -> Iterator[tuple[str, CompiledProgram]]:
    for index, partition in enumerate(native.partitions()):
        names = [port["name"] for port in partition["inputs"]]
        for shape in native.activity(index)["shapes"]:
            status = ProgramStatus.from_dict(json.loads(shape["status"]))
            if status.package or status.cause:
                shapes = dict(zip(names, map(tuple, shape["shapes"]), strict=True))
                yield repr((index, shapes, shape["values"])), CompiledProgram(index, shapes, status)
