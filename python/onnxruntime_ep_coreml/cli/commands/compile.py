"""`ort-coreml compile`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onnxruntime_ep_coreml._results import counted
from onnxruntime_ep_coreml._tools.precompile import CompiledProgram, precompile
from onnxruntime_ep_coreml.cli import flags
from onnxruntime_ep_coreml.cli.inputs.files import Array
from onnxruntime_ep_coreml.cli.inputs.workload import Request, Workload, backend_of
from onnxruntime_ep_coreml.cli.terminal import (
    BadInputError,
    Status,
    duration,
    progress,
    say,
    show_json,
    show_table,
)
from onnxruntime_ep_coreml.coreml.cache.folder import Cache


def _feeds(workloads: list[Workload], show: Callable[[str], None]) -> Iterator[dict[str, Array]]:
    for number, workload in enumerate(workloads, 1):
        show(f"Compiling {number} of {len(workloads)}: {workload}")
        yield workload.feeds


def _is_ready(program: CompiledProgram, directory: Path) -> bool:
    """If the cache is unusable or too small, a program lasts only as long as its session."""
    package = Path(program.status.package or "")
    return not program.status.cause and package.is_relative_to(directory) and package.exists()


def _row(program: CompiledProgram, directory: Path) -> list[str]:
    status = program.status
    shapes = flags.listed([f"{name} {flags.shape_text(shape)}" for name, shape in program.shapes.items()], 3)
    outcome = status.cause or "the cache could not keep it; see ModelCacheDirectory and ModelCacheMaxBytes"
    if _is_ready(program, directory):
        outcome = "already cached" if status.cached else "compiled"
    return [str(program.partition), shapes, duration(status.compile_seconds), outcome]


def compile_ahead(
    model: flags.ModelArgument,
    shape: flags.ShapeFlag = None,
    dim: flags.DimFlag = None,
    value: flags.ValueFlag = None,
    inputs: flags.InputsFlag = None,
    seed: flags.SeedFlag = 0,
    option: flags.OptionFlag = None,
    as_json: flags.JsonFlag = False,
) -> Status:
    """Fill the cache, so that Core ML serves an application's first run.

    Give the application's options, and repeat a flag for each shape that it uses.

    Example: ort-coreml compile model.onnx --shape input_ids=1x32 --shape input_ids=1x128
    """
    options: dict[str, Any] = flags.read_options(option)
    if backend_of(options) not in ("CoreML", "Simulator"):
        raise BadInputError(
            f"The back end {backend_of(options)} has nothing to compile. Compile on the Mac that will run "
            "the model, or try it here with --option Backend=Simulator."
        )
    request = Request.read(model, shape, dim, value, inputs, seed)
    workloads = [request.workload(choice) for choice in request.choices]
    with progress(f"Loading {request.model.path.name}") as show:
        programs = precompile(request.model.path, _feeds(workloads, show), **options)
    directory = Cache(options.get("ModelCacheDirectory")).directory
    ready = sum(_is_ready(program, directory) for program in programs)
    if as_json:
        show_json({"cache_directory": directory, "programs": programs})
    else:
        if programs:
            show_table(
                ["Partition", "Inputs", ">Time", "Result"], [_row(each, directory) for each in programs]
            )
            say()
        say(f"{ready} of {counted(len(programs), 'program')} ready in {directory}")
    return Status.OK if ready == len(programs) else Status.FAILED
