"""Starts a script so that all its Python processes prefer the provider, and gathers their reports."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxruntime_ep_coreml._provider.options import parse_options
from onnxruntime_ep_coreml._results import Result, counted
from onnxruntime_ep_coreml.launch.recording import FOLDER_VARIABLE, OPTIONS_VARIABLE

_MAX_PRINTED = 12


@dataclass(frozen=True)
class CaughtSession:
    process: int
    model: str
    final: bool  # False if the process was killed, and so may have run more
    text: str  # the report, printed
    report: dict[str, Any]  # the same, as from Report.to_dict


@dataclass(frozen=True, repr=False)
class ScriptRun(Result):
    exit_code: int  # as a shell gives it
    sessions: tuple[CaughtSession, ...]  # oldest first

    def lines(self) -> Iterator[str]:
        if not self.sessions:
            yield "The script opened no ONNX Runtime session that the provider could take."
        for session in self.sessions[:_MAX_PRINTED]:
            ending = "" if session.final else ", which was stopped and may have run more"
            yield ""
            yield f"{session.model}, in process {session.process}{ending}"
            yield from session.text.splitlines()
        if others := len(self.sessions[_MAX_PRINTED:]):
            yield ""
            yield f"And {counted(others, 'more session')}; --json gives them all."


def run_script(arguments: Sequence[str], options: Mapping[str, object] | None = None) -> ScriptRun:
    """Run `python *arguments` on this process's streams. Call it from the main thread."""
    parsed = parse_options(options or {})
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("startup")), os.getenv("PYTHONPATH")]))
    with tempfile.TemporaryDirectory(prefix="ort-coreml-run-", ignore_cleanup_errors=True) as folder:
        variables = {"PYTHONPATH": path, OPTIONS_VARIABLE: json.dumps(parsed), FOLDER_VARIABLE: folder}
        status = _wait(
            subprocess.Popen([sys.executable, *arguments], env=os.environ | variables, close_fds=False)
        )
        files = sorted(Path(folder).glob("*.json"))
        sessions = tuple(CaughtSession(**json.loads(file.read_text())) for file in files)
    return ScriptRun(128 - status if status < 0 else status, sessions)


def _wait(child: subprocess.Popen[bytes]) -> int:
    """The script decides what a signal means. A terminal sends Ctrl-C to it too, so that is not passed on."""
    earlier = {
        signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: child.terminate()),
    }
    try:
        return child.wait()
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
