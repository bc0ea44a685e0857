"""These are the frames that pass between the caller and a worker in another process.

The first frame names the transport. After that, the caller sends a `Job` and gets exactly one reply, or `Failed`. In
between, the worker may send any number of log records, and of offers, each its part of an exchange. The caller answers
an offer with the other replicas' parts, or with `CANCEL` once the call cannot go on. Those three are bare bytes, since
on a cluster's CPUs a step makes two exchanges for every BatchNorm.
"""

import marshal
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .._replica.messages import Load
from .._torch.settings import Settings
from .._transport.interface import Transport
from .jobs import Request

DONE, FAILED, OFFER, ANSWER, CANCEL, LOG, NOTICE = b"D", b"F", b"O", b"A", b"C", b"R", b"E"
"""The first byte of each kind of frame. A job starts like a reply."""

HELD_UP = LOG + b"held up"
"""A worker sends this again and again during a long wait for the others."""

_OWN_VARIABLES = {"CUDA_VISIBLE_DEVICES"}


def offer_header(tag: str) -> bytes:
    return b"%b%b\0" % (OFFER, tag.encode())


def answer_with(parts: Sequence[bytes]) -> bytes:
    return ANSWER + marshal.dumps(list(parts))


def parts_of(answer: bytes) -> list[bytes]:
    parts: list[bytes] = marshal.loads(memoryview(answer)[len(ANSWER) :])
    return parts


class TransportCall(NamedTuple):
    """This calls a method of a worker's end of the transport: as a job, or as a `NOTICE`, which gets no reply."""

    method: str
    arguments: tuple[Any, ...] = ()

    def run(self, transport: Transport) -> Any:
        return getattr(transport, self.method)(*self.arguments)


class ImportContext(NamedTuple):
    """This is what decides which code an import finds, and how that code behaves."""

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


class Job(NamedTuple):
    """This is one worker's part of a job, with all that its process must take over from the caller's."""

    request: Request | TransportCall
    subject: int | None
    """The number of the replica that runs a `Forward`, or of the tape that a `Backward` goes through."""
    product: int | None
    """The number under which to keep the new replica or tape."""
    replicas: int
    threads: int
    settings: Settings | None = None
    """They are left out if they are those of the last job."""
    imports: ImportContext | None = None
    dropped: Sequence[int] = ()
    """The replicas and tapes that the caller no longer needs."""
    is_timed: bool = False

    @property
    def is_setup(self) -> bool:
        return isinstance(self.request, Load | TransportCall)


class Failed(NamedTuple):
    """This holds an exception, in as many forms as it takes for the caller to use one of them."""

    pickled: bytes | None
    pickled_type: bytes | None
    type_name: str
    text: str
    traceback: dict[str, Any] | None


class Cancelled(BaseException):
    """This unwinds a replica whose call has failed elsewhere. It is no `Exception`, so `forward` cannot catch it."""
