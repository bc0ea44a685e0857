"""A queue makes a process's transfers one after another, while the process computes.

gloo's calls block and cannot be interrupted, so a thread makes them. NCCL's only put kernels on a GPU's stream, so the
thread that computes makes them itself. That keeps them in one order with its collectives, which NCCL requires.
Once a transfer has failed or a queue has been stopped, waiting for it raises `TransferError`.
"""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ..._errors import TransferError
from ..._system import threads
from ..._system.waiting import TICK, WaitCheck
from ..._torch.devices import has_streams, made_current

Transfer = Callable[[], object]
"""A transfer holds its tensors, so that they outlive their use on another stream."""

_SPIN_SECONDS, _NAP_SECONDS = 0.1, 0.001


@contextmanager
def failing_as_transfer() -> Iterator[None]:
    """Surround what other ends count on already, so that any error in it leaves the ends out of step."""
    try:
        yield
    except Exception as error:
        raise TransferError.caused_by(error) from None


class CommunicationThread:
    """The queue for gloo. On a GPU, its copies to and from the host run on a stream of their own."""

    def __init__(self, device: torch.device, on_failure: Callable[[], None]) -> None:
        self.count = self._finished = 0
        self._device = device
        self._on_failure = on_failure
        self._stream = torch.Stream(device) if has_streams(device) else None
        self._queue = queue.SimpleQueue[tuple[Transfer, torch.Event | None] | None]()
        self._progress = threading.Condition()
        self.failure: TransferError | None = None
        self._thread = threading.Thread(target=self._work, name="abreast transfers", daemon=True)
        self._thread.start()

    def submit(self, transfer: Transfer, is_on_host: bool = False) -> None:
        """Queue a transfer. Unless all its tensors are on the host, it follows the current stream's work."""
        ready = None
        if self._stream is not None and not is_on_host:
            with failing_as_transfer():
                ready = torch.accelerator.current_stream(self._device).record_event()
        self.count += 1
        self._queue.put((transfer, ready))

    def wait(self, check: WaitCheck = None) -> None:
        while self.is_busy() and self.failure is None:
            with self._progress:
                is_over = self._progress.wait_for(lambda: not self.is_busy(), TICK)
            if not is_over and check is not None:
                check()
        if self.failure is not None:
            raise TransferError(*self.failure.args)

    def is_busy(self) -> bool:
        return self._finished < self.count

    def stop(self, seconds: float) -> None:
        """Drop what has not begun, and wait so long for what has."""
        self.failure = self.failure or TransferError("the transport was closed")
        self._queue.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds)

    def _work(self) -> None:
        threads.use_one()
        # In inference mode, since only there can a tensor be filled that was made in it.
        with made_current(self._device, self._stream), torch.inference_mode():
            while (item := self._queue.get()) is not None:
                if self.failure is None:
                    self._make(*item)
                del item
                with self._progress:
                    self._finished += 1
                    self._progress.notify_all()

    def _make(self, transfer: Transfer, ready: torch.Event | None) -> None:
        try:
            if self._stream is None or ready is None:
                transfer()
            else:
                self._stream.wait_event(ready)
                try:
                    transfer()
                finally:
                    self._stream.record_event().synchronize()
        except Exception as error:
            self.failure = self.failure or TransferError.caused_by(error)
            self._on_failure()


class CommunicationStream:
    """The queue for NCCL. Waiting for it holds up the current stream, and only `synchronize` the host."""

    def __init__(self, device: torch.device) -> None:
        self.count = 0
        self._device = device
        self._stream = torch.Stream(device)
        self._unawaited = list[Transfer]()
        self._latest: torch.Event | None = None
        self._known_finished: torch.Event | None = None
        """Spares `is_busy` a question to the driver."""
        self._is_issuing = False
        self._failure: TransferError | None = None

    def submit(self, transfer: Transfer) -> None:
        """Queue a transfer behind the current stream's work."""
        with failing_as_transfer():
            self._stream.wait_stream(torch.accelerator.current_stream(self._device))
            with made_current(self._device, self._stream):
                self.run(transfer)
        self._unawaited.append(transfer)

    def run(self, transfer: Transfer) -> None:
        """Make a transfer on the current stream, for work that needs its result at once."""
        self._require_working()
        self.count += 1
        self._is_issuing = True
        try:
            transfer()
            self._latest = torch.accelerator.current_stream(self._device).record_event()
        except Exception as error:
            self._failure = self._failure or TransferError.caused_by(error)
            raise TransferError(*self._failure.args) from None
        finally:
            self._is_issuing = False

    def wait(self) -> None:
        self._require_working()
        if self._unawaited:
            torch.accelerator.current_stream(self._device).wait_stream(self._stream)
            self._unawaited.clear()

    def synchronize(self, check: WaitCheck) -> None:
        """Wait on the host until all transfers have really been done. NCCL makes them in order."""
        start = checked = time.perf_counter()
        while self.is_busy():  # Unlike torch's own wait, this one can be given up.
            if (now := time.perf_counter()) - start < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(_NAP_SECONDS)
            if now - checked > TICK and check is not None:
                checked = now
                check()
        self._require_working()  # An abort ends the kernels too, and leaves garbage.

    def is_busy(self) -> bool:
        if (latest := self._latest) is not self._known_finished and latest is not None and latest.query():
            self._known_finished = latest
        return self._is_issuing or latest is not self._known_finished

    def stop(self) -> None:
        """Refuse all further use. Any thread may call this, and must do so before it aborts the process group."""
        self._failure = self._failure or TransferError("it was aborted")

    def drain(self, seconds: float) -> None:
        """After an abort, let the rest of the stream's work end before its tensors are freed or edited."""
        finished, give_up = self._stream.record_event(), time.monotonic() + seconds
        torch.accelerator.current_stream(self._device).wait_event(finished)
        while not finished.query() and time.monotonic() < give_up:
            time.sleep(_NAP_SECONDS)
        self._unawaited.clear()

    def _require_working(self) -> None:
        if self._failure is not None:
            raise TransferError(*self._failure.args)
