"""The messages that frame a replica's work.

The caller sends a `Job` and gets exactly one `Done` or `Failed`. In between, the worker may send any number of
remarks, and of offers, its part of an exchange. The caller answers an offer with the other replicas' parts, or with
`CANCEL` once the call cannot go on. Those three are bare bytes, since a step makes two exchanges for every BatchNorm.
"""

import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from .._replica.messages import Backward, Forward, Load
from .._settings import Settings

OFFER, ANSWER, CANCEL, REMARK = b"O", b"A", b"C", b"R"
"""The first byte of such a frame. No pickle starts with one of them."""


def offer_header(tag: str, payload: bytes) -> bytes:
    return b"%b%b %d;" % (OFFER, tag.encode(), len(payload))


class Surroundings(NamedTuple):
    """What decides which code an import finds, and how that code behaves."""

    path: list[str]
    directory: str | None
    variables: dict[str, str]

    @classmethod
    def capture(cls) -> "Surroundings":
        try:
            directory = os.getcwd()
        except FileNotFoundError:
            directory = None
        return cls(list(map(str, sys.path)), directory, dict(os.environ))

    def adopt(self) -> None:
        sys.path[:] = self.path
        if self.directory is not None:
            with suppress(OSError):
                os.chdir(self.directory)
        for name in os.environ.keys() - self.variables.keys():
            del os.environ[name]
        os.environ.update(self.variables)


class Job(NamedTuple):
    request: Load | Forward | Backward
    subject: int | None
    """The replica that runs a `Forward`, or the tape that a `Backward` goes through."""
    product: int | None
    """The number under which to keep the new replica or tape."""
    replicas: int
    threads: int
    settings: Settings | None
    """Unless they are those of the last job."""
    surroundings: Surroundings | None
    forget: list[int]
    """Replicas and tapes that the caller no longer needs."""


class Done(NamedTuple):
    reply: Any


class Failed(NamedTuple):
    """An exception, in as many forms as it takes for the caller to use one of them."""

    pickled: bytes | None
    pickled_type: bytes | None
    type_name: str
    text: str
    traceback: dict[str, Any] | None


class Halted(BaseException):
    """Unwinds a replica whose call has failed elsewhere. It is no `Exception`, so that `forward` cannot swallow it."""
