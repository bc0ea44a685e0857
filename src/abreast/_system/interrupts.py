"""This module keeps Ctrl-C out of the moments at which it would leave a thread's settings half restored.

Python raises `KeyboardInterrupt` wherever the main thread happens to be. At the start of an `__exit__`, that leaves
a torch mode switched on, or OpenMP's threads asleep, for the rest of a notebook's life. A split call enters dozens of
contexts, and users interrupt it in order to go on afterwards.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import os
import signal
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")

_DELICATE = frozenset(["__enter__", "__exit__", "enter_context", "__del__"])
_FINALIZER = weakref.finalize.__call__.__code__  # In which the interrupt would also be lost.
_DELAY, _MOST_DELAYS = 0.002, 50


def run_interruptibly(action: Callable[..., Result], *args: Any) -> Result:
    """Call `action`. A Ctrl-C that falls into the entering or leaving of a context is sent again a moment later."""
    theirs = _signal.getsignal(signal.SIGINT)  # `signal` tries to make an enum of each handler, which is slow.
    if not callable(theirs) or threading.current_thread() is not threading.main_thread():
        return action(*args)
    delays = 0

    def ours(number: int, frame: FrameType | None) -> None:
        nonlocal delays
        if delays < _MOST_DELAYS and _is_delicate(frame):
            delays += 1
            _thread.start_new_thread(_send_again, ())  # `threading` takes locks that this thread may be holding.
        else:
            signal.signal(signal.SIGINT, theirs)
            theirs(number, frame)

    try:
        vars(ours)["users"] = theirs
        _signal.signal(signal.SIGINT, ours)
        return action(*args)
    finally:
        if (latest := _signal.signal(signal.SIGINT, theirs)) is not ours and latest is not None:
            _signal.signal(signal.SIGINT, latest)


class InterruptListener:
    """This tells another thread of a Ctrl-C that the main thread, blocked in C, has not been able to handle."""

    def __init__(self) -> None:
        self._reader, self._writer = ends = os.pipe()
        for end in ends:
            os.set_blocking(end, False)
            weakref.finalize(self, os.close, end)
        self._earlier_writer = -1
        self._count, self._enough = 0, 1

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Have Python note every signal in our pipe. An event loop that had it do so in its own still hears of them."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # A handler of the user's may only ask to stop after this step. Then it takes a second Ctrl-C.
        handler = _signal.getsignal(signal.SIGINT)
        self._count, self._enough = 0, 1 if getattr(handler, "users", handler) is signal.default_int_handler else 2
        self._earlier_writer = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(self._earlier_writer, warn_on_full_buffer=False)
            self.has_come()
            self._count = 0

    def has_come(self) -> bool:
        with suppress(OSError):
            numbers = os.read(self._reader, 256)
            self._count += numbers.count(signal.SIGINT)
            if self._earlier_writer != -1:
                os.write(self._earlier_writer, numbers)
        return self._count >= self._enough


def _is_delicate(frame: FrameType | None) -> bool:
    """Tell whether `frame` is entering or leaving a context, or in a finalizer, below `run_interruptibly`."""
    if frame is None:  # `walk_stack` would take that for the current stack.
        return False
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_code is run_interruptibly.__code__:
            break
        if caller.f_code.co_name in _DELICATE or caller.f_code is _FINALIZER:
            return True
    return False


def _send_again() -> None:
    time.sleep(_DELAY)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
