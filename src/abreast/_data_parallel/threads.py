"""Keeps long-lived threads: one for each replica that needs one, and a watchdog.

A replica keeps its thread from call to call, and with it cuDNN's tuned plans and the libraries' handles, which are
per thread.
"""

import concurrent.futures
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from queue import SimpleQueue

from .._system.waiting import TICK

_FUTURES = os.path.dirname(concurrent.futures.__file__)

_Job = tuple[Callable[[], int], SimpleQueue[int]]


class _Threads:
    """The process's idle replica threads, by rank, and the checks that the watchdog makes."""

    def __init__(self) -> None:
        self.idle: defaultdict[int, list[SimpleQueue[_Job]]] = defaultdict(list)
        self.checks: set[Callable[[], None]] = set()
        self.has_checks = threading.Event()
        self.lacks_watchdog = threading.Lock()


_threads = _Threads()


@cache
def _guard_forks() -> None:
    """Have a forked child forget the threads, since it has none of them."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _Threads.__init__(_threads))


def start(rank: int, work: Callable[[], int], outbox: SimpleQueue[int]) -> None:
    """Do `work` on the thread of replica `rank`, and put its result in `outbox`.

    If that thread is busy, as in a nested call, another one is started.
    """
    try:
        inbox = _threads.idle[rank].pop()
    except IndexError:
        _guard_forks()
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(rank, inbox), name=f"abreast DataParallel {rank}", daemon=True).start()
    inbox.put((work, outbox))


def _serve(rank: int, inbox: SimpleQueue[_Job]) -> None:
    while True:
        work, outbox = inbox.get()
        result = work()
        del work
        _threads.idle[rank].append(inbox)  # Before the caller can go on, and ask for a thread again.
        outbox.put(result)


@contextmanager
def every_tick(check: Callable[[], None]) -> Iterator[None]:
    """Have the watchdog call `check` on every tick, for as long as this context lasts."""
    _guard_forks()
    if _threads.lacks_watchdog.acquire(blocking=False):
        threading.Thread(target=_watch, name="abreast DataParallel watchdog", daemon=True).start()
    _threads.checks.add(check)
    try:
        _threads.has_checks.set()
        yield
    finally:
        _threads.checks.discard(check)


def _watch() -> None:
    while _threads.has_checks.wait():
        time.sleep(TICK)
        _threads.has_checks.clear()
        if [check() for check in _threads.checks.copy()]:
            _threads.has_checks.set()


def is_waiting(thread: int) -> bool:
    """Tell whether a thread waits on a condition, as barriers, events and queues do. A future's does not count."""
    frame = sys._current_frames().get(thread)
    if frame is None or frame.f_code is not threading.Condition.wait.__code__:
        return False
    while frame.f_back is not None and frame.f_code.co_filename == threading.__file__:
        frame = frame.f_back
    return not frame.f_code.co_filename.startswith(_FUTURES)
