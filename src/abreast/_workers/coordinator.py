"""The coordinator is the caller's part in a job: it relays the replicas' exchanges, and collects their replies."""

import select
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from .._errors import Disagreement, MissingImport
from .._system.waiting import TICK, Stopwatch
from .._torch.phases import phase
from . import failures
from .launcher import RemoteWorker
from .monitor import WorkerMonitor, name_of
from .protocol import FAILED, OFFER, Cancelled, answer_with, offer_header
from .serialization import Classes


class Coordinator:
    """The coordinator serves one job at a time. It is also the `Relay` of a replica in the caller."""

    rank, on_device = 0, None

    def __init__(self, monitor: WorkerMonitor, classes: Classes) -> None:
        self.size = 1
        self._monitor = monitor
        self._classes = classes
        self._workers: Sequence[RemoteWorker] = ()
        self._replies: dict[RemoteWorker, bytes] = {}
        self._failure: list[BaseException] = []

    @contextmanager
    def job(self, workers: Sequence[RemoteWorker], in_process_replicas: int) -> Iterator[None]:
        """Surround the caller's own part of a job that `workers` have been sent, and then wait for their replies."""
        self._workers, self.size, self._failure = workers, len(workers) + in_process_replicas, []
        try:
            yield
        except Cancelled:
            pass
        except Exception as error:
            if in_process_replicas:
                failures.attribute(error, "replica 0")
            raise
        if self._failure:
            raise self._failure.pop()  # In a variable it would form a cycle with its traceback, which holds the pool.
        while offers := [frame for frame in map(self._next, workers) if frame is not None]:
            header = offers[0][: offers[0].index(b"\0") + 1]
            if len(offers) < self.size or not all(offer.startswith(header) for offer in offers):
                raise Disagreement
            self._answer([offer[len(header) :] for offer in offers])

    def take_replies(self) -> dict[RemoteWorker, bytes]:
        replies, self._replies = self._replies, {}
        return replies

    def discard_rest(self) -> None:
        """Wait for the workers that are still busy with a cancelled job, and ignore their offers."""
        while self._monitor.busy:
            with suppress(Warning):
                if not (frame := self._monitor.receive(worker := self._monitor.busy[0])).startswith(OFFER):
                    self._replies[worker] = frame

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        header, parts = offer_header(tag), [payload]
        try:
            for worker in self._workers:
                if (offer := self._next(worker)) is None or not offer.startswith(header):
                    raise Disagreement
                parts.append(offer[len(header) :])
            self._answer(parts)
        except BaseException as error:
            self.abandon(error)
        return parts

    def sleeper(self, descriptor: int) -> Callable[[int | None], None]:
        stopwatch, events = Stopwatch(), select.poll()
        workers = {worker.channel.fileno(): worker for worker in self._monitor.busy}
        for watched in (descriptor, *workers):
            events.register(watched, select.POLLIN)

        def sleep(suspect: int | None) -> None:
            try:
                buffered = [at for at, worker in workers.items() if worker.channel.has_buffered()]
                for ready in buffered or [at for at, _ in events.poll(TICK * 1000) if at != descriptor]:
                    if (frame := self._monitor.take_frame(workers[ready], stopwatch)) is not None:
                        events.unregister(ready)
                        self._take_reply(workers.pop(ready), frame)
                self._monitor.check_on(next((it for it in self._workers if it.rank == suspect), None), stopwatch)
            except BaseException as error:
                self.abandon(error)

        return sleep

    def abandon(self, error: BaseException) -> NoReturn:
        self._failure[:] = [error]
        del error  # Or this frame and the error's traceback would hold each other, and the pool.
        raise Cancelled from None

    def _next(self, worker: RemoteWorker) -> bytes | None:
        """Return a worker's next offer, or `None` if it has replied. Raise its error if it has failed."""
        if worker in self._replies:
            return None
        with phase("waiting"):
            frame = self._monitor.receive(worker)
        if frame.startswith(OFFER):
            return frame
        self._take_reply(worker, frame)
        return None

    def _take_reply(self, worker: RemoteWorker, frame: bytes) -> None:
        self._replies[worker] = frame
        if frame.startswith(FAILED):
            raise self._failure_in(frame, worker)

    def _failure_in(self, frame: bytes, worker: RemoteWorker) -> BaseException:
        failure = failures.unpack(frame, self._classes)
        if isinstance(failure, MissingImport) and worker.node:
            return ImportError(
                f"{name_of(worker)} could not load the model or an argument ({failure.detail}). Install that on every "
                "node, or send your files along: ray.init(runtime_env={'working_dir': '.'})."
            )
        failures.attribute(failure, name_of(worker))
        return failure

    def _answer(self, parts: Sequence[bytes]) -> None:
        for worker in self._workers:
            self._monitor.send(worker, answer_with([*parts[: worker.rank], *parts[worker.rank + 1 :]]))
