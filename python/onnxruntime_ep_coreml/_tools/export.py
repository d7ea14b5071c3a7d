"""Writes a whole ONNX model as a Core ML package, for apps that run it without ONNX Runtime."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from onnxruntime_ep_coreml import _core
from onnxruntime_ep_coreml._model.shapes import Shapes, shape_text
from onnxruntime_ep_coreml._provider.options import ProviderOptions, parse_options
from onnxruntime_ep_coreml._provider.session import Model
from onnxruntime_ep_coreml._results import Result
from onnxruntime_ep_coreml.coreml.package import layout
from onnxruntime_ep_coreml.coreml.package.layout import Feature
from onnxruntime_ep_coreml.coreml.settings import OPSETS, default_target, wants_fp16

_SUFFIX = ".mlpackage"


@dataclass(frozen=True)
class ExportedFunction:
    """The model for one set of input shapes."""

    name: str
    inputs: tuple[Feature, ...]
    outputs: tuple[Feature, ...]
    omitted: tuple[str, ...]
    """The model's inputs and outputs that it lacks: those that are empty, or were fixed with `values`."""


@dataclass(frozen=True, repr=False)
class Export(Result):
    """What `export` wrote. The first function is the package's default."""

    path: str
    target: str
    precision: str
    """Float16, or Auto for the model's own types."""
    size_bytes: int
    functions: tuple[ExportedFunction, ...]

    def lines(self) -> Iterator[str]:
        precision = "the model's precision" if self.precision == "Auto" else self.precision
        yield f"{self.path}: {self.size_bytes / 1e6:.1f} MB, in {precision}, for {self.target} and later"
        for function in self.functions:
            yield f"Function {function.name}"
            for role, features in [("input ", function.inputs), ("output", function.outputs)]:
                for each in features:
                    renamed = "" if each.name == each.source else f', which is "{each.source}" in the model'
                    yield f"  {role} {each.name}: {each.dtype}{shape_text(each.shape)}{renamed}"
            if function.omitted:
                yield f"  left out, being empty or fixed: {', '.join(function.omitted)}"


def export(
    model: Model,
    path: str | os.PathLike[str],
    shapes: Shapes | Sequence[Shapes] | None = None,
    *,
    dims: Mapping[str, int] | Sequence[Mapping[str, int]] | None = None,
    values: Mapping[str, Any] | None = None,
    **options: Unpack[ProviderOptions],
) -> Export:
    """Write `model` as an .mlpackage with its own input and output names. It works on any system.

    `shapes` gives inputs their shapes and `dims` binds symbolic sizes. A list of either makes a function
    for each entry, and the functions share their weights. `values` fixes inputs as constants, which those
    that decide a shape need. Of the provider's options, `precision` and `target` matter.

    An earlier export at `path` is replaced once the new one is complete; anything else there is an error.
    Raises ValueError if a size is missing or some node cannot be part of the package, naming which.
    """
    from onnxruntime_ep_coreml._tools.whole_model import WholeModel
    from onnxruntime_ep_coreml.coreml.package.reader import read_package
    from onnxruntime_ep_coreml.coreml.package.writer import check_replaceable, replace_package

    chosen = parse_options(options, must_be_available=False)
    if chosen.get("Precision") == "BFloat16":
        raise ValueError("Core ML has no BFloat16. Use Precision=Float16 or Float32.")
    target = chosen.get("Target") or default_target()
    opset, fp16 = OPSETS[target], wants_fp16(chosen)
    destination = Path(path).expanduser()
    if destination.suffix != _SUFFIX:
        destination = Path(f"{destination}{_SUFFIX}")
    check_replaceable(destination)

    whole = WholeModel(model, values or {})
    variants: list[Shapes] = []
    for given, bound in _pairs(shapes, dims):
        if (resolved := whole.resolve_shapes(given, bound)) not in variants:
            variants.append(resolved)
    if len(variants) > 1 and opset < layout.MULTIFUNCTION_OPSET:
        raise ValueError(
            f"A package for {target} holds one set of shapes. For several, use Target=macOS15 or iOS18."
        )
    try:
        programs = {
            name: _core.legalise(whole.program(variant), opset, fp16, for_export=True)
            for name, variant in zip(_function_names(variants), variants, strict=True)
        }
    except RuntimeError as error:
        raise ValueError(f"Cannot export the model. {error}") from None
    replace_package(destination, programs, opset=opset)

    written = read_package(destination)
    functions = []
    for name in programs:
        interface = written.interface(name)
        present = {feature.source for feature in interface.inputs + interface.outputs}
        omitted = tuple(each for each in whole.edge_names if each not in present)
        functions.append(ExportedFunction(name, interface.inputs, interface.outputs, omitted))
    size = sum(file.stat().st_size for file in destination.rglob("*") if file.is_file())
    return Export(str(destination), target, "Float16" if fp16 else "Auto", size, tuple(functions))


def _pairs(shapes: Any, dims: Any) -> list[tuple[Shapes, Mapping[str, int]]]:
    """A single dictionary goes with every entry of the other list."""
    lists = [[each or {}] if not each or isinstance(each, Mapping) else list(each) for each in (shapes, dims)]
    counts = [len(each) for each in lists]
    if min(counts) not in (1, max(counts)):
        raise ValueError(f"There are {counts[0]} sets of shapes but {counts[1]} sets of dims.")
    return [(lists[0][i % counts[0]], lists[1][i % counts[1]]) for i in range(max(counts))]


def _function_names(variants: list[Shapes]) -> list[str]:
    """Each is named for the shapes that tell it from the others, as in `shape_1x128`."""
    if len(variants) == 1:
        return [layout.MAIN]
    columns = dict.fromkeys(zip(*(map(tuple, variant.values()) for variant in variants), strict=True))
    telling = [column for column in columns if len(set(column)) > 1]
    spelled = [["x".join(map(str, shape)) or "scalar" for shape in column] for column in telling]
    return ["_".join(["shape", *row]) for row in zip(*spelled, strict=True)]
