"""Keeps glibc from handing a step's memory back to the kernel, only to fault it in again in the next."""

import ctypes
import os
import platform
import threading
from functools import cache

import psutil

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MIB = 1 << 20

_is_tuned = threading.Event()


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _left_to_the_user() -> bool:
    return (
        os.environ.get("ABREAST_TUNE_MALLOC") == "0"
        or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
        or any(f"MALLOC_{name}_" in os.environ for name in ("TRIM_THRESHOLD", "TOP_PAD", "MMAP_THRESHOLD", "MMAP_MAX"))
    )


def keep_freed_memory() -> bool:
    """Let this process's heap keep up to 1 GiB, or a sixteenth of the machine, free. Returns whether it now does."""
    glibc = _glibc()
    if glibc is None or _left_to_the_user():
        return False
    glibc.mallopt(_M_TRIM_THRESHOLD, min(1024 * _MIB, psutil.virtual_memory().total // 16))
    glibc.mallopt(_M_TOP_PAD, 16 * _MIB)
    # The most that glibc would move up to by itself. Larger blocks fragment the heap by several times their size.
    glibc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
    _is_tuned.set()
    return True


def stop_keeping_freed_memory() -> None:
    """Let the heap shrink again. glibc no longer adjusts its thresholds, so they get the most that it would reach."""
    if _is_tuned.is_set() and (glibc := _glibc()) is not None:
        _is_tuned.clear()
        glibc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)
        glibc.mallopt(_M_TOP_PAD, _MIB // 8)


def return_freed_memory() -> None:
    """Give the kernel what the heap holds free, after work whose memory a training step will not reuse."""
    glibc = _glibc()
    if glibc is not None:
        glibc.malloc_trim(0)
