"""Works out every input's shape from those that a user gives and the sizes that the model declares."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

Shapes: TypeAlias = Mapping[str, Sequence[int]]
Declared: TypeAlias = Sequence[int | str | None]  # as InferenceSession.get_inputs gives it


def shape_text(shape: Declared | None) -> str:
    if shape is None:
        return "[unknown rank]"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def check_known(given: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f'The model has no {kind} "{name}". It has: {", ".join(known) or "none"}.')


def _check_fits(name: str, shape: Sequence[int], declared: Declared) -> None:
    """ONNX Runtime shows an unknown rank as it does a scalar, so no shape contradicts that."""
    pairs = zip(declared, shape, strict=False)
    agrees = all(not isinstance(fixed, int) or fixed == size for fixed, size in pairs)
    if min(shape, default=0) < 0 or (declared and (len(shape) != len(declared) or not agrees)):
        raise ValueError(
            f"The input {name} has the shape {shape_text(declared)}, so it cannot be {shape_text(shape)}."
        )


def resolve_shapes(
    declared: Mapping[str, Declared], shapes: Shapes, dims: Mapping[str, int]
) -> dict[str, tuple[int, ...]]:
    """A shape that is given binds its symbolic sizes for the other inputs. Raises ValueError for a gap."""
    symbols = sorted({size for shape in declared.values() for size in shape if isinstance(size, str)})
    check_known(shapes, declared, "input")
    check_known(dims, symbols, "symbolic size")
    resolved = {name: tuple(map(int, shape)) for name, shape in shapes.items()}
    sizes: dict[str, int] = {}
    for name, shape in resolved.items():
        sizes |= {key: size for key, size in zip(declared[name], shape, strict=False) if isinstance(key, str)}
    sizes |= {key: int(size) for key, size in dims.items()}
    gaps = []
    for name, written in declared.items():
        if name not in resolved:
            bound = [sizes.get(size, size) if isinstance(size, str) else size for size in written]
            resolved[name] = tuple(size for size in bound if isinstance(size, int))
            if len(resolved[name]) < len(bound):
                gaps.append(f"{name} has the shape {shape_text(bound)}")
                continue
        _check_fits(name, resolved[name], written)
    if gaps:
        raise ValueError(f"The input {'; '.join(gaps)}. Give every open size a number.")
    return {name: resolved[name] for name in declared}
