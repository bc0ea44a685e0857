"""A thread can hear of a Ctrl-C through a pipe, while the main thread is blocked in C."""

import _signal  # type: ignore[import-not-found]
import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from .lifetimes import WeakValueMap, finalize


class _SignalPipe:
    """The pipe in which Python notes this process's signals. All listeners share one."""

    def __init__(self) -> None:
        self.reader, self.writer = ends = _left_open.pop(os.getpid(), None) or os.pipe()
        for end in ends:
            os.set_blocking(end, False)
        finalize(self, partial(_close, *ends)).atexit = False

    def read(self) -> bytes:
        with suppress(OSError):
            return os.read(self.reader, 1 << 16)
        return b""


def _close(reader: int, writer: int) -> None:
    if threading.current_thread() is not threading.main_thread():  # It cannot be unset, so the next pipe reuses it.
        _left_open[os.getpid()] = reader, writer
        return
    if (current := signal.set_wakeup_fd(-1)) != writer:
        signal.set_wakeup_fd(current, warn_on_full_buffer=False)
    os.close(reader)
    os.close(writer)


_left_open: dict[int, tuple[int, int]] = {}
_pipes = WeakValueMap[int, _SignalPipe]()


class InterruptListener:
    """A pipe that tells another thread of a Ctrl-C which the main thread, blocked in C, has not been able to handle."""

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
