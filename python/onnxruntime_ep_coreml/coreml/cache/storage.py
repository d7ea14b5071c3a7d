"""The file operations that keep the cache sound between processes and after a crash."""

import fcntl
import json
import os
import shutil
import time
import uuid
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxruntime_ep_coreml.coreml.process.scheduler import scheduler

UNFINISHED_SUFFIX = ".unfinished"
_CHUNK = 1 << 20
_exclusive: set[int] = set()  # the descriptors through which this process holds an exclusive lock


@contextmanager
def _not_inherited(fd: int) -> Iterator[None]:
    """For an exclusive lock, which a forked child would otherwise share for as long as it lives."""
    _exclusive.add(fd)
    try:
        yield
    finally:
        _exclusive.discard(fd)
        fcntl.flock(fd, fcntl.LOCK_UN)  # the fork may have come before the descriptor was noted


def _drop_inherited_locks() -> None:
    """The descriptors stay open, on another file, so that whatever owns them can still close them."""
    while _exclusive:
        with Path(os.devnull).open() as nothing:
            os.dup2(nothing.fileno(), _exclusive.pop(), inheritable=False)


os.register_at_fork(after_in_child=_drop_inherited_locks)


class FolderLock:
    """A lock on a folder, which the system releases when the process dies and we when this object does."""

    def __init__(self, path: Path, mode: int) -> None:
        self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self.release = weakref.finalize(self, os.close, self.fd)
        self.release.atexit = False
        try:
            fcntl.flock(self.fd, mode)
            if not os.path.samestat(os.fstat(self.fd), path.stat()):
                raise FileNotFoundError(path)  # it was removed and made again while we waited
        except BaseException:
            fcntl.flock(self.fd, fcntl.LOCK_UN)  # closing is not enough if the process has forked
            self.release()
            raise


def keep(folder: Path) -> FolderLock:
    """Creates `folder` if need be. No process removes it while the result lives."""
    for _ in range(100):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return FolderLock(folder, fcntl.LOCK_SH)
        except (FileNotFoundError, FileExistsError):
            continue  # another process removed it in between
    raise OSError(f"cannot create the folder {folder}")


@contextmanager
def unless_kept(folder: Path) -> Iterator[bool]:
    """Gives whether nobody keeps `folder`. If so, nobody can start to until the block ends."""
    try:
        lock = FolderLock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        yield False
        return
    try:
        with _not_inherited(lock.fd):
            yield True
    finally:
        lock.release()


def remove_unless_kept(folder: Path) -> bool:
    with unless_kept(folder) as free:
        if free:
            shutil.rmtree(folder, ignore_errors=True)
        return free


@contextmanager
def writing(folder: Path) -> Iterator[int]:
    """Admits one writer to a folder that the caller keeps, and gives the lock's descriptor."""
    with (folder / "lock").open("a") as file, _not_inherited(file.fileno()):
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                scheduler.check_running()
                time.sleep(0.02)
        yield file.fileno()


def read_record(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        checksum, _, text = path.read_bytes().partition(b"\n")
        return dict(json.loads(text)) if int(checksum) == zlib.crc32(text) else {}
    except (OSError, ValueError, TypeError):
        return {}


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Replaces the file in one step, with a line that holds a CRC-32 and then the JSON that it covers."""
    text = json.dumps(record).encode()
    unfinished = path.with_name(uuid.uuid4().hex + UNFINISHED_SUFFIX)
    try:
        unfinished.write_bytes(b"%d\n%b" % (zlib.crc32(text), text))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def checksum(path: Path, start: int, end: int) -> int | None:
    """The CRC-32 of a range of bytes, or None if they cannot all be read."""
    crc = 0
    try:
        with path.open("rb") as file:
            file.seek(start)
            while start < end:
                chunk = file.read(min(_CHUNK, end - start))
                if not chunk:
                    return None
                crc, start = zlib.crc32(chunk, crc), start + len(chunk)
    except OSError:
        return None
    return crc
