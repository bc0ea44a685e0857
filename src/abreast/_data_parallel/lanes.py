"""Running the replicas in lanes: the lanes at the same time, and those in one lane one after another.

The first lane runs in the calling thread. On the CPU that is all of them: a second thread would bring a second team
of OpenMP threads, which slows down the first.
"""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch

from .._torch.settings import ThreadSettings
from . import threads

_STALLED_TICKS = 10


class Lanes:
    def __init__(self, calls: Sequence[Callable[[], Any]], lanes: Iterable[Iterable[int]], kinds: set[str]) -> None:
        """`kinds` are the device types whose autocast is to hold in other threads."""
        self.were_broken_up = False
        """Whether a replica seemed to wait for one behind it, so that all had to be let through."""
        self._calls = calls
        self._lanes = list(map(deque, lanes))
        self._settings = ThreadSettings.capture(kinds)
        self._cores = torch.get_num_threads()
        self._context = contextvars.copy_context()
        self._results: dict[int, Any] = {}
        self._errors: dict[int, BaseException] = {}
        self._running: set[int] = set()
        self._dealt_with: SimpleQueue[int] = SimpleQueue()
        """How many replicas each lane has run or skipped."""
        self._stalled_ticks = 0

    def run(self) -> list[Any]:
        """Each call's result. If some fail, the error of the first."""
        try:
            with threads.every_tick(self._check):
                for lane in self._lanes[1:]:
                    self._start(lane)
                count = self._run_lane(self._lanes[0], Exception)  # Ctrl-C waits for nobody.
                while count < len(self._calls):
                    count += self._dealt_with.get()
            if self._errors:
                raise self._errors[min(self._errors.copy())]
            return [self._results[rank] for rank in range(len(self._calls))]
        finally:
            for lane in self._lanes:
                lane.clear()
            self._errors.clear()  # Their tracebacks hold this object, and with it the replicas.

    def _start(self, lane: deque[int]) -> None:
        threads.start(lane[0], partial(self._context.copy().run, self._run_elsewhere, lane), self._dealt_with)

    def _run_elsewhere(self, lane: deque[int]) -> int:
        if torch.get_num_threads() != self._cores:
            torch.set_num_threads(self._cores)
        with self._settings.applied():
            return self._run_lane(lane, BaseException)

    def _run_lane(self, lane: deque[int], caught: type[BaseException]) -> int:
        count = 0
        self._running.add(threading.get_ident())
        try:
            for rank in _drain(lane):
                count += 1
                self._results[rank] = self._calls[rank]()
        except caught as error:
            self._errors[rank] = error
            count += len(list(_drain(lane)))
        finally:
            self._running.discard(threading.get_ident())
        return count

    def _check(self) -> None:
        """In the watchdog. Ends the wait of replicas that expect each other, as in a synchronized BatchNorm."""
        running = self._running.copy()
        self._stalled_ticks = self._stalled_ticks + 1 if running and all(map(threads.is_waiting, running)) else 0
        if self._stalled_ticks != _STALLED_TICKS:
            return
        if self._errors:  # The one that they expect has failed.
            self._dealt_with.put(len(self._calls))
            return
        for lane in self._lanes:
            for rank in _drain(lane):
                self.were_broken_up = True
                self._start(deque([rank]))


def _drain(lane: deque[int]) -> Iterator[int]:
    """Safe even while another thread takes from the same lane."""
    with suppress(IndexError):
        while True:
            yield lane.popleft()
