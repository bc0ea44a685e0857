"""The communication thread makes a process's transfers one after another, while the process computes.

A wait inside gloo or NCCL cannot be interrupted, so no other thread makes one. On a GPU the transfers run on a stream
of their own. It waits for the stream that asked for the transfer, but never the other way round: a transfer whose peer
has died would block that stream for good. Whoever needs the result waits for this thread instead.
"""

import queue
import threading
from collections.abc import Callable

import torch

from ..._errors import TransferError, summarize
from ..._system import threads
from ..._system.waiting import TICK, WaitCheck
from ..._torch.devices import has_streams, made_current

Transfer = Callable[[], object]
"""A transfer holds its tensors, so that they outlive their use on the other stream."""


class CommunicationThread:
    """This is a queue of transfers, with the thread that makes them."""

    def __init__(self, device: torch.device, on_failure: Callable[[], None]) -> None:
        self._device = device
        self._on_failure = on_failure
        self._stream = torch.Stream(device) if has_streams(device) else None
        self._queue: queue.SimpleQueue[tuple[Transfer, torch.Event | None] | threading.Event | None]
        self._queue = queue.SimpleQueue()
        self._failure: str | None = None
        self._is_idle = True
        self._thread = threading.Thread(target=self._work, name="abreast transfers", daemon=True)
        self._thread.start()

    def submit(self, transfer: Transfer) -> None:
        ready = None if self._stream is None else torch.accelerator.current_stream(self._device).record_event()
        self._is_idle = False
        self._queue.put((transfer, ready))

    def wait(self, wait_check: WaitCheck = None) -> None:
        """Wait until all that was submitted is done. Once a transfer has failed, this always raises `TransferError`."""
        if not self._is_idle:
            self._queue.put(reached := threading.Event())
            while not reached.wait(None if wait_check is None else TICK):
                assert wait_check is not None
                wait_check()
            self._is_idle = True
        if self._failure is not None:
            raise TransferError(self._failure)

    def stop(self, seconds: float) -> None:
        """Drop what has not begun, and wait so long for what has."""
        self._failure = self._failure or "the transport was closed"
        self._queue.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds)

    def _work(self) -> None:
        threads.use_one()
        # In inference mode, since only there can a tensor be filled that was made in it.
        with made_current(self._device, self._stream), torch.inference_mode():
            while (item := self._queue.get()) is not None:
                if isinstance(item, threading.Event):
                    item.set()
                elif self._failure is None:
                    self._make(*item)
                del item

    def _make(self, transfer: Transfer, ready: torch.Event | None) -> None:
        try:
            if self._stream is None or ready is None:
                transfer()
            else:
                self._stream.wait_event(ready)
                transfer()
                self._stream.record_event().synchronize()
        except Exception as error:
            self._failure = self._failure or summarize(error)
            self._on_failure()
