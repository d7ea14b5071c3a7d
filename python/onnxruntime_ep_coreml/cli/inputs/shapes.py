"""Reads --shape and --dim, and says which of them a model still needs."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass

from onnxruntime_ep_coreml._model.file import ModelFile
from onnxruntime_ep_coreml._model.ranges import Ranges
from onnxruntime_ep_coreml._model.shapes import Declared, bind_sizes
from onnxruntime_ep_coreml._model.shapes import shape_text as declared_text
from onnxruntime_ep_coreml.cli.flags import Shape, listed, match_name, shape_text
from onnxruntime_ep_coreml.cli.inputs.ranges import read_ranges, read_sum, split_name
from onnxruntime_ep_coreml.cli.terminal import BadInputError, as_bad_input

_MAX_SHAPE_FLAGS = 4  # a decoder has dozens of inputs, but few named sizes


@dataclass(frozen=True)
class Sizes:
    """One choice of sizes: shapes by input, and sizes by their name in the model."""

    shapes: dict[str, Shape]
    dims: dict[str, int | str]  # text is a sum of other sizes


def _inputs_meant(model: ModelFile, name: str, shape: str) -> list[str]:
    """A shape without a name is for every input whose own is open."""
    if name:
        return [match_name(name, model.inputs, "input", "--shape")]
    meant = [each for each in model.required if not each.is_fixed] or model.required
    if len({each.sizes for each in meant}) != 1:
        example = f"{meant[0].name if meant else 'NAME'}={shape}"
        raise BadInputError(f"--shape needs an input's name for this model, as in {shlex.quote(example)}.")
    return [each.name for each in meant]


def read_choices(model: ModelFile, shapes: Iterable[str] | None, dims: Iterable[str] | None) -> list[Ranges]:
    """A name that is given several times makes several choices: its nth value belongs to the nth."""
    named = {
        size: None for each in model.inputs.values() for size in each.sizes or () if isinstance(size, str)
    }
    shapes_of: dict[str, list[Sequence[int | range]]] = {}
    dims_of: dict[str, list[int | range | str]] = {}
    for name, value in map(split_name, shapes or ()):
        shape = read_ranges(value, "--shape", "NAME=1x128")
        for each in _inputs_meant(
            model, name, shape_text([f"{s[0]}..{s[-1]}" if isinstance(s, range) else s for s in shape])
        ):
            shapes_of.setdefault(each, []).append(shape)
    for name, value in map(split_name, dims or ()):
        sizes = [total] if (total := read_sum(value, named)) else read_ranges(value, "--dim", "NAME=128")
        if not name or len(sizes) != 1:
            raise BadInputError("--dim takes one name and one number, as in --dim batch=1.")
        dims_of.setdefault(match_name(name, named, "named size", "--dim"), []).append(sizes[0])

    given: dict[str, Sized] = {**shapes_of, **dims_of}
    counts = {len(values): name for name, values in given.items() if len(values) > 1}
    if len(counts) > 1:
        found = " and ".join(f"{name} has {count}" for count, name in counts.items())
        raise BadInputError(f"Give each name one size, or equally many: {found}.")
    choices = [
        Ranges(
            {name: each.sizes for name, each in model.inputs.items()},
            {name: values[i % len(values)] for name, values in shapes_of.items()},
            {name: values[i % len(values)] for name, values in dims_of.items()},
        )
        for i in range(max(counts, default=1))
    ]
    return [choice for i, choice in enumerate(choices) if choice not in choices[:i]]


def _missing(unsettled: Mapping[str, Declared | None]) -> BadInputError:
    """Asks for each named size once, and for the whole shape of an input that has a size without a name."""

    def as_shapes(names: Iterable[str]) -> list[str]:
        templates = {
            name: "NxN" if sizes is None else shape_text([s if isinstance(s, int) else "N" for s in sizes])
            for name, sizes in unsettled.items()
        }
        return [f"--shape {shlex.quote(f'{name}={templates[name]}')}" for name in names]

    unnamed = [name for name, sizes in unsettled.items() if sizes is None or None in sizes]
    named = [size for name, sizes in unsettled.items() if name not in unnamed for size in sizes or ()]
    dims = [f"--dim {shlex.quote(f'{size}=N')}" for size in dict.fromkeys(named) if isinstance(size, str)]
    advice = " ".join(dims + as_shapes(unnamed))
    if dims and len(unsettled) <= _MAX_SHAPE_FLAGS:
        advice += f", or {' '.join(as_shapes(unsettled))}"
    inputs = listed([f"{name} {declared_text(sizes)}" for name, sizes in unsettled.items()], _MAX_SHAPE_FLAGS)
    subject = f"inputs {inputs} need" if len(unsettled) > 1 else f"input {inputs} needs"
    sums = " A size that follows others can be their sum, as in --dim total=past+sequence." * bool(dims)
    return BadInputError(f"The {subject} sizes. Add {advice}, with a number for each N.{sums}")


def resolve(model: ModelFile, sizes: Sizes, *, partial: bool = False) -> dict[str, Shape]:
    """The shape of every tensor that must be fed. With `partial`, those that are still open are left out."""
    fed = {each.name for each in model.required if each.dtype is not None} | sizes.shapes.keys()
    declared = {name: each.sizes for name, each in model.inputs.items() if name in fed}
    with as_bad_input():
        shapes, unsettled = bind_sizes(declared, sizes.shapes, sizes.dims)
    for name, shape in sizes.shapes.items():
        for own, size in zip(declared[name] or (), shape, strict=False):
            if isinstance(own, str) and isinstance(sizes.dims.get(own), int) and sizes.dims[own] != size:
                raise BadInputError(
                    f"--dim makes {own} {sizes.dims[own]}, but the input {name} makes it {size}."
                )
    if unsettled and not partial:
        raise _missing(unsettled)
    return shapes
