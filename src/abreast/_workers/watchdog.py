"""Threads that keep an eye on a process whose own thread may be blocked on its GPU.

An NCCL operation spins until its peers arrive, and a peer's death does not end it. Meanwhile any call that waits for
the GPU blocks, where neither a time limit nor Ctrl-C reaches it. Only another thread can then abort NCCL.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto

from .._system.signal_pipe import InterruptListener
from .._system.waiting import TICK, Stopwatch
from .._transport.interface import Transfers
from .channel import Channel
from .launcher import Worker
from .protocol import HELD_UP

_ANSWER_SECONDS = 0.5
"""A question to a GPU's driver may itself block behind the thread that is stuck."""

_QUIET_SECONDS, HEARTBEAT_SECONDS = 0.5, 0.1


class Alarm(Enum):
    """Why a watchdog has aborted the transport."""

    DEATH, TIMEOUT, INTERRUPT = auto(), auto(), auto()


class Watchdog:
    """During a session, the caller's watchdog aborts the transport at a worker's death, a timeout or Ctrl-C."""

    def __init__(self, workers: Sequence[Worker], transfers: Transfers) -> None:
        self.alarm: Alarm | None = None
        self._workers, self._transfers = workers, transfers
        self._interrupts = InterruptListener()
        self._timeout = 0.0
        self._is_armed, self._is_stopped = threading.Event(), False
        threading.Thread(target=self._watch, name="abreast watchdog", daemon=True).start()

    @contextmanager
    def armed(self, timeout: float) -> Iterator[None]:
        self._timeout = timeout
        with self._interrupts.listening():
            try:
                self._is_armed.set()
                yield
            finally:
                if not self._is_stopped:
                    self._is_armed.clear()

    def stop(self) -> None:
        self._is_stopped = True
        self._interrupts.close()
        self._is_armed.set()

    def _watch(self) -> None:
        stopwatch, started = Stopwatch(), -1
        while self._is_armed.wait() and not self._is_stopped:
            if started != (started := self._transfers.started()):
                stopwatch.reset()
            if (alarm := self._look(stopwatch)) is not None and self._is_armed.is_set() and not self._is_stopped:
                self.alarm = alarm
                self._transfers.abort()
                return
            time.sleep(TICK)

    def _look(self, stopwatch: Stopwatch) -> Alarm | None:
        if self._interrupts.has_come():
            return Alarm.INTERRUPT
        if not all(worker.is_alive() for worker in self._workers):
            return Alarm.DEATH
        if stopwatch.read() < self._timeout:
            return None
        stopwatch.reset()
        return Alarm.TIMEOUT if _answer_of(self._transfers.are_unfinished) in (True, None) else None


def _answer_of(question: Callable[[], bool]) -> bool | None:
    """Ask in another thread, and return `None` if no answer comes soon."""
    answers: list[bool] = []
    asker = threading.Thread(target=lambda: answers.append(question()), name="abreast question", daemon=True)
    asker.start()
    asker.join(_ANSWER_SECONDS)
    return answers[0] if answers else None


class Heartbeat:
    """A worker's heartbeat says that it is waiting for others, so that a timeout is blamed on the one that is not."""

    def __init__(self, channel: Channel, transfers: Transfers) -> None:
        self.is_at_work = self.is_in_exchange = False
        self._channel, self._transfers = channel, transfers
        if transfers.hold_up_workers:
            threading.Thread(target=self._beat, name="abreast heartbeat", daemon=True).start()

    def _beat(self) -> None:
        started, since = -1, 0.0
        with suppress(ConnectionError):
            while True:
                time.sleep(HEARTBEAT_SECONDS)
                is_idle = not (self.is_at_work or self._transfers.are_unfinished())
                if started != (started := self._transfers.started()) or is_idle:
                    since = time.monotonic()
                elif time.monotonic() - since > _QUIET_SECONDS and (
                    self.is_in_exchange or self._transfers.are_unfinished()
                ):
                    self._channel.post(HELD_UP)
