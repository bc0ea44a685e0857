"""The messages that frame a replica's work.

The caller sends a `Job` and gets exactly one `Done` or `Failed`. In between, the worker may send any number of
`Offer`s, and the caller answers each with an `Answer`, or with `Cancel` once the call cannot go on.
"""

import os
import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

from .._replica.messages import Backward, Forward, Load
from .._settings import Settings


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
    settings: Settings
    surroundings: Surroundings | None
    forget: list[int]
    """Replicas and tapes that the caller no longer needs."""


class Offer(NamedTuple):
    tag: Hashable
    payload: bytes


class Answer(NamedTuple):
    payloads: list[bytes]


class Cancel(NamedTuple):
    pass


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
