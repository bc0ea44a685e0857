"""A queue makes a process's transfers one after another, while the process computes.

gloo's calls block and cannot be interrupted, so a thread makes them. NCCL's only put kernels on a GPU's stream, so the
thread that computes makes them itself. That keeps them in one order with its collectives, which NCCL requires.
"""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

import torch

from ..._errors import TransferError
from ..._system import threads
from ..._system.waiting import TICK, WaitCheck
from ..._torch.devices import has_streams, made_current

Transfer = Callable[[], object]
"""A transfer holds its tensors, so that they outlive their use on another stream."""

_SPIN_SECONDS, _NAP_SECONDS = 0.1, 0.001


class Queue(Protocol):
    """Once a transfer has failed or the queue has been stopped, its methods raise `TransferError`."""

    count: int
    """The number of the latest transfer."""

    def submit(self, transfer: Transfer) -> int:
        """Queue a transfer behind the work that the current stream has been given, and return its number."""

    def wait(self, check: WaitCheck = None, until: int | None = None) -> None:
        """Have all that this thread does from now on follow the transfers up to a number, or all of them."""

    def is_busy(self) -> bool:
        """Tell whether a transfer is unfinished. Any thread may ask."""


class CommunicationThread:
    """This `Queue` is for gloo. On a GPU, its copies to and from the host run on a stream of their own."""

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

    def submit(self, transfer: Transfer) -> int:
        ready = None if self._stream is None else torch.accelerator.current_stream(self._device).record_event()
        self.count += 1
        self._queue.put((transfer, ready))
        return self.count

    def wait(self, check: WaitCheck = None, until: int | None = None) -> None:
        until = self.count if until is None else until
        while self._finished < until and self.failure is None:
            with self._progress:
                is_over = self._progress.wait_for(lambda: self._finished >= until, TICK)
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
    """This `Queue` is for NCCL. Waiting for it holds up the current stream, and only `synchronize` the host."""

    def __init__(self, device: torch.device) -> None:
        self.count = 0
        self._device = device
        self._stream = torch.Stream(device)
        self._unawaited = deque[tuple[int, torch.Event, Transfer]]()
        self._latest: torch.Event | None = None
        self._known_finished: torch.Event | None = None
        """This spares `is_busy` a question to the driver."""
        self._is_issuing = False
        self._failure: TransferError | None = None

    def submit(self, transfer: Transfer) -> int:
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))
        with made_current(self._device, self._stream):
            finished = self.run(transfer)
        self._unawaited.append((self.count, finished, transfer))
        return self.count

    def run(self, transfer: Transfer) -> torch.Event:
        """Make a transfer on the current stream, for work that needs its result at once."""
        self._require_working()
        self.count += 1
        self._is_issuing = True
        try:
            transfer()
            self._latest = finished = torch.accelerator.current_stream(self._device).record_event()
        except Exception as error:
            self._failure = self._failure or TransferError.caused_by(error)
            raise TransferError(*self._failure.args) from None
        finally:
            self._is_issuing = False
        return finished

    def wait(self, check: WaitCheck = None, until: int | None = None) -> None:
        self._require_working()
        while self._unawaited and (until is None or self._unawaited[0][0] <= until):
            torch.accelerator.current_stream(self._device).wait_event(self._unawaited[0][1])
            self._unawaited.popleft()

    def synchronize(self, check: WaitCheck) -> None:
        """Wait on the host until all transfers, and all work on the current stream, have really been done."""
        self.wait()
        finished, start = torch.accelerator.current_stream(self._device).record_event(), time.perf_counter()
        checked = start
        while not finished.query():  # Unlike torch's own wait, this one can be given up.
            if (now := time.perf_counter()) - start < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(_NAP_SECONDS)
            if now - checked > TICK and check is not None:
                checked = now
                check()
        self._known_finished = self._latest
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
