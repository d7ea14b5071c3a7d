"""`ort-coreml run`."""

import json
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from onnxruntime_ep_coreml.cli import flags
from onnxruntime_ep_coreml.cli.terminal import BadInputError, check_writable
from onnxruntime_ep_coreml.launch.script import run_script

# Whatever follows the script's name is the script's.
SETTINGS = {"allow_interspersed_args": False}


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGUMENTS]", help="A Python file or command.", show_default=False),
    ],
    module: Annotated[bool, typer.Option("--module", "-m", help="SCRIPT is a module's name.")] = False,
    option: flags.OptionFlag = None,
    report: Annotated[Path | None, typer.Option(help="Write the report here, not to standard error.")] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Run an unchanged Python script and its workers on the provider, then report what ran where.

    The script keeps its output and its exit code.

    Example: ort-coreml run --option Precision=Float16 app.py
    """
    options = flags.read_options(option)
    if report:
        check_writable(report, "--report")
        if report.suffix == ".py":
            raise BadInputError(f"--report names the file to write, and {report} is a script.")
    name, *arguments = command
    result = run_script([*(["-m", name] if module else [_find(name)]), *arguments], options)
    text = json.dumps(result.to_dict(), indent=2) if as_json else str(result)
    if report:
        report.write_text(text + "\n", encoding="utf-8")
    else:
        print(text, file=sys.stderr)
    raise typer.Exit(result.exit_code)


def _find(name: str) -> str:
    if Path(name).exists():
        return name
    if found := shutil.which(name):
        with Path(found).open("rb") as file:
            start = file.read(512)
        if start.startswith(b"#!") and b"python" in start:
            return found
        raise BadInputError(f"{name} is not a Python script. Name the script, as in: ort-coreml run app.py")
    raise BadInputError(f"There is no script {name}. For a module, write: ort-coreml run -m {name}")
