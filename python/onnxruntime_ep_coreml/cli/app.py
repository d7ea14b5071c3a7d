"""The list of commands, and the one place where an error becomes a line and an exit code."""

import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from onnxruntime_ep_coreml._results import installed_version
from onnxruntime_ep_coreml.cli.commands import (
    bench,
    cache,
    compile,
    doctor,
    explain,
    export,
    profile,
    run,
    selftest,
    verify,
)
from onnxruntime_ep_coreml.cli.flags import rejoin_sizes
from onnxruntime_ep_coreml.cli.terminal import BadInputError, Status, one_line, say
from onnxruntime_ep_coreml.coreml.status import CoreMLWarning

app = typer.Typer(
    help="See, check and ship what the Core ML provider does with an ONNX model.",
    epilog="Example: ort-coreml explain model.onnx",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"ort-coreml {installed_version()}")
        raise typer.Exit


@app.callback()
def _shared_flags(
    version: Annotated[
        bool,
        typer.Option(
            "--version", "-V", callback=_show_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    pass


app.command(short_help="Show the partitions, and why each boundary exists.")(explain.explain)
app.command(short_help="Compare results with ONNX Runtime's, as in fp16.")(verify.verify)
app.command(short_help="Time the provider beside ONNX Runtime, or tune its options.")(bench.bench)
app.command(short_help="Show which nodes cost most.")(profile.profile)
app.command()(export.export)
app.command("compile", short_help="Fill the cache ahead of time.")(compile.compile_ahead)
app.command()(cache.cache)
app.command(context_settings=run.SETTINGS)(run.run)
app.command(short_help="Show versions, devices, and which options work here.")(doctor.doctor)
app.command(short_help="Check every op on each compute unit.")(selftest.selftest)

# ONNX Runtime's codes for a model or an input that it refuses.
_REFUSED = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : (INVALID_|NO_SUCHFILE|NOT_IMPLEMENTED|FAIL : Load model)"
)
_UNEXPECTED = (LookupError, TypeError, AttributeError, ArithmeticError)  # their text alone says nothing


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    say(f"Warning: {one_line(str(message))}", "yellow", stderr=True)


def dispatch(arguments: Sequence[str] | None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with warnings.catch_warnings():
            if words[0] != "run":  # the rest of that belongs to a script
                words = rejoin_sizes(words)
                warnings.simplefilter("default", CoreMLWarning)
                warnings.showwarning = _show_warning
            return int(app(words, prog_name="ort-coreml", standalone_mode=False) or Status.OK)
    except typer.TyperException as error:
        message, status = f"{error.format_message().rstrip('.')}. See --help.", Status.BAD_INPUT
    except Exception as error:
        if os.environ.get("ORT_COREML_TRACEBACK"):
            raise
        is_bad_input = isinstance(error, BadInputError) or _REFUSED.match(str(error))
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"Cannot use {error.filename}: {error.strerror}."
        elif not message or isinstance(error, _UNEXPECTED):
            message = f"Unexpected {error!r}. Set ORT_COREML_TRACEBACK=1 to see where."
        status = Status.BAD_INPUT if is_bad_input else Status.FAILED
    say(f"Error: {one_line(message)}", "red", stderr=True)
    return status
