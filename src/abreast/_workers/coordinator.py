"""The coordinator is the caller's relay: it passes on the replicas' exchanges, and hears of their failures."""

import select
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from .._errors import TransferError, disagreement
from .._system.waiting import TICK, Stopwatch
from .._torch.phases import phase
from .._transport.peers import AMONG_WORKERS, TO_CALLER
from . import failures
from .launcher import Worker
from .monitor import WorkerMonitor
from .protocol import DONE, FAILED, OFFER, REFUSED, Cancelled, answer_with, offer_header

_AMONG_WORKERS = OFFER + AMONG_WORKERS.encode()


class Failure(NamedTuple):
    """An error that an instruction has raised in a worker."""

    serial: int
    error: BaseException
    worker: Worker


class Coordinator:
    """The `Relay` of the caller's replica, among the workers that the monitor has as busy."""

    rank, on_device = 0, None

    def __init__(self, monitor: WorkerMonitor) -> None:
        self.failures: list[Failure] = []
        """The failures that have been heard of and not dealt with."""
        self.cause: list[BaseException] = []
        """The error in the caller for which the running instruction has been abandoned, if there is one."""
        self.before_exchange: Callable[[], Callable[[], None] | None] = type(None)
        """A weak reference to what sends the instructions that have been held back."""
        self._monitor = monitor

    @property
    def size(self) -> int:
        return len(self._monitor.busy) + 1

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        header = offer_header(tag)
        try:
            if (flush := self.before_exchange()) is not None:
                flush()
            while (offers := self._offers())[0].startswith(_AMONG_WORKERS):
                self._answer(offers[0][: offers[0].index(b"\0") + 1], offers, b"")
            return self._answer(header, offers, payload)
        except Cancelled:
            raise
        except BaseException as error:
            self.abandon(error)

    def _offers(self) -> list[bytes]:
        offers = []
        for worker in self._monitor.busy:
            if not self.failures:
                with phase("waiting"):
                    offers.append(frame := self._monitor.receive(worker))
                self._note(worker, frame)
            if self.failures:
                raise Cancelled
        return offers

    def _answer(self, header: bytes, offers: list[bytes], own: bytes) -> list[bytes]:
        if not all(offer.startswith(header) for offer in offers):
            raise disagreement()
        parts = [own, *(offer[len(header) :] for offer in offers)]
        told = [b""] * len(parts) if header.startswith(OFFER + TO_CALLER.encode()) else parts
        for rank, worker in enumerate(self._monitor.busy, 1):
            self._monitor.send(worker, answer_with([*told[:rank], *told[rank + 1 :]]))
        return parts

    def sleeper(self, descriptor: int) -> Callable[[int | None], None]:
        stopwatch, events, busy = Stopwatch(), select.poll(), self._monitor.busy
        for watched in (descriptor, *(worker.channel.fileno() for worker in busy)):
            events.register(watched, select.POLLIN)

        def sleep(suspect: int | None) -> None:
            # Not as soon as it is heard of, since the worker may have ended this wait before it failed.
            if self.failures:
                raise Cancelled
            try:
                if not any(worker.channel.has_buffered() for worker in busy):
                    events.poll(TICK * 1000)
                self.listen(stopwatch)
                self._monitor.check_on(busy[suspect - 1] if suspect else None, stopwatch)
            except BaseException as error:
                self.abandon(error)

        return sleep

    def listen(self, stopwatch: Stopwatch | None = None) -> None:
        """Take the frames that have come, outside an exchange through this relay."""
        for worker in self._monitor.busy:
            while not worker.channel.is_silent():
                if (frame := self._monitor.take_frame(worker, stopwatch := stopwatch or Stopwatch())) is not None:
                    self._note(worker, frame)

    def reply_of(self, worker: Worker) -> bytes:
        """Wait for a worker's reply to a call or a cancellation, and ignore its offers until then."""
        while not (frame := self._monitor.receive(worker)).startswith((DONE, REFUSED)):
            self._note(worker, frame)
        return frame

    def _note(self, worker: Worker, frame: bytes) -> None:
        if frame.startswith(FAILED):
            serial, error = failures.unpack(frame)
            if isinstance(error, TransferError):
                raise self._monitor.left(worker, error) from None
            self.failures.append(Failure(serial, error, worker))

    def abandon(self, error: BaseException) -> NoReturn:
        self.cause[:] = [error]
        del error  # Or this frame and the error's traceback would hold each other, and the pool.
        raise Cancelled from None
