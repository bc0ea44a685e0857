"""Frames to and from some workers, with an eye on the time and on all their lives."""

import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from .._errors import TransferError, WorkerError
from .._system.waiting import Stopwatch
from . import log_forwarding
from .channel import Channel
from .posts import Mailboxes
from .protocol import OFFER, REMARK

_START_SECONDS = 600.0
"""The least time allowed for a worker to import torch and the model's modules."""

_WHAT_NOW = "The model is unchanged. Repeat the step from its forward pass, which starts new workers."


class Worker(Protocol):
    rank: int
    pid: int
    node: str | None
    """Unless it is this machine."""
    channel: Channel
    mailboxes: Mailboxes | None

    def is_alive(self) -> bool: ...

    def is_stopped(self) -> bool: ...

    def how_it_ended(self, seconds: float) -> str | None:
        """Unless it still lives after so long."""

    def kill(self) -> None: ...

    def join(self) -> None: ...


def name_of(worker: Worker) -> str:
    return f"replica {worker.rank}{f' on {worker.node}' if worker.node else ''}"


class WorkerMonitor:
    """Once it has lost a worker, or was interrupted in the middle of a frame, it is closed for good."""

    def __init__(self, timeout: float, spin: float, on_remark: Callable[[bytes], None]) -> None:
        self.workers: list[Worker] = []
        self.afterwards: list[Callable[[], None]] = []
        """What else to close, once the workers are gone."""
        self.close = weakref.finalize(self, _stop, self.workers, self.afterwards, os.getpid())
        self.busy: list[Worker] = []
        """The workers that owe the reply to a job."""
        self.is_loading = False
        self._timeout = timeout
        self._spin = spin
        self._on_remark = on_remark
        self._started: set[Worker] = set()
        self._held_up: Worker | None = None

    def is_whole(self) -> bool:
        return self.close.alive and all(worker.is_alive() for worker in self.workers)

    def note_start(self) -> None:
        """The workers are up, so even their first job has only the user's time limit."""
        self._started.update(self.workers)

    def allow_start_up(self) -> None:
        """Let the next job take as long as a worker's start may."""
        self._started.clear()

    def send(self, worker: Worker, frame: bytes, descriptors: Sequence[int] = ()) -> None:
        try:
            worker.channel.send(frame, descriptors, self.wait_check(worker))
        except BaseException as error:
            raise self.broken(error, worker) from None

    def receive(self, worker: Worker) -> bytes:
        """The next offer or reply."""
        wait_check, spin = self.wait_check(worker), self._spin
        while True:
            try:
                frame = worker.channel.receive(wait_check, spin)
                if not frame.startswith(REMARK):
                    if not frame.startswith(OFFER):
                        self.busy.remove(worker)
                        self._started.add(worker)
                    return frame
                wait_check()  # Or a worker that prints in an endless loop would never time out.
            except BaseException as error:
                raise self.broken(error, worker) from None
            spin = 0.0
            if frame in (log_forwarding.HELD_UP, log_forwarding.GOING_ON):
                self._held_up = worker if frame == log_forwarding.HELD_UP else None
            elif frame != log_forwarding.IMPORTING:
                self._on_remark(frame)
            elif self.is_loading:
                self._started.discard(worker)
            else:
                wait_check = self.wait_check(worker)

    def wait_check(self, awaited: Worker | None = None) -> Callable[[], None]:
        """For one wait: for a worker, or else for the link."""
        return partial(self._check_on, awaited, Stopwatch())

    def _check_on(self, awaited: Worker | None, stopwatch: Stopwatch) -> None:
        for worker in self.workers:
            if not worker.is_alive():
                raise _died(worker)
        is_starting = self.is_loading if awaited is None else awaited not in self._started
        if (waited := stopwatch.read()) < self._timeout:
            return
        stopped = [worker for worker in self.workers if worker.is_stopped()]
        if is_starting and not stopped and waited < _START_SECONDS:
            return
        suspects = stopped or self._suspects(awaited)
        who = f"{name_of(suspects[0])} (pid {suspects[0].pid})" + " or another" * (len(suspects) > 1)
        limit = max(self._timeout, _START_SECONDS) if is_starting and not stopped else self._timeout
        raise WorkerError(
            f"{who} did not answer for {limit:g} seconds, and was stopped. If its share needs longer, pass a larger "
            f"timeout to parallelize(). {_WHAT_NOW}"
        )

    def _suspects(self, awaited: Worker | None) -> list[Worker]:
        """Workers are heard in order of rank. One that the link holds up waits for a later one that says nothing."""
        if awaited is None:
            return self.workers
        later = self.workers[self.workers.index(awaited) + 1 :] if awaited is self._held_up else []
        return [worker for worker in later if worker.channel.is_silent()] or [awaited]

    def broken(self, error: BaseException, worker: Worker | None = None) -> BaseException:
        """Close for good, since whatever interrupted a frame has left the channel unusable. Returns what to raise."""
        # The user's own signal handler may have raised a `TimeoutError`, which has no number.
        is_lost = isinstance(error, ConnectionError) or (isinstance(error, OSError) and error.errno is not None)
        try:
            if is_lost and worker is not None:
                return _died(worker)
            return self._behind(error) if isinstance(error, TransferError) else error
        finally:
            self.close()

    def _behind(self, failure: TransferError) -> WorkerError:
        """A link mostly fails because a worker has died, which shows a moment later."""
        for seconds in (0.0, 0.5 / max(len(self.workers), 1)):
            for worker in self.workers:
                if worker.how_it_ended(seconds):
                    return _died(worker)
        return WorkerError(f"A transfer between the replicas failed ({failure}). {_WHAT_NOW}")


def _died(worker: Worker) -> WorkerError:
    ending = worker.how_it_ended(1.0) or "lost its connection"  # Its socket closes a moment before it is gone.
    return WorkerError(f"{name_of(worker)} (pid {worker.pid}) {ending}. {_WHAT_NOW}")


def _stop(workers: list[Worker], afterwards: list[Callable[[], None]], owner: int) -> None:
    if os.getpid() == owner:  # A forked child has a copy of this finalizer, but the workers are its parent's.
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.join()
        workers.clear()
        while afterwards:
            afterwards.pop()()
