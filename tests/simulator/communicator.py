"""A communicator runs NCCL's operations one after another, on a thread and a stream of its own.

Every participant of an operation sends each of the others a message, with or without data, and is done when it has
theirs. Nobody is told of a peer's death or abort, so an operation that lacks a message spins until it is aborted.
"""

import ctypes
import os
import pickle
import queue
import select
import socket
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from .loading import native

_ANSWERS = {"send": "recv", "recv": "send"}


class Operation(NamedTuple):
    """One rank's part in a send, a receive or a collective."""

    name: str
    signature: tuple
    """The participants must agree on this."""
    peers: Sequence[int]
    source: torch.Tensor | None
    target: torch.Tensor | None
    combine: Callable[[list[bytes]], bytes] = b"".join
    """This makes the target's bytes of the participants' sources, in the order of their ranks."""


class _Span(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("size", ctypes.c_int64), ("is_written", ctypes.c_int64))


class _Aborted(Exception):
    pass


class Communicator:
    """This connects some ranks of a group. It starts connecting at once."""

    def __init__(self, store, name, rank, ranks, device):
        self.stream = torch.Stream(device)
        self._rank, self._is_aborted, self._failure = rank, False, None
        self._sockets, self._inboxes, self._unparsed, self._unsent = {}, {}, {}, {}
        self._queue, self._lock = queue.SimpleQueue(), threading.Lock()
        self._has_connected = ctypes.c_bool()
        self._woken, self._wake = os.pipe()
        native().sim_note_communicator(self.stream.stream_id)
        arguments = store, name, ranks, str(torch.sim.get_device_properties(device).uuid)
        # NCCL's own threads are not Python's, so abreast must not take this one for the user's.
        self._thread = threading.Thread(target=self._work, args=arguments, name="abreast's simulated NCCL", daemon=True)
        self._thread.start()

    def wait_until_connected(self):
        native().sim_block_until_set(ctypes.byref(self._has_connected))
        if self._failure or self._is_aborted:
            raise torch.distributed.DistBackendError(self._failure or "NCCL communicator was aborted.")

    def issue(self, operations):
        """Queue operations that progress together, after the current stream. Return the event of their end."""
        self.wait_until_connected()
        spans = [
            _Span(tensor.data_ptr(), tensor.nbytes, is_written)
            for operation in operations
            for tensor, is_written in ((operation.source, False), (operation.target, True))
            if tensor is not None
        ]
        size = sum(max(it.nbytes for it in (op.source, op.target) if it is not None) for op in operations)
        name = "+".join(dict.fromkeys(operation.name for operation in operations)).encode()
        arguments = self.stream.stream_id, name, ctypes.c_int64(size), (_Span * len(spans))(*spans), len(spans)
        with self._lock:
            self.wait_until_connected()
            self.stream.wait_stream(torch.accelerator.current_stream(self.stream.device))
            race = None
            try:  # A KeyboardInterrupt comes no sooner than after the call, and must not part it from the queueing.
                race = native().sim_issue(*arguments)
            finally:
                if race is None:
                    self._queue.put(list(operations))
            if race:
                raise RuntimeError(race.decode())
            return self.stream.record_event()

    def abort(self):
        """End this rank's operations, and leave poison in what they were to write."""
        with self._lock:
            if not self._is_aborted:
                self._is_aborted = True
                self._queue.put(None)
                os.close(self._wake)

    def join(self):
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _work(self, store, name, ranks, gpu):
        try:
            self._connect(store, name, ranks, gpu)
        except _Aborted:
            pass
        except Exception as error:
            self._failure = f"NCCL error: {error}"
        del store
        self._has_connected.value = True
        while (operations := self._queue.get()) is not None:
            try:
                self._run(operations)
            except _Aborted:
                _poison(operations)
            operations.clear()
            native().sim_finish(self.stream.stream_id)
        for connection in self._sockets.values():
            connection.close()
        os.close(self._woken)

    def _connect(self, store, name, ranks, gpu):
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := f"\0abreast-simulator-{uuid.uuid4()}")
            listener.listen()
            store.set(f"{name}/{self._rank}", f"{gpu} {address}")
            while not store.check([f"{name}/{rank}" for rank in ranks]):
                self._select([], [], 0.005)
            cards = {rank: store.get(f"{name}/{rank}").decode().split(" ") for rank in ranks}
            if len({gpu for gpu, _ in cards.values()}) < len(ranks):
                raise RuntimeError("invalid usage. Duplicate GPU detected")
            for rank in ranks:
                if rank < self._rank:
                    self._sockets[rank] = connection = socket.socket(socket.AF_UNIX)
                    connection.connect(cards[rank][1])
                    connection.send(bytes([self._rank]))
                elif rank > self._rank:
                    self._select([listener], [])
                    connection = listener.accept()[0]
                    self._sockets[connection.recv(1)[0]] = connection
        for rank, connection in self._sockets.items():
            connection.setblocking(False)
            self._inboxes[rank], self._unparsed[rank] = [], bytearray()

    def _select(self, readers, writers, seconds=None):
        """Return the descriptors that are ready, unless this communicator is aborted first."""
        poll = select.poll()
        for it in (self._woken, *readers, *writers):
            poll.register(it, select.POLLIN | (select.POLLOUT if it in writers else 0))
        ready = dict(poll.poll(None if seconds is None else seconds * 1000))
        if self._is_aborted:
            raise _Aborted
        return ready

    def _run(self, operations):
        self._select([], [], 0)
        while not native().sim_can_start(self.stream.stream_id):
            self._select([], [], 0.001)
        parts = [{self._rank: _bytes_of(operation.source)} for operation in operations]
        awaited = {}
        for operation, part in zip(operations, parts, strict=True):
            for peer in operation.peers:
                awaited.setdefault(peer, []).append((operation, part))
        for peer, own in awaited.items():
            frame = pickle.dumps([(it.name, it.signature, part[self._rank]) for it, part in own])
            self._unsent[peer] = memoryview(len(frame).to_bytes(8) + frame)
        while any([self._match(peer, own) for peer, own in awaited.items()]) or self._unsent:  # noqa: C419
            self._move_bytes()
        for operation, part in zip(operations, parts, strict=True):
            if operation.target is not None and operation.target.numel():
                result = operation.combine([part[rank] for rank in sorted(part)])
                ctypes.memmove(operation.target.data_ptr(), result, operation.target.nbytes)

    def _match(self, peer, awaited):
        """Take a peer's messages for the operations that await them, and tell whether any still does."""
        inbox = self._inboxes[peer]
        for operation, part in list(awaited):
            name = _ANSWERS.get(operation.name, operation.name)
            if (index := next((at for at, it in enumerate(inbox) if it[0] == name), None)) is None:
                continue
            if inbox[index][1] != operation.signature:
                break
            part[peer] = inbox.pop(index)[2]
            awaited[:] = [it for it in awaited if it[1] is not part]
        if awaited and inbox:  # The peer is waiting for something else, so neither will ever go on.
            ours, theirs = awaited[0][0][:2], inbox[0][:2]
            native().sim_report_violation(f"NCCL's rank {self._rank} runs {ours}, but rank {peer} {theirs}.".encode())
            while True:
                self._move_bytes()
        return bool(awaited)

    def _move_bytes(self):
        writers = [self._sockets[peer] for peer in self._unsent if peer in self._sockets]
        ready = self._select(self._sockets.values(), writers)
        for peer, connection in list(self._sockets.items()):
            if connection.fileno() not in ready:
                continue
            with suppress(BlockingIOError, ConnectionError):
                if peer in self._unsent:
                    self._unsent[peer] = self._unsent[peer][connection.send(self._unsent[peer], socket.MSG_NOSIGNAL) :]
                    if not self._unsent[peer]:
                        del self._unsent[peer]
            with suppress(BlockingIOError, ConnectionResetError):
                if not (received := connection.recv(1 << 18)):
                    self._sockets.pop(peer).close()
                (unparsed := self._unparsed[peer]).extend(received)
                while len(unparsed) >= (end := 8 + int.from_bytes(unparsed[:8])):
                    self._inboxes[peer] += pickle.loads(unparsed[8:end])
                    del unparsed[:end]


def _bytes_of(tensor):
    return b"" if tensor is None else ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def _poison(operations):
    for operation in operations:
        if operation.target is not None:
            ctypes.memset(operation.target.data_ptr(), 0xFF, operation.target.nbytes)
