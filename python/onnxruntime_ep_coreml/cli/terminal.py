"""What the commands print, and how they end. Results go to standard output, all else to standard error."""

import enum
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box, filesize
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from onnxruntime_ep_coreml._results import as_json_value, printable, versions

_FUSED_NODE = re.compile(r"Non-zero status code returned while running \S*CoreMLPlugin.*? Status Message: ")
_UNLIMITED_WIDTH = 10_000  # a pipe gets each row on one line


class Status(enum.IntEnum):
    """The exit codes."""

    OK = 0
    CHECK_FAILED = 1
    BAD_INPUT = 2
    FAILED = 3
    INCONCLUSIVE = 4


class BadInputError(ValueError):
    """A flag or a file is wrong. The message says which, and what to do."""


@contextmanager
def as_bad_input() -> Iterator[None]:
    """For a call whose ValueError means that a flag or a file is wrong."""
    try:
        yield
    except ValueError as error:
        raise BadInputError(str(error)) from error


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    return console


def say(text: str = "", style: str | None = None, *, stderr: bool = False) -> None:
    lines = "\n".join(map(printable, text.split("\n")))
    _console(stderr=stderr).print(lines, style=style, soft_wrap=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A heading that begins with ">" aligns its column to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        right = heading.startswith(">")
        table.add_column(
            heading.removeprefix(">"), justify="right" if right else "left", overflow="fold", no_wrap=right
        )
    for row in rows:
        table.add_row(*map(printable, row))
    _console().print(table)


def show_json(result: Any) -> None:
    """Print a dataclass or a mapping as one JSON object."""
    sys.stdout.write(json.dumps(versions() | as_json_value(result), indent=2) + "\n")


@contextmanager
def progress(description: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner on a terminal while the block runs. It yields a function that changes the text."""
    console = _console(stderr=True)
    with Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,  # drawing competes with what is being timed
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as display:
        task = display.add_task(printable(description))
        yield lambda text: display.update(task, description=printable(text))


def check_writable(path: Path, flag: str, model: Path | None = None) -> None:
    """Refuse a file to be written before the work that fills it."""
    if path.is_dir():
        raise BadInputError(f"{flag} needs the name of a file, but {path} is a folder.")
    if not path.parent.is_dir():
        raise BadInputError(f"{flag} cannot write {path}: the folder {path.parent} does not exist.")
    if path.suffix.lower() in (".onnx", ".ort") or (model and path.exists() and path.samefile(model)):
        raise BadInputError(f"{flag} names the file to write, and {path} is a model. Give it another name.")


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def byte_count(count: int) -> str:
    return filesize.decimal(count)


def one_line(message: str) -> str:
    """Without ONNX Runtime's status codes, and its places in its own source."""
    noise = r"\[ONNXRuntimeError\] : \d+ : \w+ : |/onnxruntime_src/\S+:\d+ (?:[^()]*\(.*?\)(?: const)? )?"
    message = re.sub(r"(?<=[\w)])\n", ". ", message.strip())
    return " ".join(re.sub(noise, "", _FUSED_NODE.sub("", message)).split())
