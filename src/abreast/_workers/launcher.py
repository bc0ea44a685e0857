"""A launcher decides where a model's replicas run, and starts their processes. There is a local one and one for Ray."""

from collections.abc import Sequence
from typing import Protocol

import torch

from .._transport.interface import Endpoint, Transport
from .channel import Channel


class RemoteWorker(Protocol):
    """This is the caller's handle on a worker in another process, which runs `server.serve`."""

    rank: int
    node: str | None
    """It names the worker's machine, unless that is the caller's."""
    channel: Channel
    is_up: bool
    """Whether it is known to have finished starting, so that the user's time limit applies."""

    @property
    def pid(self) -> int:
        """Reading it may wait for the process to be started."""

    def is_alive(self) -> bool: ...

    def is_stopped(self) -> bool: ...

    def how_it_ended(self, seconds: float) -> str | None:
        """Describe its end, or return `None` if it still lives after so long."""

    def kill(self) -> None: ...

    def join(self) -> None: ...


class Launcher(Protocol):
    """A launcher describes the replicas of one model, and can start their workers any number of times."""

    @property
    def devices(self) -> tuple[torch.device, ...]:
        """The device of each replica."""

    @property
    def model_device(self) -> torch.device:
        """The device of the user's model, in the caller."""

    @property
    def caller_has_rows(self) -> bool:
        """Whether replica 0 is the caller. Otherwise the caller only follows the shapes, with an empty share."""

    @property
    def transport(self) -> type[Transport]: ...

    def endpoint(self) -> Endpoint:
        """Describe the caller's end of the transport."""

    def threads(self, replicas: int) -> tuple[int, int]:
        """Return the number of threads for the caller and for each worker, while so many replicas run."""

    def release(self) -> None:
        """Let go of what `start` keeps in order to replace lost workers at once."""

    def start(self) -> Sequence[RemoteWorker]:
        """Start the workers in other processes. If that fails, none is left running."""
