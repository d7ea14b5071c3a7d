"""Fills the cache ahead of time, so that an application's first run is served by Core ML."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

from onnxruntime_ep_coreml._provider.options import ProviderOptions
from onnxruntime_ep_coreml._provider.registration import provider
from onnxruntime_ep_coreml._provider.session import Model
from onnxruntime_ep_coreml._tools.compiled import CompiledProgram, open_blocking
from onnxruntime_ep_coreml._tools.report import Report, report
from onnxruntime_ep_coreml.coreml.settings import has_core_ml


def precompile(
    model: Model,
    feeds: Iterable[Mapping[str, Any]] = (),
    *,
    shapes: Mapping[str, Sequence[int | range]] | None = None,
    dims: Mapping[str, int | range | str] | None = None,
    **options: Unpack[ProviderOptions],
) -> list[CompiledProgram]:
    """Compile and check the programs that the model's fixed shapes and each of `feeds` need.

    It runs the model, because only that tells the shapes of later partitions. Give the application's options.

    With `shapes` or `dims` it compiles the size classes of their ranges instead, and `feeds` are examples
    that it cuts or repeats to each size: `dims={"past": range(500), "sequence": 1, "total": "past + 1"}`.
    """
    _, parsed = provider(**options)
    backend = parsed.get("Backend", "Auto")
    if backend not in ("CoreML", "Simulator") and not (backend == "Auto" and has_core_ml()):
        raise ValueError(
            f"There is nothing to compile for Backend={backend.replace('Auto', 'CPU')}. Compile on the Mac "
            "that will run the model, or try it here with Backend=Simulator."
        )
    if shapes or dims:
        from onnxruntime_ep_coreml._tools.compile_ranges import Wanted, compile_ranges  # it imports NumPy

        wanted = [Wanted(shapes or {}, dims or {}, each) for each in list(feeds) or [{}]]
        return compile_ranges(model, wanted, parsed)
    session = open_blocking(model, parsed | {"SizeClasses": "Off"})
    programs = dict(_programs(report(session)))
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
