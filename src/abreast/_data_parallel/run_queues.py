"""Runs the replicas of one call from run queues: each queue in order, and the queues at the same time.

The first queue runs in the calling thread. On the CPU it holds all replicas: a second thread would bring a second team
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


class RunQueues:
    """Runs each queue of ranks in a thread, and breaks the queues up if their replicas deadlock."""

    def __init__(self, calls: Sequence[Callable[[], Any]], queues: Iterable[Iterable[int]], kinds: set[str]) -> None:
        """Capture the caller's settings for the other threads, including the autocast of the device types `kinds`."""
        self.were_broken_up = False
        """True once a replica seemed to wait for one queued behind it, so that all were started at once."""
        self._calls = calls
        self._queues = list(map(deque, queues))
        self._settings = ThreadSettings.capture(kinds)
        self._cores = torch.get_num_threads()
        self._context = contextvars.copy_context()
        self._results: dict[int, Any] = {}
        self._errors: dict[int, BaseException] = {}
        self._running: set[int] = set()
        self._finished: SimpleQueue[int] = SimpleQueue()
        """Each thread reports here how many replicas it has run or skipped."""
        self._stalled_ticks = 0

    def run(self) -> list[Any]:
        """Return each call's result. If some fail, raise the error of the lowest rank."""
        try:
            with threads.every_tick(self._check):
                for queue in self._queues[1:]:
                    self._start(queue)
                count = self._run_queue(self._queues[0], Exception)  # Ctrl-C waits for nobody.
                while count < len(self._calls):
                    count += self._finished.get()
            if self._errors:
                raise self._errors[min(self._errors.copy())]
            return [self._results[rank] for rank in range(len(self._calls))]
        finally:
            for queue in self._queues:
                queue.clear()
            self._errors.clear()  # Their tracebacks hold this object, and with it the replicas.

    def _start(self, queue: deque[int]) -> None:
        threads.start(queue[0], partial(self._context.copy().run, self._run_elsewhere, queue), self._finished)

    def _run_elsewhere(self, queue: deque[int]) -> int:
        if torch.get_num_threads() != self._cores:
            torch.set_num_threads(self._cores)
        with self._settings.applied():
            return self._run_queue(queue, BaseException)

    def _run_queue(self, queue: deque[int], caught: type[BaseException]) -> int:
        count = 0
        self._running.add(threading.get_ident())
        try:
            for rank in _drain(queue):
                count += 1
                self._results[rank] = self._calls[rank]()
        except caught as error:
            self._errors[rank] = error
            count += len(list(_drain(queue)))
        finally:
            self._running.discard(threading.get_ident())
        return count

    def _check(self) -> None:
        """End the deadlock of replicas that wait for each other, as in a synchronized BatchNorm.

        The watchdog thread calls this on every tick.
        """
        running = self._running.copy()
        self._stalled_ticks = self._stalled_ticks + 1 if running and all(map(threads.is_waiting, running)) else 0
        if self._stalled_ticks != _STALLED_TICKS:
            return
        if self._errors:  # The one that they expect has failed.
            self._finished.put(len(self._calls))
            return
        for queue in self._queues:
            for rank in _drain(queue):
                self.were_broken_up = True
                self._start(deque([rank]))


def _drain(queue: deque[int]) -> Iterator[int]:
    """Pop and yield each rank in `queue`. This is safe even while another thread takes from the same queue."""
    with suppress(IndexError):
        while True:
            yield queue.popleft()
