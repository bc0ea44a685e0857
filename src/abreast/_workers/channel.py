"""A channel carries frames of bytes, and descriptors, over a socket. Every wait can be given up."""

import errno
import os
import select
import socket
import struct
import time
from array import array
from collections import deque
from collections.abc import Sequence

from .._system.waiting import TICK, WaitCheck

_HEADER = struct.Struct("<Q")
_MOST_DESCRIPTORS = 200  # The kernel takes 253 in one message.
_DESCRIPTOR_SPACE = 1024
_CHUNK = 1 << 16


class Channel:
    """This is one end of the socket between the caller and a worker."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._unread = bytearray()
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(connection, select.POLLIN)
        self._writable.register(connection, select.POLLOUT)
        self.descriptors: deque[int] = deque()
        """Those received, in order. Each arrives no later than the frame that it was sent with."""

    def send(self, frame: bytes, descriptors: Sequence[int] = (), wait_check: WaitCheck = None) -> None:
        """Send a frame, or raise `ConnectionError` if the other end is closed."""
        while len(descriptors) > _MOST_DESCRIPTORS:
            self.send(b"", descriptors[:_MOST_DESCRIPTORS], wait_check)
            descriptors = descriptors[_MOST_DESCRIPTORS:]
        unsent = memoryview(_HEADER.pack(len(frame)) + frame)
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
