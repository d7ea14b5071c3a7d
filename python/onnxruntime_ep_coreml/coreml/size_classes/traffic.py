"""Learns from a partition's runs which of its sizes vary, and how the others follow them.

A model does not say that its mask is as long as its cache plus its tokens, and many of the sizes that it
leaves open never change. But the size lists that have come span an affine space, which shows both.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fractions import Fraction

Sizes = tuple[float, ...]
# For each free size, by its index: how much every size grows when that one grows by 1.
Variables = dict[int, list[Fraction | int]]

_MAX_ORDERS = 16


def moved(sizes: Sizes, variables: Variables, targets: Mapping[int, float]) -> Sizes:
    """`sizes` with some free ones set to `targets`, and the dependent ones following."""
    result = list(sizes)
    for index, target in targets.items():
        step = _exact(target) - _exact(sizes[index])
        for i, rate in enumerate(variables[index]):
            if rate and step:
                result[i] = float(_exact(result[i]) + rate * step)
    return tuple(result)


def _exact(number: float | Fraction) -> Fraction | int:
    return int(number) if number == int(number) else Fraction(number)


class Traffic:
    def __init__(self, points: Iterable[Iterable[float]] = ()) -> None:
        self.points: list[Sizes] = [tuple(point) for point in points]  # none follows from the others
        self._by_order: dict[tuple[int, ...], Variables] = {}

    @property
    def dimensions(self) -> int:
        """How many sizes vary independently."""
        return len(self.points) - 1

    def observe(self, sizes: Sizes) -> bool:
        """Returns whether these sizes showed something new."""
        if self.points:
            variables = self.variables(sizes)
            if moved(self.points[0], variables, {index: sizes[index] for index in variables}) == sizes:
                return False
        self.points.append(sizes)
        self._by_order.clear()
        return True

    def variables(self, sizes: Sizes) -> Variables:
        """Of sizes that depend on each other the smallest are the free ones: the cache, not its mask."""
        order = tuple(sorted(range(len(sizes)), key=sizes.__getitem__))
        if order not in self._by_order:
            if len(self._by_order) >= _MAX_ORDERS:
                self._by_order.clear()
            self._by_order[order] = self._eliminate(order)
        return self._by_order[order]

    def _eliminate(self, order: tuple[int, ...]) -> Variables:
        """Gauss-Jordan elimination of the differences between the points, with pivots taken in `order`."""
        first, *others = self.points
        rows = [[Fraction(a) - Fraction(b) for a, b in zip(point, first, strict=True)] for point in others]
        pivots: dict[int, list[Fraction]] = {}
        for column in order:
            if not (found := next((row for row in rows if row[column]), None)):
                continue
            rows.remove(found)
            pivot = [each / found[column] for each in found]
            for row in (*rows, *pivots.values()):
                row[:] = [each - row[column] * rate for each, rate in zip(row, pivot, strict=True)]
            pivots[column] = pivot
        return {column: [_exact(rate) for rate in pivots[column]] for column in sorted(pivots)}
