"""The workers of one model, and the running of one job on all of them and on replica 0 at once."""

import itertools
import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from .._errors import CannotSplit, Unsuitable, WorkerError, not_rebuilt, summarize
from .._links.gradients import Board
from .._links.peers import Peers
from .._machine import threads
from .._machine.cores import usable_cores
from .._machine.memory import require_memory
from .._replica.messages import Backward, Forward, Load
from .._settings import Settings
from . import failures, remarks
from .channel import Stopwatch
from .process import WorkerProcess
from .protocol import ANSWER, CANCEL, OFFER, REMARK, Done, Failed, Halted, Job, Surroundings, offer_header

_START_SECONDS = 600.0
"""The least time allowed for a worker to import torch and the model's modules."""

_SPIN_SECONDS = 0.005
"""Replicas mostly arrive within this of each other, and waking a core that has gone to sleep takes time."""

_FITS_IN_SOCKET = 1 << 15
_WORKER_BYTES = 120_000_000
"""The least that a worker takes, for its import of torch."""


class Crew:
    """Also the `Peers` of replica 0: every exchange goes through here, where a disagreement or a death is seen.

    A crew that has lost a worker, or was interrupted in the middle of a message, is closed for good.
    """

    rank = 0

    def __init__(self, replicas: int, timeout: float) -> None:
        require_memory((replicas - 1) * _WORKER_BYTES, f"for {replicas - 1} workers", "Use fewer replicas.")
        self.size = replicas
        self.board = Board.create()
        self._timeout = timeout
        self._cores = usable_cores()
        self._numbers = itertools.count()
        self._workers: list[WorkerProcess] = []
        self.close = weakref.finalize(self, _stop, self._workers, os.getpid())
        try:
            for rank in range(1, replicas):
                self._workers.append(WorkerProcess(rank, self._threads_each(replicas)))
        except BaseException as error:
            self.close()
            if isinstance(error, OSError | RuntimeError):
                raise WorkerError(
                    f"replica {rank} could not be started ({summarize(error)}). Use fewer replicas, or raise the "
                    "limits on open files and processes (ulimit -n and -u)."
                ) from None
            raise
        self._forgotten: list[deque[int]] = [deque() for _ in self._workers]
        self._busy: list[WorkerProcess] = []
        """The workers that owe the reply to a job."""
        self._settings: dict[WorkerProcess, Settings] = {}
        self._is_loading = False
        self._starting = set(self._workers)
        self._failure: BaseException | None = None

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(worker.pid for worker in self._workers)

    def is_whole(self) -> bool:
        """Whether it can take a job. A worker that is lost over a job which had failed anyway needs no error."""
        if self.close.alive:
            with suppress(WorkerError):
                self._finish_cancelled_job()
        return self.close.alive and all(worker.is_alive() for worker in self._workers)

    def new_number(self) -> int:
        return next(self._numbers)

    def forget(self, number: int, replicas: int) -> None:
        """Have the workers drop a replica or a tape with their next job. Safe in a finalizer."""
        for forgotten in self._forgotten[: replicas - 1]:
            forgotten.append(number)

    def remember(self, classes: Sequence[type]) -> None:
        for worker, cls in itertools.product(self._workers, classes):
            worker.wire.remember(cls)

    def run(
        self,
        local: Callable[[Peers], Any],
        requests: Sequence[Load | Forward | Backward],
        subject: int | None,
        product: int | None,
    ) -> list[Any]:
        """Run `local` here and one request in each of the first workers. Returns the replies by rank.

        The workers' replies hold views of memory that the next job overwrites.
        """
        if not self.close.alive:
            raise WorkerError(
                "The workers that ran this forward pass have been stopped, by a failure or by release(). "
                "Run the forward pass again."
            )
        try:
            self._finish_cancelled_job()
            self.size = len(requests) + 1
            count = self._threads_each(self.size)
            jobs = self._encode(requests, subject, product, count)  # While all threads can help with the copying.
            with threads.limited_to(count):
                for worker, (frame, descriptors) in zip(self._workers, jobs, strict=False):
                    self._busy.append(worker)
                    self._send(worker, frame, descriptors)
                replies = [self._run_here(local)]
                return replies + [
                    self._reply_in(self._receive(worker), worker) for worker in self._workers[: len(requests)]
                ]
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, WorkerError) and self.close.alive:
                self._cancel()
            else:
                self.close()
            raise

    def _finish_cancelled_job(self) -> None:
        while self._busy:
            with suppress(Warning):
                self._receive(self._busy[0])

    def _threads_each(self, replicas: int) -> int:
        return max(1, min(self._cores, torch.get_num_threads()) // replicas)

    def _encode(
        self, requests: Sequence[Load | Forward | Backward], subject: int | None, product: int | None, count: int
    ) -> list[tuple[bytes, list[int]]]:
        self._is_loading = loading = any(isinstance(request, Load) for request in requests)
        settings, surroundings = Settings.capture(), Surroundings.capture() if loading else None
        jobs = []
        for worker, forgotten, request in zip(self._workers, self._forgotten, requests, strict=False):
            forget = [forgotten.popleft() for _ in range(len(forgotten))]
            new_settings = None if self._settings.get(worker) == settings else settings
            self._settings[worker] = settings
            job = Job(request, subject, product, self.size, count, new_settings, surroundings, forget)
            try:
                jobs.append(worker.wire.encode(job))
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                forgotten += forget
                way_out = "Pass tensors, numbers and containers of them."
                raise CannotSplit("an argument cannot be sent to another process", way_out, summarize(error)) from None
        return jobs

    def _run_here(self, local: Callable[[Peers], Any]) -> Any:
        try:
            return local(self)
        except Halted:
            pass
        except Exception as error:
            if self.size > 1:
                failures.attribute(error, 0)
            raise
        failure, self._failure = self._failure, None
        assert failure is not None
        raise failure

    def exchange(self, tag: str, payload: bytes) -> bytes:
        workers, header = self._workers[: self.size - 1], offer_header(tag, payload)
        # A lone worker needs nothing but our part, so if it arrives last it need not wait for us at all. The part
        # has to fit in the socket, or each of us could be stuck sending to the other.
        early = len(workers) == 1 and len(payload) <= _FITS_IN_SOCKET
        try:
            if early:
                self._send(workers[0], ANSWER + payload)
            parts = [payload]
            for worker in workers:
                frame = self._receive(worker)
                if not frame.startswith(header):
                    self._reply_in(frame, worker)  # Raises the worker's own error, if that is the reason.
                    raise _different_paths()
                parts.append(frame[len(header) :])
            for worker in () if early else workers:
                self._send(worker, b"".join([ANSWER, *parts[: worker.rank], *parts[worker.rank + 1 :]]))
        except BaseException as error:
            self._failure = error
            raise Halted from None
        return b"".join(parts)

    def _reply_in(self, frame: bytes, worker: WorkerProcess) -> Any:
        if frame.startswith(OFFER):
            raise _different_paths()
        try:
            message: Done | Failed = worker.wire.decode(frame)
        except Exception as error:
            raise not_rebuilt("an output", error) from None
        if isinstance(message, Failed):
            failure = failures.unpack(message, worker.wire)
            failures.attribute(failure, worker.rank)
            raise failure
        return message.reply

    def _cancel(self) -> None:
        """Unblock the workers without waiting for them. The next job does that."""
        self._settings.clear()  # A worker may not even have understood its job.
        try:
            for worker in self._busy:
                self._send(worker, CANCEL)
        except WorkerError:
            self.close()

    def _send(self, worker: WorkerProcess, frame: bytes, descriptors: Sequence[int] = ()) -> None:
        try:
            worker.wire.channel.send(frame, descriptors, partial(self._check_on, worker, Stopwatch()))
        except BaseException as error:
            raise self._broken(worker, error) from None

    def _receive(self, worker: WorkerProcess) -> bytes:
        """The next offer or reply."""
        patience = partial(self._check_on, worker, Stopwatch())
        while True:
            try:
                frame = worker.wire.channel.receive(patience, _SPIN_SECONDS)
                if not frame.startswith(REMARK):
                    if not frame.startswith(OFFER):
                        self._busy.remove(worker)
                        self._starting.discard(worker)
                    return frame
                patience()  # Or a worker that prints in an endless loop would never time out.
            except BaseException as error:
                raise self._broken(worker, error) from None
            if frame == remarks.IMPORTING:
                patience = partial(self._check_on, worker, Stopwatch())
                if self._is_loading:
                    self._starting.add(worker)
            else:
                remarks.repeat(frame, worker.wire.decode)

    def _broken(self, worker: WorkerProcess, error: BaseException) -> BaseException:
        """Whatever interrupted a message, even the user's own signal handler, has left the channel unusable."""
        error = _died(worker) if isinstance(error, ConnectionError) else error
        self.close()
        return error

    def _check_on(self, awaited: WorkerProcess, stopwatch: Stopwatch) -> None:
        for worker in self._workers[: self.size - 1]:
            if not worker.is_alive():
                raise _died(worker)
        is_starting = awaited in self._starting and not awaited.is_stopped()
        limit = max(self._timeout, _START_SECONDS) if is_starting else self._timeout
        if stopwatch.read() >= limit:
            raise WorkerError(
                f"replica {awaited.rank} (pid {awaited.pid}) did not answer for {limit:g} seconds, and was "
                f"stopped. If its share needs longer, pass a larger timeout to parallelize(). {_WHAT_NOW}"
            )


_WHAT_NOW = "The model is unchanged. Repeat the step from its forward pass, which starts new workers."


def _died(worker: WorkerProcess) -> WorkerError:
    return WorkerError(f"replica {worker.rank} (pid {worker.pid}) {worker.how_it_ended()}. {_WHAT_NOW}")


class DifferentPaths(Unsuitable):
    pass


def _different_paths() -> CannotSplit:
    return DifferentPaths(
        "the replicas did not reach the same BatchNorm layers, losses and pooled steps in the same order",
        "Avoid calling those only for some rows or random draws.",
        passing=True,
    )


def _stop(workers: list[WorkerProcess], owner: int) -> None:
    if os.getpid() == owner:  # A forked child has a copy of this finalizer, but the workers are its parent's.
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.join()
        workers.clear()
