"""A channel carries frames of bytes, and descriptors, over a socket. Every wait can be given up."""

import errno
import os
import select
import socket
import struct
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress

from .._system.waiting import TICK, WaitCheck

_HEADER = struct.Struct("<Q")
_MOST_DESCRIPTORS = 200  # The kernel takes 253 in one message.
_DESCRIPTOR_SPACE = 1024
_CHUNK = 1 << 16
_MOST_BACKLOG = 64 << 20


class Channel:
    """One end of the socket between the caller and a worker."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._unread, self._backlog, self._sending = bytearray(), bytearray(), threading.RLock()
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(connection, select.POLLIN)
        self._writable.register(connection, select.POLLOUT)
        self.descriptors: deque[int] = deque()
        """The descriptors received, in order. Each arrives no later than the frame that it was sent with."""

    def send(self, frame: bytes, descriptors: Sequence[int] = (), wait_check: WaitCheck = None) -> None:
        """Send a frame, or raise `ConnectionError` if the other end is closed."""
        while len(descriptors) > _MOST_DESCRIPTORS:
            self.send(b"", descriptors[:_MOST_DESCRIPTORS], wait_check)
            descriptors = descriptors[_MOST_DESCRIPTORS:]
        with self._sending:
            backlog, self._backlog = self._backlog, bytearray()
            self._write(b"".join([backlog, _HEADER.pack(len(frame)), frame]), descriptors, wait_check)

    def post(self, frame: bytes) -> None:
        """Send a frame from any thread. What the socket has no room for goes ahead of the next one.

        The caller may be blocked on its GPU until this worker has gone on, and reads nothing meanwhile.
        """
        with self._sending:
            if len(self._backlog) > _MOST_BACKLOG:
                self.send(frame)
                return
            self._backlog += _HEADER.pack(len(frame)) + frame
            with suppress(BlockingIOError):
                del self._backlog[: self._socket.send(self._backlog)]

    def flush(self) -> None:
        """Wait until what has been posted has been sent."""
        with self._sending:
            backlog, self._backlog = self._backlog, bytearray()
            self._write(bytes(backlog), (), None)

    def _write(self, data: bytes, descriptors: Sequence[int], wait_check: WaitCheck) -> None:
        unsent = memoryview(data)
        while unsent:
            try:
                if descriptors:
                    sent = socket.send_fds(self._socket, [unsent], descriptors)
                else:
                    sent = self._socket.send(unsent)
            except BlockingIOError:
                _wait(self._writable, wait_check)
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS or wait_check is None:
                    raise
                time.sleep(TICK)  # The kernel limits the descriptors in flight, so other workers must take theirs.
                wait_check()
            else:
                unsent, descriptors = unsent[sent:], ()

    def receive(self, wait_check: WaitCheck = None, spin: float = 0.0) -> bytes:
        """Return the next frame, polling for `spin` seconds before sleeping. A closed end raises `ConnectionError`."""
        unread = self._unread
        while True:
            if len(unread) >= _HEADER.size and len(unread) >= (end := _HEADER.size + _HEADER.unpack_from(unread)[0]):
                frame = bytes(unread[_HEADER.size : end])
                del unread[:end]
                if frame:
                    return frame
                continue
            if not (self._readable.poll(0) or self._turns_readable_within(spin)):
                _wait(self._readable, wait_check)
            data, ancillary, _, _ = self._socket.recvmsg(_CHUNK, _DESCRIPTOR_SPACE)
            if not data:
                raise ConnectionResetError
            unread += data
            for _, _, packed in ancillary:
                self.descriptors += array("i", packed)

    def frames_at_hand(self) -> Iterator[bytes]:
        """Yield the frames that come without a pause, also after the other end has been closed."""

        def give_up() -> None:
            raise TimeoutError

        give_up_at = time.monotonic() + 4 * TICK
        with suppress(OSError):
            while not self.is_silent() and time.monotonic() < give_up_at:
                yield self.receive(give_up)

    def fileno(self) -> int:
        return self._socket.fileno()

    def has_buffered(self) -> bool:
        """Tell whether something has been read that the socket no longer shows."""
        return bool(self._unread)

    def is_silent(self) -> bool:
        return not (self._unread or self._readable.poll(0))

    def _turns_readable_within(self, seconds: float) -> bool:
        give_up = time.perf_counter() + seconds
        while time.perf_counter() < give_up:
            os.sched_yield()
            if self._readable.poll(0):
                return True
        return False

    def close(self) -> None:
        self._socket.close()


def _wait(events: "select.poll", wait_check: WaitCheck) -> None:
    if wait_check is None:
        events.poll()
        return
    while not events.poll(TICK * 1000):
        wait_check()
