"""The monitor makes every wait for a worker, so that one place notices a death or a timeout."""

import logging
import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial

from .._errors import TransferError, WorkerError
from .._system.waiting import Stopwatch, spin_seconds
from .._transport.interface import Transport
from . import log_forwarding
from .launcher import Launcher, RemoteWorker
from .protocol import LOG, OFFER
from .serialization import Classes

_START_SECONDS = 600.0
"""The least time allowed for a worker to import torch and the model's modules."""

_WHAT_NOW = "The model is unchanged. Repeat the step from its forward pass, which starts new workers."


def name_of(worker: RemoteWorker) -> str:
    return f"replica {worker.rank}{f' on {worker.node}' if worker.node else ''}"


class WorkerMonitor:
    """A monitor starts some workers, passes frames to and from them, and stops them when it is closed or dropped.

    Once it has lost a worker, or was interrupted in the middle of a frame, it is closed for good.
    """

    def __init__(self, launcher: Launcher, transport: Transport, timeout: float, classes: Classes) -> None:
        try:
            self.workers = list(launcher.start())
        except BaseException:
            transport.close()
            raise
        self.close = weakref.finalize(self, _stop, self.workers, transport.close, os.getpid())
        self.busy: list[RemoteWorker] = []
        """The workers that owe the reply to a job."""
        self.is_loading = False
        self._timeout = timeout
        self._classes = classes
        self._held_up: RemoteWorker | None = None

    def are_all_alive(self) -> bool:
        return self.close.alive and all(worker.is_alive() for worker in self.workers)

    def send(self, worker: RemoteWorker, frame: bytes, descriptors: Sequence[int] = ()) -> None:
        try:
            worker.channel.send(frame, descriptors, self.wait_check(worker))
        except BaseException as error:
            raise self.broken(error, worker) from None

    def receive(self, worker: RemoteWorker) -> bytes:
        """Return a worker's next offer or reply, and repeat its log records on the way."""
        stopwatch, spin = Stopwatch(), 0.0 if worker.node else spin_seconds(len(self.workers) + 1)
        while (frame := self.take_frame(worker, stopwatch, spin)) is None:
            spin = 0.0
        return frame

    def take_frame(self, worker: RemoteWorker, stopwatch: Stopwatch, spin: float = 0.0) -> bytes | None:
        """Return a worker's next frame, or `None` if that was a log record."""
        try:
            frame = worker.channel.receive(partial(self.check_on, worker, stopwatch), spin)
            if not frame.startswith(LOG):
                if not frame.startswith(OFFER):
                    self.busy.remove(worker)
                    worker.is_up = True
                return frame
            self.check_on(worker, stopwatch)  # Or a worker that prints in an endless loop would never time out.
        except BaseException as error:
            raise self.broken(error, worker) from None
        if frame in (log_forwarding.HELD_UP, log_forwarding.GOING_ON):
            self._held_up = worker if frame == log_forwarding.HELD_UP else None
        elif frame != log_forwarding.IMPORTING:
            log_forwarding.repeat(frame, self._classes.load)
        elif self.is_loading:
            worker.is_up = False
        else:
            stopwatch.reset()
        return None

    def wait_check(self, awaited: RemoteWorker | None = None) -> Callable[[], None]:
        """Return the check for one wait: for a worker, or else for the transport."""
        return partial(self.check_on, awaited, Stopwatch())

    def check_on(self, awaited: RemoteWorker | None, stopwatch: Stopwatch) -> None:
        """Raise `WorkerError` if a worker has died, or a wait has taken too long."""
        for worker in self.workers:
            if not worker.is_alive():
                raise _died(worker)
        is_starting = self.is_loading if awaited is None else not awaited.is_up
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

    def _suspects(self, awaited: RemoteWorker | None) -> list[RemoteWorker]:
        """Return who is to blame. A worker that the transport holds up waits for a later one that says nothing."""
        if awaited is None:
            return self.workers
        later = self.workers[self.workers.index(awaited) + 1 :] if awaited is self._held_up else []
        return [worker for worker in later if worker.channel.is_silent()] or [awaited]

    def broken(self, error: BaseException, worker: RemoteWorker | None = None) -> BaseException:
        """Close for good, since whatever interrupted a frame has spoilt the channel, and return what to raise."""
        # The user's own signal handler may have raised a `TimeoutError`, which has no number.
        is_lost = isinstance(error, ConnectionError) or (isinstance(error, OSError) and error.errno is not None)
        try:
            if is_lost and worker is not None:
                return _died(worker)
            return self._behind(error) if isinstance(error, TransferError) else error
        finally:
            self.close()

    def _behind(self, failure: TransferError) -> WorkerError:
        """Return the cause of a failed transfer. That is mostly a worker's death, which shows a moment later."""
        for seconds in (0.0, 0.5 / max(len(self.workers), 1)):
            for worker in self.workers:
                if worker.how_it_ended(seconds):
                    return _died(worker)
        return WorkerError(f"A transfer between the replicas failed ({failure}). {_WHAT_NOW}")


def _died(worker: RemoteWorker) -> WorkerError:
    ending = worker.how_it_ended(1.0) or "lost its connection"  # Its socket closes a moment before it is gone.
    return WorkerError(f"{name_of(worker)} (pid {worker.pid}) {ending}. {_WHAT_NOW}")


def _stop(workers: list[RemoteWorker], close_transport: Callable[[], None], owner: int) -> None:
    if os.getpid() == owner:  # A forked child has a copy of this finalizer, but the workers are its parent's.
        for worker in workers:
            worker.kill()
        logging.getLogger("abreast").debug("stopping workers %s", [worker.pid for worker in workers])
        for worker in workers:
            worker.join()
        workers.clear()
        close_transport()
