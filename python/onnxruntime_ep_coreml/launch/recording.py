"""In each process of a launched script: prefers the provider, and saves each session's report."""

from __future__ import annotations

import contextlib
import functools
import json
import multiprocessing.util
import os
import threading
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxruntime_ep_coreml._provider.prefer import Rule, enforce
from onnxruntime_ep_coreml._provider.registration import register
from onnxruntime_ep_coreml._provider.session import core_session
from onnxruntime_ep_coreml._tools.report import core_report

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

OPTIONS_VARIABLE = "ORT_COREML_RUN_OPTIONS"
FOLDER_VARIABLE = "ORT_COREML_RUN_FOLDER"
# Pools end their workers with a signal, so reports are also saved between runs, in this share of the time.
_SAVING_SHARE = 0.01

_records: weakref.WeakKeyDictionary[InferenceSession, _Record] = weakref.WeakKeyDictionary()


class _Record:
    """It outlives its session just long enough to save the last report."""

    def __init__(self, session: InferenceSession, model: object, folder: Path) -> None:
        self._core_session = core_session(session)
        self._model = "a model in memory" if isinstance(model, bytes) else str(model)
        self._folder = folder
        self._name = f"{time.time_ns()}-{id(self)}"
        self._process = 0  # that last used the session; a forked child inherits this record
        self._due = 0.0
        weakref.finalize(session, self.save_last)
        self.note_use()
        self._due = 0.0

    def note_use(self) -> None:
        if self._process != os.getpid():
            self._process, self._due = os.getpid(), 0.0
            _save_at_worker_exit(self._process)
        if (start := time.monotonic()) >= self._due:
            self._save(final=False)
            self._due = start + (time.monotonic() - start) / _SAVING_SHARE

    def save_last(self) -> None:
        if self._process == os.getpid():
            self._save(final=True)

    def _save(self, *, final: bool) -> None:
        result = core_report(self._core_session)
        fields = {"process": self._process, "model": self._model, "final": final}
        path = self._folder / f"{self._name}-{self._process}.json"
        draft = path.with_suffix(f".{threading.get_ident()}")
        with contextlib.suppress(OSError):  # a process may outlive the launcher and its folder
            draft.write_text(json.dumps(fields | {"text": str(result), "report": result.to_dict()}))
            draft.replace(path)


@functools.cache
def _save_at_worker_exit(process: int) -> None:
    """Forked workers skip `atexit`."""

    def save_all() -> None:
        for record in list(_records.values()):
            record.save_last()

    multiprocessing.util.Finalize(None, save_all, exitpriority=0)


@functools.cache
def start() -> None:
    from onnxruntime import InferenceSession

    if FOLDER_VARIABLE not in os.environ:
        return
    folder, run = Path(os.environ[FOLDER_VARIABLE]), InferenceSession.run

    def caught(session: InferenceSession, model: object) -> None:
        _records[session] = _Record(session, model, folder)

    @functools.wraps(run)
    def run_and_note(self: InferenceSession, *arguments: Any, **keywords: Any) -> Any:
        outputs = run(self, *arguments, **keywords)
        if record := _records.get(self):
            record.note_use()
        return outputs

    InferenceSession.run = run_and_note
    register()
    enforce(Rule(json.loads(os.environ[OPTIONS_VARIABLE]), caught))
