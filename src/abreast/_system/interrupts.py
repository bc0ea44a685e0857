"""This module keeps Ctrl-C out of the moments at which it would leave a thread's settings half restored.

Python raises `KeyboardInterrupt` wherever the main thread happens to be. At the start of an `__exit__`, that leaves
a torch mode switched on, or OpenMP's threads asleep, for the rest of a notebook's life. A split call enters dozens of
contexts, and users interrupt it in order to go on afterwards.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import signal
import threading
import time
import traceback
import weakref
from collections.abc import Callable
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
        _signal.signal(signal.SIGINT, ours)
        return action(*args)
    finally:
        if (latest := _signal.signal(signal.SIGINT, theirs)) is not ours and latest is not None:
            _signal.signal(signal.SIGINT, latest)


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
