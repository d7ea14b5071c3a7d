"""Puts a benchmark's tables between the marks that a page of the manual keeps for it."""

from collections.abc import Iterable, Sequence
from pathlib import Path

END = "<!-- to here -->"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["-", *["-:"] * (len(header) - 1)]
    return "\n".join(f"|{'|'.join(row)}|" for row in [header, rule, *rows])


def write(page: Path, command: str, sections: Sequence[str]) -> None:
    text, begin = page.read_text(encoding="utf-8"), f"<!-- {command} writes from here -->"
    start = text.index(begin)
    parts = [text[:start] + begin, *sections, text[text.index(END, start) :]]
    page.write_text("\n\n".join(parts), encoding="utf-8")
