"""The process's one background compiler: a job at a time, the hottest first."""

import atexit
import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(eq=False)
class Job:
    owner: object
    heat: Callable[[], float]
    work: Callable[[], None]  # it reports its own failures


class Scheduler:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        # Re-entrant, because the garbage collector can drop a session at any point.
        self._changed = threading.Condition(threading.RLock())
        self._queued: list[Job] = []
        self._current: Job | None = None
        self._exiting = False

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._exiting:
                return
            if self._current:
                self._queued.append(job)
                return
            self._current = job
            try:
                threading.Thread(target=self._work, name="ort-coreml compiler", daemon=True).start()
            except RuntimeError:
                self._current = None
                raise

    def cancel(self, job: Job) -> None:
        """A job that has begun goes on, so that even a short session fills the cache."""
        with self._changed:
            if job in self._queued:
                self._queued.remove(job)
                self._changed.notify_all()

    def wait(self, owner: object, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(
                lambda: not any(job and job.owner is owner for job in (self._current, *self._queued)), timeout
            )

    def check_running(self) -> None:
        """Whatever waits for long calls this now and then, so that the interpreter can exit promptly."""
        if self._exiting:
            raise InterruptedError("Python is exiting")

    def _work(self) -> None:
        job = self._current
        while job:
            try:
                job.work()
            except Exception:  # later jobs, and Python's exit, wait for this thread
                logging.getLogger("onnxruntime_ep_coreml").exception("A background compile ended badly")
            finally:
                job = None  # frees its weights while exit still waits for this thread
                job = self._advance()

    def _advance(self) -> Job | None:
        with self._changed:
            self._current = job = max(tuple(self._queued), key=lambda job: job.heat(), default=None)
            if job:
                self.cancel(job)
            self._changed.notify_all()
            return job

    def _exit(self) -> None:
        """Python would otherwise stop the thread wherever it is, which aborts the process inside C++."""
        with self._changed:
            self._exiting = True
            self._queued.clear()
            self._changed.wait_for(lambda: self._current is None)


scheduler = Scheduler()
atexit.register(scheduler._exit)
os.register_at_fork(after_in_child=scheduler._reset)
