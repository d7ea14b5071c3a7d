"""Runs Apple's compiler in a child process: it holds the GIL for as long as it works and can abort."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxruntime_ep_coreml.coreml.cache.folder import Entry
from onnxruntime_ep_coreml.coreml.device import calls
from onnxruntime_ep_coreml.coreml.process.scheduler import scheduler
from onnxruntime_ep_coreml.coreml.settings import LoadOptions
from onnxruntime_ep_coreml.coreml.status import ComputePlan, PlannedOp

_TIME_LIMIT = 1800  # seconds; large models take minutes for the Neural Engine
_POLL = 0.1  # seconds between looks at whether the interpreter is exiting


class CompileError(RuntimeError):
    """Core ML refused the program, or its process died."""


def compile_entry(entry: Entry, options: LoadOptions) -> None:
    """Compiles the entry's package and tries it once. The caller holds the entry's build lock."""
    with entry.compiling() as package:
        _ask(calls.request("compile", [package, entry.compiled], options), entry)


def compute_plan(entry: Entry, options: LoadOptions, nodes: Mapping[str, str]) -> ComputePlan:
    """`nodes` gives the ONNX node of each MIL value. Nobody else may be using the entry's scratch folder."""
    try:
        rows = _ask(calls.request("plan", [entry.compiled], options), entry)
    except (CompileError, OSError) as error:
        return ComputePlan(unavailable=str(error))
    ops = (PlannedOp(nodes.get(name) or name, op.rpartition(".")[2], *rest) for name, op, *rest in rows)
    return ComputePlan(tuple(ops))


def _ask(request: str, entry: Entry) -> Any:
    # In a bundled application, sys.executable would start the application again.
    has_interpreter = sys.executable and not getattr(sys, "frozen", False)
    answer = _ask_child(request, entry) if has_interpreter else calls.answer(request)
    if "error" in answer:
        raise CompileError(answer["error"])
    return answer["result"]


def _ask_child(request: str, entry: Entry) -> Any:
    """Unlike multiprocessing, `-m` does not import the user's script, so that needs no main guard."""
    shutil.rmtree(entry.scratch, ignore_errors=True)
    entry.scratch.mkdir()
    answer = entry.scratch / "answer.json"
    path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
    try:
        with tempfile.TemporaryFile(dir=entry.scratch) as log:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", calls.__name__, request, str(answer)],
                env={**os.environ, "PYTHONPATH": path, "TMPDIR": str(entry.scratch)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=entry.locks,  # if we are killed, the entry stays locked until the child ends
            )
            status = _wait(child)
            if status == 0 and answer.exists():
                return json.loads(answer.read_text())
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().splitlines()[-1:]
    finally:
        shutil.rmtree(entry.scratch, ignore_errors=True)
    ending = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"
    message = ": ".join([f"the compiler's process ended with {ending}", *last_words])
    # Ctrl-C and the like say nothing about the program.
    interrupted = -status in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)
    raise (InterruptedError if interrupted else CompileError)(message)


def _wait(child: subprocess.Popen[bytes]) -> int:
    try:
        for _ in range(int(_TIME_LIMIT / _POLL)):
            scheduler.check_running()
            try:
                return child.wait(_POLL)
            except subprocess.TimeoutExpired:
                continue
        raise CompileError(f"the compiler did not finish in {_TIME_LIMIT} seconds")
    finally:
        child.kill()
        child.wait()
