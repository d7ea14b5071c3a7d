"""Works out every input's shape from those that a user gives and the sizes that the model declares."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

Shapes: TypeAlias = Mapping[str, Sequence[int]]
Dims: TypeAlias = Mapping[str, int | str]  # text is a sum of other sizes, such as "past + 1"
Declared: TypeAlias = Sequence[int | str | None]  # as InferenceSession.get_inputs gives it


def shape_text(shape: Declared | None) -> str:
    if shape is None:
        return "[unknown rank]"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def check_known(given: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f'The model has no {kind} "{name}". It has: {", ".join(known) or "none"}.')


def _check_fits(name: str, shape: Sequence[int], declared: Declared | None) -> None:
    fits = declared is None or (
        len(shape) == len(declared)
        and all(own == size for own, size in zip(declared, shape, strict=True) if isinstance(own, int))
    )
    if min(shape, default=0) < 0 or not fits:
        raise ValueError(
            f"The input {name} has the shape {shape_text(declared)}, so it cannot be {shape_text(shape)}."
        )


def _terms(text: str) -> list[str]:
    return [term.strip() for term in text.split("+")]


def _named_sizes(declared: Mapping[str, Declared | None], shapes: Shapes) -> dict[str, int]:
    return {
        own: size
        for name, shape in shapes.items()
        for own, size in zip(declared[name] or (), shape, strict=False)
        if isinstance(own, str)
    }


def _bind_names(
    declared: Mapping[str, Declared | None], shapes: Shapes, dims: Dims, examples: Shapes
) -> dict[str, int]:
    """A name that is a sum, as exporters give a decoder's mask, is that sum unless the size is given."""
    given: dict[str, int | str] = {**_named_sizes(declared, shapes), **dims}
    names = (size for own in declared.values() for size in own or () if isinstance(size, str))
    given = {**_named_sizes(declared, examples), **{name: name for name in names if "+" in name}, **given}
    sizes = {name: size for name, size in given.items() if not isinstance(size, str)}
    for name, text in given.items():
        if isinstance(text, str) and all(term in sizes or term.isdecimal() for term in _terms(text)):
            sizes[name] = sum(sizes[term] if term in sizes else int(term) for term in _terms(text))
    return sizes


def bind_sizes(
    declared: Mapping[str, Declared | None], shapes: Shapes, dims: Dims, examples: Shapes | None = None
) -> tuple[dict[str, tuple[int, ...]], dict[str, Declared | None]]:
    """The shapes that are settled, and what is known of the others. None stands for an unknown rank.

    A shape that is given binds its symbolic sizes for the other inputs. Raises ValueError if it does not fit.
    `examples` give the sizes that nothing else does.
    """
    examples = examples or {}
    sizes = _bind_names(declared, shapes, dims, examples)
    settled: dict[str, tuple[int, ...]] = {}
    unsettled: dict[str, Declared | None] = {}
    for name, written in declared.items():
        own = shapes.get(name, written)
        bound = (
            None
            if own is None
            else [sizes.get(size, size) if isinstance(size, str) else size for size in own]
        )
        if name in examples and name not in shapes:
            example = examples[name]
            pairs = zip(bound or example, example, strict=False)
            bound = [other if isinstance(size, str | None) else size for size, other in pairs]
        numbers = tuple(int(size) for size in bound or () if not isinstance(size, str | None))
        if bound is None or len(numbers) < len(bound):
            unsettled[name] = bound
        else:
            _check_fits(name, numbers, written)
            settled[name] = numbers
    return settled, unsettled


def resolve_shapes(
    declared: Mapping[str, Declared], shapes: Shapes, dims: Dims, examples: Shapes | None = None
) -> dict[str, tuple[int, ...]]:
    """The shape of every input of a session. Raises ValueError for a wrong name or a gap."""
    symbols = sorted({size for shape in declared.values() for size in shape if isinstance(size, str)})
    check_known(shapes, declared, "input")
    check_known(dims, symbols, "symbolic size")
    sums = (_terms(size) for size in dims.values() if isinstance(size, str))
    check_known((term for terms in sums for term in terms if not term.isdecimal()), symbols, "symbolic size")
    # ONNX Runtime shows an unknown rank as it does a scalar, so no shape contradicts that.
    ranked = {name: own if own or name not in shapes else None for name, own in declared.items()}
    settled, unsettled = bind_sizes(ranked, shapes, dims, examples)
    if gaps := [f"{name} has the shape {shape_text(shape)}" for name, shape in unsettled.items()]:
        raise ValueError(f"The input {'; '.join(gaps)}. Give every open size a number.")
    return settled
