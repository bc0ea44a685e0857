"""The workers of one model, and the running of one job on all of them and in the caller at once."""

import itertools
import pickle
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from .._errors import CannotSplit, TransferError, WorkerError, not_rebuilt, summarize, users_stack_level
from .._system import threads
from .._torch.phases import is_recorded, phase
from .._torch.settings import Settings
from .._transport.distributed.parameters import Arenas, LodgedParameters
from .._transport.distributed.transport import Meeting, Port, host_meeting
from .._transport.peers import Peers
from .._transport.shared_memory.gradients import Board
from . import log_forwarding
from .coordinator import Coordinator
from .local_launcher import Launcher
from .monitor import Worker, WorkerMonitor
from .posts import Transfers
from .protocol import CANCEL, DONE, ERRAND, Errand, Job, Request, Surroundings, is_setup
from .serialization import Classes, Letter, Wire

_SPIN_SECONDS = 0.005
"""Replicas mostly arrive within this of each other, and waking a core that has gone to sleep takes time."""


class WorkerPool:
    """A pool that has lost a worker, or was interrupted in the middle of a job, is closed for good."""

    def __init__(self, site: Launcher, timeout: float) -> None:
        self.site = site
        self.classes = Classes()
        spin = 0.0 if site.is_remote else _SPIN_SECONDS
        self._monitor = monitor = WorkerMonitor(timeout, spin, partial(log_forwarding.repeat, decode=self.classes.load))
        self.close = monitor.close
        self.board: Board | None = None
        self.port: Port | None = None
        try:
            site.start(monitor.workers.append)
            if site.is_remote:  # They have dialled us, and from here a stopped one cannot be told from a slow one.
                monitor.note_start()
            if site.shares_memory:
                self.board = Board.create()
            else:
                self.port = Port(0, site.home, site.host())
                monitor.afterwards.append(self.port.close)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and error.errno:
                raise WorkerError(
                    f"The workers could not be started ({summarize(error)}). Use fewer replicas, or raise the limits "
                    "on open files and processes (ulimit -n and -u)."
                ) from None
            raise
        self._wires = {worker: self._wire_to(seat, worker) for seat, worker in enumerate(monitor.workers, 1)}
        self._coordinator = Coordinator(monitor, self.classes)
        self._arenas: Arenas | None = None
        self._numbers = itertools.count()
        self._forgotten: list[list[int]] = [[] for _ in monitor.workers]
        self._settings: dict[Worker, Settings] = {}

    def _wire_to(self, seat: int, worker: Worker) -> Wire:
        post = worker.mailboxes if self.port is None else Transfers(self.port, seat)
        assert post is not None
        return Wire(worker.channel, post, self.classes)

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(worker.pid for worker in self._monitor.workers)

    def is_whole(self) -> bool:
        """Whether it can take a job. A worker that is lost over a job which had failed anyway needs no error."""
        if self.close.alive:
            with suppress(WorkerError):
                self._finish_cancelled_job()
        return self._monitor.is_whole()

    def number_for(self, owner: object, workers: int) -> int:
        """A number under which the first workers can keep something. They drop it after `owner` has been dropped."""
        number = next(self._numbers)
        weakref.finalize(owner, _forget, number, self._forgotten[:workers], self.port).atexit = False
        return number

    def lodge(self, tensors: Sequence[Tensor]) -> LodgedParameters:
        """On the collective link: give these tensors a place in every process."""
        assert self.port is not None
        if self._arenas is None:
            self._connect(self.port)
            self._arenas = Arenas(self.port)
        return self._arenas.lodge(tensors, self._allot)

    def _connect(self, port: Port) -> None:
        self._everywhere(Errand("wait"))  # So that no one waits in torch for a worker that is still starting.
        self._monitor.allow_start_up()  # NCCL's takes many seconds.
        try:
            store, number = host_meeting(port.host)
            meeting = Meeting(port.host, number, len(self._wires) + 1, not self.site.is_remote, self.site.faster)
            complaints = self._everywhere(Errand("connect", (meeting,)), lambda: port.connect(meeting, store))
        except BaseException:
            self.close()
            raise
        if complaint := next(filter(None, [port.complaint, *complaints]), None):
            warnings.warn(
                f"NCCL failed a test transfer ({complaint}), so abreast moves tensors through the host with gloo, "
                "which is slower. NCCL_DEBUG=INFO may show why, and NCCL_P2P_DISABLE=1 often helps.",
                RuntimeWarning,
                stacklevel=users_stack_level(),
            )

    def _allot(self, size: int, owner: object) -> int:
        errand = Errand("allot", (self.number_for(owner, len(self._wires)), size))
        self._everywhere(errand, partial(errand.run, self.port))
        return int(errand.arguments[0])

    def _everywhere(self, errand: Errand, here: Callable[[], object] = lambda: None) -> list[Any]:
        return self.run(lambda _: here(), [errand] * len(self._wires), len(self._wires) + 1)[1]

    def run(
        self,
        here: Callable[[Peers], Any],
        requests: Sequence[Request],
        replicas: int,
        subject: int | None = None,
        product: int | None = None,
        for_the_rest: Errand | None = None,
    ) -> tuple[Any, list[Any]]:
        """Run `here` in the caller, and one request in each of the first workers. Returns its result and their replies.

        If there are more `replicas` than requests, `here` is replica 0. The next job may overwrite the replies.
        """
        if not self.close.alive:
            raise WorkerError(
                "The workers that ran this forward pass have been stopped, by a failure or by release(). "
                "Run the forward pass again."
            )
        monitor = self._monitor
        try:
            self._finish_cancelled_job()
            workers, (own_threads, their_threads) = monitor.workers[: len(requests)], self.site.threads(replicas)
            # While all threads can help with the copying.
            letters = self._encode(requests, subject, product, replicas, their_threads)
            with threads.limited_to(own_threads):
                self._dispatch(letters, for_the_rest)
                result = self._coordinator.run(here, workers, is_replica=replicas > len(requests))
                return result, self._open(self._accept_replies(), workers)
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, WorkerError) and self.close.alive:
                self._cancel()
                raise
            if isinstance(error, TransferError):
                raise monitor.broken(error) from None
            self.close()
            raise

    def _encode(
        self, requests: Sequence[Request], subject: int | None, product: int | None, replicas: int, count: int
    ) -> list[Letter]:
        self._monitor.is_loading = is_loading = any(map(is_setup, requests))
        settings = Settings.capture(self.site.home.type, self.site.devices[-1].type)
        surroundings = Surroundings.capture(self.site.is_remote) if is_loading else None
        letters = []
        for (worker, wire), forgotten, request in zip(self._wires.items(), self._forgotten, requests, strict=False):
            forget = forgotten.copy()
            new_settings = None if self._settings.get(worker) == settings else settings
            self._settings[worker] = settings
            job = Job(request, subject, product, replicas, count, new_settings, surroundings, forget, is_recorded())
            try:
                letters.append(wire.encode(job))
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                way_out = "Pass tensors, numbers and containers of them."
                raise CannotSplit("an argument cannot be sent to another process", way_out, summarize(error)) from None
            del forgotten[: len(forget)]
        return letters

    def _dispatch(self, letters: Sequence[Letter], for_the_rest: Errand | None) -> None:
        monitor = self._monitor
        try:
            if self._arenas is not None and (stretches := self._arenas.take_unsent()):
                self._tell(monitor.workers, errand := Errand("pass_down", (stretches,)))
                errand.run(self.port)
            for worker, letter in zip(monitor.workers, letters, strict=False):
                monitor.busy.append(worker)
                monitor.send(worker, letter.frame, letter.descriptors)
                letter.dispatch_tensors()
            if for_the_rest is not None:
                self._tell(monitor.workers[len(letters) :], for_the_rest)
        except BaseException as error:
            raise monitor.broken(error) from None

    def _tell(self, workers: Sequence[Worker], errand: Errand) -> None:
        for worker in workers:
            self._monitor.send(worker, ERRAND + pickle.dumps(errand))

    def _accept_replies(self) -> dict[Worker, Callable[[], Any]]:
        """Only after the caller's own part, so that its transfers are queued in the same order as the workers'."""
        try:
            frames = self._coordinator.take_replies().items()
            openers = {worker: self._wires[worker].accept(frame) for worker, frame in frames if frame.startswith(DONE)}
            if self.port is not None:
                with phase("transfer"):
                    self.port.wait(self._monitor.wait_check())
        except BaseException as error:
            raise self._monitor.broken(error) from None
        return openers

    def _open(self, openers: dict[Worker, Callable[[], Any]], workers: Sequence[Worker]) -> list[Any]:
        try:
            return [openers[worker]() for worker in workers]
        except Exception as error:
            raise not_rebuilt("an output", error) from None

    def _cancel(self) -> None:
        """Unblock the workers without waiting for them. The next job does that."""
        self._settings.clear()  # A worker may not even have understood its job.
        with suppress(WorkerError):
            for worker in self._monitor.busy:
                self._monitor.send(worker, CANCEL)

    def _finish_cancelled_job(self) -> None:
        self._coordinator.discard_rest()
        self._accept_replies()


def _forget(number: int, lists: Sequence[list[int]], port: Port | None) -> None:
    for forgotten in lists:
        forgotten.append(number)
    if port is not None:
        port.arenas.pop(number, None)
