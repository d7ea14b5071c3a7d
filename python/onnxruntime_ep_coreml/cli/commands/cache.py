"""`ort-coreml cache`."""

import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from onnxruntime_ep_coreml._results import counted
from onnxruntime_ep_coreml.cli import flags
from onnxruntime_ep_coreml.cli.terminal import BadInputError, byte_count, say, show_json, show_table
from onnxruntime_ep_coreml.coreml.cache.folder import Cache


def cache(
    action: Annotated[Literal["list", "clear"], typer.Argument(case_sensitive=False)] = "list",
    directory: Annotated[Path | None, typer.Option(help="By default, the user's cache folder.")] = None,
    option: flags.OptionFlag = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """List the compiled models, or clear them. Those that a session has loaded stay.

    Example: ort-coreml cache clear
    """
    chosen = directory or flags.read_options(option, must_be_available=False).get("ModelCacheDirectory")
    store = Cache(chosen)
    if chosen and not store.directory.is_dir():
        raise BadInputError(f"There is no folder {store.directory}.")
    freed = store.clear() if action == "clear" else None
    entries, size = store.entries()[::-1], store.size()
    if as_json:
        show_json({"directory": store.directory, "bytes": size, "freed_bytes": freed, "entries": entries})
        return
    if freed is not None:
        say(f"Freed {byte_count(freed)}.")
    elif entries:
        rows = [
            (time.strftime("%Y-%m-%d %H:%M", time.localtime(e.last_used)), byte_count(e.bytes), e.description)
            for e in entries
        ]
        show_table(["Last used", ">Size", "Program"], rows)
        say()
    say(f"{counted(len(entries), 'program')}, {byte_count(size)} on disk, in {store.directory}")
