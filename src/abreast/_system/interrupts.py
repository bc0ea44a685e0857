"""This module keeps Ctrl-C and alarms out of the moments at which they would leave a thread's settings half restored.

Python raises `KeyboardInterrupt` wherever the main thread happens to be. At the start of an `__exit__`, that leaves
a torch mode switched on, or OpenMP's threads asleep, for the rest of a notebook's life. A split call enters dozens of
contexts, and users interrupt it in order to go on afterwards.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import math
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

_SIGNALS = [it for it in signal.Signals if it.name in ("SIGINT", "SIGALRM")]
"""Those whose handlers raise so that the program can catch that and go on."""
_DELICATE = frozenset(["__enter__", "__exit__", "enter_context", "__del__"])
_FINALIZER = weakref.finalize.__call__.__code__  # In which the interrupt would also be lost.
_DELAY, _MOST_DELAYS = 0.002, 50


def run_interruptibly(action: Callable[..., Result], *args: Any) -> Result:
    """Call `action`. A signal that falls into the entering or leaving of a context is sent again a moment later."""
    if threading.current_thread() is not threading.main_thread():
        return action(*args)
    # `signal` tries to make an enum of each handler, which is slow.
    theirs = {int(number): it for number in _SIGNALS if callable(it := _signal.getsignal(number))}
    delayed, delays = list[int](), 0

    def ours(number: int, frame: FrameType | None) -> None:
        nonlocal delays
        if delays < _MOST_DELAYS and _is_delicate(frame):
            delays += 1
            delayed.append(number)
            # `threading` takes locks that this thread may be holding.
            _thread.start_new_thread(_send_again, (delayed, _DELAY))
        else:
            _signal.signal(number, theirs[number])
            theirs[number](number, frame)

    try:
        vars(ours)["users"] = theirs.get(signal.SIGINT)
        for number in theirs:
            _signal.signal(number, ours)
        return action(*args)
    finally:
        for number, handler in theirs.items():
            if _signal.getsignal(number) is ours:
                _signal.signal(number, handler)
        if delayed:  # Any later, the program may have removed its handler.
            _send_again(delayed, 0)


class _SignalPipe:
    """The pipe in which Python notes this process's signals. All listeners share one."""

    def __init__(self) -> None:
        self.reader, self.writer = ends = _left_open.pop(os.getpid(), None) or os.pipe()
        for end in ends:
            os.set_blocking(end, False)

    def __del__(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # It cannot be unset, so the next one reuses it.
            _left_open[os.getpid()] = self.reader, self.writer
            return
        if (current := signal.set_wakeup_fd(-1)) != self.writer:
            signal.set_wakeup_fd(current, warn_on_full_buffer=False)
        os.close(self.reader)
        os.close(self.writer)

    def read(self) -> bytes:
        with suppress(OSError):
            return os.read(self.reader, 1 << 16)
        return b""


_left_open: dict[int, tuple[int, int]] = {}
_pipes = weakref.WeakValueDictionary[int, _SignalPipe]()


class InterruptListener:
    """This tells another thread of a Ctrl-C that the main thread, blocked in C, has not been able to handle."""

    def __init__(self) -> None:
        self._pipe: _SignalPipe | None = _pipes.setdefault(os.getpid(), _pipes.get(os.getpid()) or _SignalPipe())
        self._earlier_writer = -1
        self._count, self._enough = 0, math.inf

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Have Python note every signal in our pipe. An event loop that had it do so in its own still hears of them.

        Only the main thread can arrange that. So without an event loop it stays so, for the backward passes that torch
        runs in a GPU's own thread while the main thread waits.
        """
        thread = threading.current_thread()
        is_users = thread is not threading.main_thread() and not isinstance(thread, threading._DummyThread)
        if is_users or self._pipe is None:  # Ctrl-C does not concern the user's other threads.
            yield
            return
        self._pipe.read()  # What has come since the last time.
        # A handler of the user's may only ask to stop after this step. Then it takes a second Ctrl-C.
        handler = _signal.getsignal(signal.SIGINT)
        self._count, self._enough = 0, 1 if getattr(handler, "users", handler) is signal.default_int_handler else 2
        if thread is threading.main_thread():
            earlier = signal.set_wakeup_fd(self._pipe.writer, warn_on_full_buffer=False)
            self._earlier_writer = -1 if earlier == self._pipe.writer else earlier
        try:
            yield
        finally:
            if self._earlier_writer != -1:
                signal.set_wakeup_fd(self._earlier_writer, warn_on_full_buffer=False)
                self.has_come()
            self._earlier_writer, self._enough = -1, math.inf

    def has_come(self) -> bool:
        if self._enough == math.inf or (pipe := self._pipe) is None:
            return False
        self._count += (numbers := pipe.read()).count(signal.SIGINT)
        if numbers and self._earlier_writer != -1:
            with suppress(OSError):
                os.write(self._earlier_writer, numbers)
        return self._count >= self._enough

    def close(self) -> None:
        self._pipe = None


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


def _send_again(delayed: list[int], seconds: float) -> None:
    time.sleep(seconds)
    if numbers := delayed[:1]:
        del delayed[:1]
        signal.pthread_kill(threading.main_thread().ident or 0, *numbers)
