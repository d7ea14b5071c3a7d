"""The sizes that a varying size is rounded up to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

# Short inputs cost little, so their classes double. From here each class is a half or a third larger than
# the last, which pads by a sixth on average.
_FINE_FROM = 64


def _default_steps() -> Iterator[int]:
    size = 4
    while True:
        yield size
        if size >= _FINE_FROM:
            yield size * 3 // 2
        size *= 2


@dataclass(frozen=True)
class Ladder:
    """The steps that the user gave, and the default ones beyond those."""

    given: Sequence[int] = ()

    def class_of(self, size: int) -> range:
        """The sizes that share a class with `size`, which is at least 2: 0 and 1 change a program's form."""
        lowest = 2
        for steps in (self.given, _default_steps()):
            for step in steps:
                if step >= size:
                    return range(lowest, step + 1)
                lowest = max(lowest, step + 1)
        raise AssertionError("the default steps do not end")


def read_ladders(option: str) -> dict[str, Ladder]:
    """By the name of a size, from SizeClasses in its canonical spelling. A list without a name has ""."""
    lists = (part.rpartition("=") for part in option.split(";") if option not in ("Auto", "Off"))
    return {name: Ladder(tuple(map(int, sizes.split(",")))) for name, _, sizes in lists}
