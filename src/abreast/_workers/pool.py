"""The worker pool runs one job at a time on the workers of one model."""

import itertools
import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import cloudpickle

from .._errors import CannotSplit, TransferError, WorkerError, not_rebuilt, summarize
from .._replica.messages import Load
from .._system import threads
from .._torch.phases import is_recorded, phase
from .._torch.settings import Settings
from .._transport.interface import PassPlan
from .._transport.peers import Alone
from .coordinator import Coordinator
from .jobs import Handle, InProcessWorker, Request
from .launcher import Launcher, RemoteWorker
from .monitor import WorkerMonitor
from .protocol import CANCEL, DONE, NOTICE, ImportContext, Job, TransportCall
from .serialization import Classes, EncodedMessage, Serializer, is_self_contained

_log = logging.getLogger("abreast")


class WorkerPool:
    """A pool owns a model's workers and the caller's end of their transport.

    An exception in a job cancels that job. A pool that has lost a worker, or was interrupted in the middle of a job,
    is closed for good.
    """

    def __init__(self, launcher: Launcher, timeout: float) -> None:
        self.launcher = launcher
        self.classes = Classes()
        try:
            self._start(timeout)
        except OSError as error:
            if not error.errno:
                raise
            raise WorkerError(
                f"The workers could not be started ({summarize(error)}). Use fewer replicas, or raise the limits "
                "on open files and processes (ulimit -n and -u)."
            ) from None
        self._in_process = [InProcessWorker(self.transport)] * launcher.in_process_replicas
        self._coordinator = Coordinator(self._monitor, self.classes)
        self._numbers = itertools.count()
        self._is_cancelled = False
        self._dropped: dict[int, int] = {}
        """The numbers of the handles that have been dropped, each with how many workers have yet to hear of it."""
        self._settings: tuple[Settings, int] | None = None
        """The settings that were sent last, with how many workers have them."""
        if _log.isEnabledFor(logging.DEBUG):  # Asking for the pids waits for the workers to be forked.
            _log.debug("started workers %s with a %s", self.pids, launcher.transport.__name__)

    def _start(self, timeout: float) -> None:
        endpoint = self.launcher.endpoint()
        self.transport = self.launcher.transport(endpoint)
        self._monitor = monitor = WorkerMonitor(self.launcher, self.transport, timeout, self.classes)
        self.close, self._remote, self._serializers = monitor.close, monitor.workers, dict[RemoteWorker, Serializer]()
        for number, worker in enumerate(self._remote, 1):
            theirs, descriptors = endpoint._replace(number=number), self.transport.descriptors_for(number)
            monitor.send(worker, cloudpickle.dumps((self.launcher.transport, theirs, len(descriptors))), descriptors)
            self._serializers[worker] = Serializer(worker.channel, self.transport.mailboxes(number), self.classes)

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(worker.pid for worker in self._remote)

    def is_usable(self) -> bool:
        """Tell whether it can take a job. A worker that is lost over a job which had failed anyway needs no error."""
        if self.close.alive:
            with suppress(WorkerError):
                self._finish_cancelled_job()
        return self._monitor.are_all_alive()

    def new_handle(self, replicas: int) -> Handle:
        """Return a handle for something that each of the first replicas' workers is to keep."""
        return Handle(next(self._numbers), replicas - len(self._in_process), self._dropped)

    def run(self, request: Request, plan: PassPlan, subject: Handle | None, product: Handle | None) -> list[Any]:
        """Give the first replicas a request, and return their replies, which the next job may overwrite.

        The request is about what each worker keeps as `subject`, and what it makes is kept as `product`.
        """
        replicas = plan.replicas
        if not (count := replicas - len(self._in_process)):
            # The others are not waited for, since they may still be busy with a job that has failed.
            return [self._in_process[0].run(request, subject, product, Alone())]
        with self._cancelling_on_error():
            own_threads, their_threads = self.launcher.threads(replicas)
            numbers = subject.number if subject else None, product.number if product else None
            theirs = request.for_workers() if isinstance(request, Load) else request
            # This comes first, while all threads can help with the copying.
            messages = self._encode(Job(theirs, *numbers, replicas, their_threads), count)
            with threads.limited_to(own_threads):
                self._send(messages, plan)
                coordinator = self._coordinator
                with (
                    coordinator.job(self._remote[:count], len(self._in_process)),
                    self.transport.peers(coordinator) as peers,
                ):
                    replies = [worker.run(request, subject, product, peers) for worker in self._in_process]
                return replies + self._receive(count)

    def call_everywhere(self, method: str, *arguments: Any, is_slow: bool = False) -> list[Any]:
        call, count = TransportCall(method, arguments), len(self._remote)
        with self._cancelling_on_error():
            for worker in self._remote if is_slow else ():
                worker.is_up = False
            self._send(self._encode(Job(call, None, None, 0, 0), count), None)
            with self._coordinator.job(self._remote, 0):
                call.run(self.transport)
            return self._receive(count)

    def notify(self, count: int, method: str, *arguments: Any) -> None:
        notice = NOTICE + pickle.dumps(TransportCall(method, arguments))
        for worker in self._remote[:count]:
            self._monitor.send(worker, notice)

    @contextmanager
    def _cancelling_on_error(self) -> Iterator[None]:
        if not self.close.alive:
            raise WorkerError(
                "The workers that ran this forward pass have been stopped, by a failure or by release(). "
                "Run the forward pass again."
            )
        with self._monitor.watching():
            try:
                self._finish_cancelled_job()
                yield
            except BaseException as error:
                if not self.close.alive:
                    raise
                if isinstance(error, TransferError) or self._monitor.has_aborted():
                    raise self._monitor.broken(error) from None
                if isinstance(error, Exception) and not isinstance(error, WorkerError):
                    self._cancel()
                else:
                    self.close()
                raise

    def _encode(self, job: Job, count: int) -> list[EncodedMessage]:
        """Return the message for each of the first workers. Those that one message can reach get the same."""
        self._monitor.is_loading = job.is_setup
        settings = Settings.capture(self.launcher.model_device.type, self.launcher.devices[-1].type)
        are_known = self._settings is not None and settings == self._settings[0] and count <= self._settings[1]
        imports = ImportContext.capture(is_remote=self._remote[0].node is not None) if job.is_setup else None
        dropped = self._dropped.copy()
        job = Job(*job[:5], None if are_known else settings, imports, list(dropped), is_recorded())
        messages = []
        for audience in self.transport.audiences(count):
            first = self._remote[audience[0]]
            try:
                message = self._serializers[first].encode(job, first.rank if len(audience) == 1 else None)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                way_out = "Pass tensors, numbers and containers of them."
                raise CannotSplit("an argument cannot be sent to another process", way_out, summarize(error)) from None
            messages += [message] * len(audience)
        if not are_known:
            self._settings = settings, count
        for number, keepers in dropped.items():
            if keepers <= count:
                del self._dropped[number]
        return messages

    def _send(self, messages: Sequence[EncodedMessage], plan: PassPlan | None) -> None:
        try:
            with self.transport.dispatching(self, plan):
                for worker, message in zip(self._remote, messages, strict=False):
                    self._monitor.busy.append(worker)
                    self._monitor.send(worker, message.frame, message.descriptors)
                    message.send_tensors()
        except BaseException as error:
            raise self._monitor.broken(error) from None

    def _receive(self, count: int) -> list[Any]:
        decoders = self._accept_replies()
        try:
            replies = {decode: decode() for decode in set(decoders.values())}
            return [replies[decoders[worker]] for worker in self._remote[:count]]
        except Exception as error:
            raise not_rebuilt("an output", error) from None

    def _accept_replies(self) -> dict[RemoteWorker, Callable[[], Any]]:
        """This follows the caller's own part, so that its transfers are queued in the same order as the workers'."""
        try:
            decoders, known = {}, dict[bytes, Callable[[], Any]]()
            for worker, frame in self._coordinator.take_replies().items():
                if frame in known:  # The workers mostly have the same to say, which is then decoded once.
                    decoders[worker] = known[frame]
                elif frame.startswith(DONE):
                    decoders[worker] = self._serializers[worker].accept(frame)
                    if is_self_contained(frame):
                        known[frame] = decoders[worker]
            with phase("transfer"):
                self.transport.wait(self._monitor.wait_check())
        except BaseException as error:
            raise self._monitor.broken(error) from None
        return decoders

    def _cancel(self) -> None:
        """Unblock the workers. The next job waits for them, unless their transfers could block the user meanwhile."""
        self._is_cancelled = True
        self._settings = None  # A worker may not even have understood its job.
        with suppress(WorkerError):
            for worker in self._monitor.busy:
                self._monitor.send(worker, CANCEL)
            if self.transport.can_block:
                self._finish_cancelled_job()

    def _finish_cancelled_job(self) -> None:
        if self._is_cancelled:
            self._coordinator.discard_rest()
            self._accept_replies()
            self._is_cancelled = False
