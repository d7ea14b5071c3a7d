"""What a fork means for Core ML and for our locks."""

import ctypes
import os
import threading

# From macOS's <sys/proc_info.h>. struct proc_bsdshortinfo is 16 words, of which pbsi_flags is the ninth.
_PROC_PIDT_SHORTBSDINFO = 13
_PROC_FLAG_EXEC = 0x4000
_INFO_WORDS = 16
_FLAGS_WORD = 8


def is_forked() -> bool:
    """On a Mac, whether this process came from a fork with no exec since.

    Objective-C aborts such a process if its parent had threads. The kernel is asked, because the fork may
    have come before this package was imported.
    """
    info = (ctypes.c_uint32 * _INFO_WORDS)()
    no_argument = ctypes.c_uint64(0)
    filled = ctypes.CDLL(None).proc_pidinfo(
        os.getpid(), _PROC_PIDT_SHORTBSDINFO, no_argument, info, ctypes.sizeof(info)
    )
    return filled == ctypes.sizeof(info) and not info[_FLAGS_WORD] & _PROC_FLAG_EXEC


def fork_safe_lock() -> threading.RLock:
    """A lock that `os.fork` waits for, so that no child inherits it held, or half of the work it guards.

    It lasts as long as the process, so make one per module and not per object.
    """
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
