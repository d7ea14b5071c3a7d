"""Reads a table of numbers, as spreadsheets, pandas and numpy.savetxt write it."""

import csv
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_coreml._results import counted
from onnxruntime_ep_coreml.cli.flags import read_number

# 1,234 could as well have a thousands separator, so it alone does not show a decimal comma.
_DECIMAL_COMMA = re.compile(r"[-+−]?(?![1-9]\d{0,2},\d{3}$)\d*,\d+([eE][-+]?\d+)?")
_COMMENT = re.compile(r"#(\s|$)")  # but not a spreadsheet's #DIV/0!
_LETTER = re.compile(r"[^\W\d]")


def _delimiter(lines: list[str]) -> str:
    """A title may hold any character, so a delimiter must be in half of the lines."""
    filled = [line for line in lines if line.strip()]
    return next((each for each in ";\t," if 2 * sum(each in line for line in filled) >= len(filled)), " ")


def _rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its line number."""
    reader = csv.reader(
        map(str.strip, lines) if delimiter == " " else lines, delimiter=delimiter, skipinitialspace=True
    )
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def _is_name(cell: str) -> bool:
    try:
        read_number(cell)
    except ValueError:
        return bool(_LETTER.search(cell))
    return False


def _is_heading(cells: list[str]) -> bool:
    """pandas numbers the columns that have no names, and leaves the cell above its index empty."""
    numbered = ["", *map(str, range(len(cells) - 1))]
    return cells == numbered or all(map(_is_name, filter(None, cells)))


def _number(cell: str, line: int, *, decimal_comma: bool) -> float:
    if decimal_comma and "." in cell:
        raise ValueError(f'line {line} has "{cell}", where other numbers have a decimal comma')
    try:
        return read_number(cell.replace(",", ".") if decimal_comma else cell)
    except ValueError:
        found = f'"{cell}"' if cell else "an empty cell"
        raise ValueError(f"line {line} has {found}, where a number such as 1234.5 is needed") from None


def read_table(text: str) -> tuple[list[str], list[NDArray[Any]]]:
    """The columns' names, if they have any, and the columns. Raises ValueError naming the line at fault."""
    lines = ["" if _COMMENT.match(line) else line for line in text.splitlines()]
    delimiter = _delimiter(lines)
    rows = list(_rows(lines, delimiter))
    start = next((i for i, (_, cells) in enumerate(rows) if not _is_heading(cells)), None)
    if start is None:
        raise ValueError("it has no row of numbers")
    header = rows[start - 1][1] if start else []
    is_title = len(header) < len(rows[start][1]) or (delimiter == " " and len(header) > len(rows[start][1]))
    first_line, first_cells = rows[start if is_title else start - 1]
    header, rows, width = [] if is_title else header, rows[start:], len(first_cells)
    for line, cells in rows:
        if len(cells) != width:
            raise ValueError(
                f"line {line} has {counted(len(cells), 'value')}, but line {first_line} has {width}"
            )
    # An unnamed first column labels the rows.
    first = 1 if header and not header[0] else 0
    decimal_comma = delimiter in ";\t" and any(
        _DECIMAL_COMMA.fullmatch(cell) for _, cells in rows for cell in cells
    )
    numbers = [
        [_number(cell, line, decimal_comma=decimal_comma) for cell in cells[first:]] for line, cells in rows
    ]
    return header[first:], [np.array(column) for column in zip(*numbers, strict=True)]
