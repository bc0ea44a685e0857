"""Gets a segment of shared memory into another process by way of a pickle.

The memory has no name, so that nothing is left behind, and what travels is its descriptor. multiprocessing hands one
to a process that it is starting. Through a queue it would need the sender to stay alive, so there a keeper holds it.
"""

import errno
import multiprocessing
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import Any

from .._system.lifetimes import WeakMap, WeakValueMap
from .._transport.shared_memory.segment import SharedSegment
from . import keeper

_MOST_INHERITED = 64
"""A fork server passes fewer than 256 descriptors to a new process, and the user's own pipes count too."""
_SEND_AGAIN = (
    "A pickled parcel can be unpickled once, on the same machine, while its sender or the sender's parent or children "
    "live. Send the parcel again."
)
_MAKE_ROOM = "Close some files, or raise the limit on open files (ulimit -n), and send the parcel again."


class PicklableSegment:
    """A wrapper that lets a segment be pickled. If it does not arrive, unpickling still succeeds, so no queue breaks.

    The error is raised when `segment` is read instead.
    """

    def __init__(self, segment: SharedSegment | None, failure: str = "") -> None:
        self._segment = segment
        self._failure = failure

    @staticmethod
    def of(segment: SharedSegment) -> "PicklableSegment":
        """Return the one wrapper of `segment`, since multiprocessing refuses to pass the same descriptor twice."""
        return _by_segment.setdefault(id(segment), PicklableSegment(segment))

    @property
    def segment(self) -> SharedSegment:
        if self._segment is None:
            raise RuntimeError(self._failure)
        return self._segment

    def __reduce__(self) -> tuple[Any, ...]:
        if self._segment is None:
            return PicklableSegment, (None, self._failure)
        if (starter := get_spawning_popen()) is not None and _inherited.setdefault(starter, 0) < _MOST_INHERITED:
            _inherited[starter] += 1
            return _inherit, (reduction.DupFd(self._segment.descriptor),)
        return _claim, _deposit(self._segment.descriptor)


_by_segment = WeakValueMap[int, PicklableSegment]()
_inherited = WeakMap[Any, int]()
"""How many descriptors each process that is being started has been handed so far."""
_keeper_address: str | None = None


def _inherit(handle: Any) -> PicklableSegment:
    return _arrived(handle.detach())


def _claim(address: str, ticket: bytes) -> PicklableSegment:
    try:
        (descriptor,) = keeper.request(address, ticket)
    except OSError as error:
        way_out = _MAKE_ROOM if error.errno == errno.EMFILE else _SEND_AGAIN
        return PicklableSegment(None, f"The parcel's shared memory did not reach this process ({error}). {way_out}")
    return _arrived(descriptor)


def _arrived(descriptor: int) -> PicklableSegment:
    os.set_inheritable(descriptor, False)
    return PicklableSegment.of(SharedSegment.received(descriptor))


def _deposit(descriptor: int) -> tuple[str, bytes]:
    global _keeper_address
    ticket = secrets.token_bytes(keeper.TICKET_BYTES)
    relatives = [multiprocessing.parent_process(), *multiprocessing.active_children()]
    pids = [os.getpid(), *(process.pid for process in relatives if process and process.pid)]
    if (address := _keeper_address) is not None:
        with suppress(OSError):  # It has ended, or has no room for another descriptor.
            keeper.request(address, ticket, pids, descriptor)
            return address, ticket
    _keeper_address = address = _start_keeper()
    keeper.request(address, ticket, pids, descriptor)
    return address, ticket


def _start_keeper() -> str:
    name = f"abreast-{secrets.token_hex(8)}"
    address = f"\0{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        # In a session of its own and without our pipes, so that neither Ctrl-C reaches it nor a reader waits for it.
        subprocess.run(
            [sys.executable, "-P", keeper.__file__, str(listener.fileno())],
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            timeout=keeper.PATIENCE,
            check=True,
        )
    return address
