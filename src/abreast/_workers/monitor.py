"""The monitor makes every wait for a worker, so that one place notices a death or a timeout."""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from .._errors import TransferError, WorkerError, is_out_of_memory
from .._system.lifetimes import finalize
from .._system.waiting import Stopwatch, spin_seconds
from .._transport.interface import Transport
from . import failures, log_forwarding
from .launcher import Launcher, Worker
from .protocol import FAILED, HELD_UP, LOG, OFFER, Cancelled
from .watchdog import HEARTBEAT_SECONDS, Alarm, Watchdog

_START_SECONDS = 600.0
"""The least time allowed for a worker to import torch and the model's modules."""

_HURRY_SECONDS = 0.3
_WHAT_NOW = "The model is unchanged. Repeat the step from its forward pass, which starts new workers."


def name_of(worker: Worker) -> str:
    return f"replica {worker.rank}{f' on {worker.node}' if worker.node else ''}"


class WorkerMonitor:
    """A monitor starts some workers, passes frames to and from them, and stops them when it is closed or dropped.

    Once it has lost a worker, or was interrupted in the middle of a frame, it is closed for good.
    """

    def __init__(self, launcher: Launcher, transport: Transport, timeout: float) -> None:
        try:
            self.workers = list(launcher.start())
        except BaseException:
            transport.close()
            raise
        self._watchdogs: list[Watchdog] = []
        """There is one as soon as the transport can block."""
        self.helpers: list[Any] = []
        """The threads that are to be stopped with the workers."""
        self.close = finalize(self, partial(_stop, self.workers, self.helpers, transport.close, os.getpid()))
        self.busy: list[Worker] = []
        """The workers that are being sent instructions."""
        self.is_loading = False
        """Whether what the workers are doing counts as start-up."""
        self._timeout, self._deadline = timeout, math.inf
        self._transport = transport

    def are_all_alive(self) -> bool:
        return self.close.alive and not self.has_aborted() and all(worker.is_alive() for worker in self.workers)

    def watching(self) -> AbstractContextManager[None]:
        """Surround a session, so that a death, a timeout or Ctrl-C is noticed even while this thread is blocked."""
        if not self._transport.transfers.can_block() and self._transport.device.type == "cpu":
            return nullcontext()
        if not self._watchdogs:
            self._watchdogs.append(Watchdog([*self.workers], self._transport.transfers))
            self.helpers += self._watchdogs
        return self._watchdogs[0].armed(self._timeout)

    def hurry(self, is_on: bool = True) -> None:
        """After Ctrl-C, give the workers only a moment more, for whatever is still asked of them."""
        self._deadline = time.monotonic() + _HURRY_SECONDS if is_on else math.inf

    def end_loading(self) -> None:
        """Apply the user's time limit again."""
        self.is_loading = False
        for worker in self.busy:
            worker.is_up = True

    def has_aborted(self) -> bool:
        """Tell whether the watchdog has ended the transfers. Any other error may then be due to their garbage."""
        return self.close.alive and any(watchdog.alarm for watchdog in self._watchdogs)

    def send(self, worker: Worker, frame: bytes, descriptors: Sequence[int] = ()) -> None:
        try:
            worker.channel.send(frame, descriptors, self.wait_check(worker))
        except BaseException as error:
            raise self.broken(error, worker) from None

    def receive(self, worker: Worker) -> bytes:
        """Return a worker's next offer or reply, and repeat its log records on the way."""
        stopwatch, spin = Stopwatch(), 0.0 if worker.node else spin_seconds(len(self.workers) + 1)
        while (frame := self.take_frame(worker, stopwatch, spin)) is None:
            spin = 0.0
        return frame

    def take_frame(self, worker: Worker, stopwatch: Stopwatch, spin: float = 0.0) -> bytes | None:
        """Return a worker's next frame, or `None` if that was a log record."""
        try:
            frame = worker.channel.receive(partial(self.check_on, worker, stopwatch), spin)
            if not frame.startswith(LOG):
                worker.is_up = True
                return frame
            self.check_on(worker, stopwatch)  # Or a worker that prints in an endless loop would never time out.
        except BaseException as error:
            raise self.broken(error, worker) from None
        if frame != log_forwarding.IMPORTING:
            self._repeat(frame)
        elif self.is_loading:
            worker.is_up = False
        else:
            stopwatch.reset()
        return None

    def wait_check(self, awaited: Worker | None = None) -> Callable[[], None]:
        """Return the check for one wait: for a worker, or else for the transport."""
        return partial(self.check_on, awaited, Stopwatch())

    def _repeat(self, frame: bytes) -> None:
        if frame.startswith(LOG) and frame not in (HELD_UP, log_forwarding.IMPORTING):
            log_forwarding.repeat(frame)

    def check_on(self, awaited: Worker | None, stopwatch: Stopwatch) -> None:
        """Raise `WorkerError` if a worker has died, or a wait has taken too long."""
        if dead := [worker for worker in self.workers if not worker.is_alive()]:
            raise self._lost(dead)
        if any(watchdog.alarm is Alarm.TIMEOUT for watchdog in self._watchdogs):
            raise self._timed_out(None, self._timeout)  # The time has been spent already, in a wait for the GPU.
        if time.monotonic() > self._deadline or any(it.alarm is Alarm.INTERRUPT for it in self._watchdogs):
            raise KeyboardInterrupt
        is_starting = self.is_loading if awaited is None else not awaited.is_up
        if (waited := stopwatch.read()) < self._timeout:
            return
        if not is_starting or any(worker.process.is_stopped() for worker in self.workers):
            raise self._timed_out(awaited, self._timeout)
        if waited >= _START_SECONDS:
            raise self._timed_out(awaited, max(self._timeout, _START_SECONDS))

    def _timed_out(self, awaited: Worker | None, limit: float) -> WorkerError:
        stopped = [worker for worker in self.workers if worker.process.is_stopped()]
        suspects = stopped or self._not_waiting() or ([awaited] if awaited else self.workers)
        suspects = sorted(suspects, key=lambda it: it is not awaited)
        who = f"{name_of(suspects[0])} (pid {suspects[0].process.pid})" + " or another" * (len(suspects) > 1)
        return WorkerError(
            f"{who} did not answer for {limit:g} seconds, and was stopped. If its share needs longer, pass a larger "
            f"timeout to parallelize(). {_WHAT_NOW}"
        )

    def _not_waiting(self) -> list[Worker]:
        """Return the busy workers that do not say that they are waiting for others, if the transport needs them to."""
        if not self._transport.transfers.hold_up_workers:
            return []
        earlier = [(it, self._unread(it)) for it in self.busy]
        time.sleep(4 * HEARTBEAT_SECONDS)
        busy = [(it, frames) for it, frames in earlier if all(frame.startswith((LOG, OFFER)) for frame in frames)]
        silent = [(it, frames) for it, frames in busy if HELD_UP not in self._unread(it)]
        # After an abort the caller may have sent more, which silences the others for a while. So earlier beats count.
        return [it for it, frames in silent if HELD_UP not in frames] or [it for it, _ in silent]

    def _unread(self, worker: Worker) -> list[bytes]:
        """Take the frames that a worker has sent so far, which leaves its channel fit only to be closed."""
        frames = list(worker.channel.frames_at_hand())
        for frame in frames:
            with suppress(Warning):
                self._repeat(frame)
        return frames

    def broken(self, error: BaseException, worker: Worker | None = None) -> BaseException:
        """Close for good, since whatever interrupted a frame has spoilt the channel, and return what to raise."""
        # The user's own signal handler may have raised a `TimeoutError`, which has no number.
        is_lost = isinstance(error, ConnectionError) or (isinstance(error, OSError) and error.errno is not None)
        is_explained = (
            type(error) is WorkerError or is_out_of_memory(error) or not isinstance(error, Exception | Cancelled)
        )
        is_explained |= isinstance(error, TransferError) and error.out_of_memory is not None
        alarm = None if is_explained or not self.has_aborted() else self._watchdogs[0].alarm
        try:
            if alarm is Alarm.INTERRUPT:
                return KeyboardInterrupt()
            if alarm is Alarm.TIMEOUT:
                return self._timed_out(None, self._timeout)
            if is_lost and worker is not None:
                return self._lost([worker])
            if alarm is Alarm.DEATH and (dead := [it for it in self.workers if not it.is_alive()]):
                return self._lost(dead)
            return self._behind(error) if isinstance(error, TransferError) else error
        finally:
            self.close()

    def left(self, worker: Worker, failure: TransferError) -> BaseException:
        """Close for good, since a worker has reported a failed transfer and is leaving, and return what to raise."""
        failures.attribute(failure, name_of(worker))
        try:
            return self._behind(failure, [it for it in self.workers if it is not worker])
        finally:
            self.close()

    def _lost(self, dead: Sequence[Worker]) -> BaseException:
        """Return the error for workers that have ended. One that has left after a failed transfer has said so."""
        failure = TransferError()
        for worker in dead:
            errors = [failures.unpack(it)[1] for it in self._unread(worker) if it.startswith(FAILED)]
            if not (errors and isinstance(errors[-1], TransferError)):
                return _died(worker)
            failures.attribute(failure := errors[-1], name_of(worker))
            if failure.out_of_memory is not None:
                break
        return self._behind(failure, [worker for worker in self.workers if worker not in dead])

    def _behind(self, failure: TransferError, suspects: Sequence[Worker] | None = None) -> BaseException:
        """Return the cause of a failed transfer. That is mostly a worker's death, which shows a moment later."""
        for known in (self._transport.transfers.own_failure(), failure):
            if known is not None and known.out_of_memory is not None:
                return known.out_of_memory
        for seconds in (0.0, 0.5 / max(len(self.workers), 1)):
            for worker in self.workers if suspects is None else suspects:
                if worker.process.how_it_ended(seconds):
                    return self._lost([worker]) if suspects is None else _died(worker)
        return WorkerError(f"A transfer between the replicas failed ({failure}). {_WHAT_NOW}")


def _died(worker: Worker) -> WorkerError:
    ending = worker.process.how_it_ended(1.0) or "lost its connection"  # Its socket closes a moment before it is gone.
    return WorkerError(f"{name_of(worker)} (pid {worker.process.pid}) {ending}. {_WHAT_NOW}")


def _stop(workers: list[Worker], helpers: list[Any], close_transport: Callable[[], None], owner: int) -> None:
    if os.getpid() == owner:  # A forked child has a copy of this finalizer, but the workers are its parent's.
        while helpers:
            helpers.pop().stop()
        for worker in workers:
            worker.kill()
        logging.getLogger("abreast").debug("stopping workers %s", [worker.process.pid for worker in workers])
        for worker in workers:
            worker.process.join()
        workers.clear()
        close_transport()
