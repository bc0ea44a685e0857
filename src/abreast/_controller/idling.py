"""Registers are freed with the next instructions. If none come, a thread tells the workers, so that memory is freed."""

import threading
import weakref
from collections.abc import Callable

_SECONDS = 0.25


class IdleTimer:
    """A thread that keeps calling a method, until it is stopped or the method's object has gone."""

    def __init__(self, method: Callable[[], None]) -> None:
        self._method, self._is_stopped = weakref.WeakMethod(method), threading.Event()
        self._thread = threading.Thread(target=self._run, name="abreast's idle timer", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._is_stopped.wait(_SECONDS) and (method := self._method()) is not None:
            method()
            del method

    def stop(self) -> None:
        self._is_stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(_SECONDS)
