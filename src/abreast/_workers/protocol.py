"""The frames that pass between the caller and a worker.

The first frame names the transport. After that the caller sends batches of instructions, which get no reply. A worker
may send any number of log records, and of offers, each its part of an exchange. The caller answers an offer with the
other replicas' parts. A worker that fails says so at once, and skips what follows until the caller sends `CANCEL`.
"""

import copyreg
import io
import marshal
import os
import pickle
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .._transport.interface import SharedFile, Transport

BATCH, NUMBERS, CALL, NOTICE, ANSWER, CANCEL = b"B", b"I", b"T", b"E", b"A", b"C"
DONE, REFUSED, FAILED, OFFER, LOG = b"D", b"N", b"F", b"O", b"R"
"""The first byte of each kind of frame: from the caller, and from a worker. `NUMBERS` is a batch of integers."""

HELD_UP = LOG + b"held up"
"""A worker sends this again and again during a long wait for the others."""

_OWN_VARIABLES = {"CUDA_VISIBLE_DEVICES"}

arrived_descriptors = deque[int]()
"""In a worker, the descriptors that have come with frames, in order."""


def encode(kind: bytes, message: Any) -> tuple[bytes, list[int]]:
    """Return a frame for a worker, and the descriptors of the files in the message."""
    descriptors: list[int] = []
    if kind == BATCH and {*map(type, message)} <= {tuple, int}:  # Calls and frees.
        return NUMBERS + marshal.dumps(message, 2), descriptors

    def reduce(file: SharedFile) -> tuple[Any, ...]:
        descriptors.append(file.descriptor)
        return _shared_file, (type(file),)

    pickler = pickle.Pickler(frame := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | dict.fromkeys(SharedFile.__subclasses__(), reduce)
    frame.write(kind)
    pickler.dump(message)
    return frame.getvalue(), descriptors


def decode(frame: bytes) -> Any:
    return (marshal if frame.startswith(NUMBERS) else pickle).loads(memoryview(frame)[1:])


def _shared_file(kind: type[SharedFile]) -> SharedFile:
    return kind.received(arrived_descriptors.popleft())


def offer_header(tag: str) -> bytes:
    return b"%b%b\0" % (OFFER, tag.encode())


def answer_with(parts: Sequence[bytes]) -> bytes:
    return ANSWER + marshal.dumps(list(parts))


def parts_of(answer: bytes) -> list[bytes]:
    assert answer.startswith(ANSWER)
    parts: list[bytes] = marshal.loads(memoryview(answer)[len(ANSWER) :])
    return parts


class Begin(NamedTuple):
    """In a batch, the start of a session among so many replicas, of which the caller's is one."""

    size: int
    serial: int
    """The serial number of the last instruction before this message."""
    threads: int
    ticket: Any
    """What `Transport.begin` takes."""
    is_timed: bool


class End(NamedTuple):
    """In a batch, the end of a session. The worker then sleeps at once, since the user's optimizer wants its core."""


class TransportCall(NamedTuple):
    """A call of a method of a worker's end of the transport: in a `CALL`, or in a `NOTICE`, which gets no reply."""

    method: str
    arguments: tuple[Any, ...] = ()

    def run(self, transport: Transport) -> Any:
        return getattr(transport, self.method)(*self.arguments)


class ImportContext(NamedTuple):
    """In a batch, what decides which code an import finds, and how that code behaves."""

    path: list[str]
    directory: str | None
    variables: dict[str, str] | None
    """`None` for a worker on another machine, which has its own."""

    @classmethod
    def capture(cls, is_remote: bool) -> "ImportContext":
        directory = None
        with suppress(FileNotFoundError):
            directory = os.getcwd()
        return cls(list(map(str, sys.path)), directory, None if is_remote else dict(os.environ))

    def adopt(self) -> None:
        if self.variables is None:  # The nodes may share a file system.
            sys.path += [entry for entry in self.path if entry not in sys.path]
            return
        sys.path[:] = self.path
        if self.directory is not None:
            with suppress(OSError):
                os.chdir(self.directory)
        for name in os.environ.keys() - self.variables.keys() - _OWN_VARIABLES:
            del os.environ[name]
        os.environ.update({name: self.variables[name] for name in self.variables.keys() - _OWN_VARIABLES})


class Failed(NamedTuple):
    """An exception, in as many forms as it takes for the caller to use one of them."""

    serial: int
    """The serial number of the instruction that has raised."""
    pickled: bytes | None
    pickled_type: bytes | None
    type_name: str
    text: str
    traceback: dict[str, Any] | None


class Cancelled(BaseException):
    """The unwinding of an instruction that has failed elsewhere. No rule and no `rowwise` function catches it."""
