"""`ort-coreml compile`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onnxruntime_ep_coreml._model.ranges import Ranges, sizes_text
from onnxruntime_ep_coreml._results import counted
from onnxruntime_ep_coreml._tools.compile_ranges import Wanted, compile_ranges
from onnxruntime_ep_coreml._tools.compiled import CompiledProgram
from onnxruntime_ep_coreml._tools.precompile import precompile
from onnxruntime_ep_coreml.cli import flags
from onnxruntime_ep_coreml.cli.inputs.files import Array
from onnxruntime_ep_coreml.cli.inputs.shapes import Sizes
from onnxruntime_ep_coreml.cli.inputs.workload import Request, Workload, backend_of
from onnxruntime_ep_coreml.cli.terminal import (
    BadInputError,
    Status,
    as_bad_input,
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


def _wanted(request: Request, ranges: Ranges) -> Wanted:
    """Real inputs are an example at their own size. Seeded ones are made at the largest."""
    largest = {name: sizes[-1] for name, sizes in ranges.by_name().items()}
    shapes, dims = ranges.at(largest)
    if request.arrays:
        named = {size for name in request.arrays for size in ranges.declared[name] or ()}
        shapes = {name: shape for name, shape in shapes.items() if name not in request.arrays}
        dims = {name: size for name, size in dims.items() if name not in named}
    return Wanted(ranges.shapes, ranges.dims, request.workload(Sizes(shapes, dims)).feeds)


def _compile(request: Request, options: dict[str, Any]) -> list[CompiledProgram]:
    path = request.model.path
    with as_bad_input():
        wanted = [_wanted(request, each) for each in request.ranges if each.by_name()]
    workloads = [request.workload(Sizes(*each.at({}))) for each in request.ranges if not each.by_name()]
    with progress(f"Loading {path.name}") as show:
        with as_bad_input():
            programs = compile_ranges(path, wanted, options, show) if wanted else []
        if workloads:
            programs += precompile(path, _feeds(workloads, show), **options)
    return programs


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
    if program.sizes:
        ranges = (f"{name}={sizes_text(sizes)}" for name, sizes in program.sizes.items())
        shapes = "; ".join(ranges) + (f", padded to {shapes}" if status.size_class else "")
    if status.not_padded:
        return [str(program.partition), shapes, "", f"refused, as {outcome}"]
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
    A range, such as 1..512 or 320..1280:32 with a step, compiles the size classes that its sizes need.
    A size that follows others is their sum: --dim total=past+sequence.

    Example: ort-coreml compile model.onnx --dim batch=1 --dim sequence=1..512
    """
    options: dict[str, Any] = flags.read_options(option)
    if backend_of(options) not in ("CoreML", "Simulator"):
        raise BadInputError(
            f"The back end {backend_of(options)} has nothing to compile. Compile on the Mac that will run "
            "the model, or try it here with --option Backend=Simulator."
        )
    request = Request.read(model, shape, dim, value, inputs, seed)
    programs = _compile(request, options)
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
        refusals = sum(bool(each.status.not_padded) for each in programs)
        say(f"{ready} of {counted(len(programs) - refusals, 'program')} ready in {directory}")
        if refusals:
            say("Some sizes were refused, and have no program.")
    return Status.OK if ready == len(programs) else Status.FAILED
