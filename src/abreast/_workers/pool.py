"""The worker pool owns the workers of one model, and the caller's end of their transport."""

import logging
import weakref
from collections.abc import Sequence
from typing import Any

import cloudpickle

from .._errors import WorkerError, summarize
from .._system.waiting import WaitCheck
from . import failures
from .coordinator import Coordinator, Failure
from .launcher import Launcher
from .monitor import WorkerMonitor, name_of
from .protocol import BATCH, CALL, CANCEL, NOTICE, REFUSED, TransportCall, decode, encode

_log = logging.getLogger("abreast")


class WorkerPool:
    """Some workers, of which the first so many are sent the instructions.

    A pool that has lost a worker, or was interrupted in the middle of a frame, is closed for good.
    """

    def __init__(self, launcher: Launcher, timeout: float) -> None:
        self.launcher = launcher
        try:
            self._start(timeout)
        except OSError as error:
            if not error.errno:
                raise
            raise WorkerError(
                f"The workers could not be started ({summarize(error)}). Use fewer replicas, or raise the limits "
                "on open files and processes (ulimit -n and -u)."
            ) from None
        self.coordinator = Coordinator(self.monitor)
        # Weakly, since the monitor's finalizer holds the transport, and must not keep the monitor alive.
        self.peers = self.transport.open(weakref.proxy(self.coordinator), weakref.proxy(self))
        if _log.isEnabledFor(logging.DEBUG):  # Asking for the pids waits for the workers to be forked.
            _log.debug("started workers %s with a %s", self.pids, launcher.transport.__name__)

    def _start(self, timeout: float) -> None:
        endpoint = self.launcher.endpoint()
        self.transport = self.launcher.transport(endpoint)
        self.monitor = monitor = WorkerMonitor(self.launcher, self.transport, timeout)
        self.close, self._workers = monitor.close, monitor.workers
        for number, worker in enumerate(self._workers, 1):
            theirs, descriptors = endpoint._replace(number=number), self.transport.descriptors_for(number)
            monitor.send(worker, cloudpickle.dumps((self.launcher.transport, theirs, len(descriptors))), descriptors)

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(worker.process.pid for worker in self._workers)

    def select(self, size: int) -> None:
        """From now on, work with so many replicas, of which the caller's is one."""
        if size != self.coordinator.size:
            self.call_everywhere("wait")  # Until all have started, and none is reading what the last ones exchanged.
            self.monitor.busy = self._workers[: size - 1]

    def send(self, batch: Sequence[Any], size: int | None = None) -> None:
        """Send a batch of instructions to the selected workers, or to those of so many replicas."""
        frame, descriptors = encode(BATCH, batch)
        for worker in self.monitor.busy if size is None else self._workers[: size - 1]:
            self.monitor.send(worker, frame, descriptors)
        self.transport.transfers.post()

    def call_everywhere(self, method: str, *arguments: Any, is_slow: bool = False) -> list[Any]:
        call = TransportCall(method, arguments)
        for worker in self._workers if is_slow else ():
            worker.is_up = False
        self.monitor.is_loading = is_slow
        try:
            self._send_to_all(CALL, call)
            call.run(self.transport)
            replies = list(map(self.coordinator.reply_of, self._workers))
            self.transport.wait(self.check())
        except BaseException as error:
            raise self.monitor.broken(error) from None
        self.monitor.is_loading = False
        for worker, reply in zip(self._workers, replies, strict=True):
            if reply.startswith(REFUSED):
                failures.attribute(failure := failures.unpack(reply)[1], name_of(worker))
                raise failure
        return list(map(decode, replies))

    def notify(self, method: str, *arguments: Any) -> None:
        self._send_to_all(NOTICE, TransportCall(method, arguments))

    def _send_to_all(self, kind: bytes, call: TransportCall) -> None:
        frame, descriptors = encode(kind, call)
        for worker in self._workers:
            self.monitor.send(worker, frame, descriptors)

    def check(self) -> WaitCheck:
        return self.monitor.wait_check()

    def cancel(self, serial: int) -> Failure | None:
        """Have the workers give up the instruction with this number, and get in step. Return their earliest failure."""
        busy, coordinator = self.monitor.busy, self.coordinator
        try:
            for worker in busy:
                self.monitor.send(worker, encode(CANCEL, serial)[0])
            reductions = {decode(coordinator.reply_of(worker)) for worker in busy}
        except BaseException as error:
            raise self.monitor.broken(error) from None
        earliest = min(coordinator.failures, key=lambda it: it.serial, default=None)
        coordinator.failures = []
        if self.transport.endpoint.caller_has_rows:
            reductions.add(self.transport.transfers.reductions)
        if len(reductions) > 1:  # Some have started to sum gradients that the others never will.
            self.close()
        return earliest
