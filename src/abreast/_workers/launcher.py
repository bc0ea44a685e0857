"""A launcher decides where a model's replicas run, and starts their processes. There is a local one and one for Ray."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .._transport.interface import Endpoint, Transport
from .channel import Channel


class Process(Protocol):
    """A worker's process, whose own children end with it."""

    @property
    def pid(self) -> int:
        """The process's id. Reading it may wait for the process to be started."""

    def is_stopped(self) -> bool: ...

    def how_it_ended(self, seconds: float) -> str | None:
        """Describe its end, or return `None` if it still lives after so long."""

    def kill(self) -> None: ...

    def join(self) -> None: ...


@dataclass(eq=False)
class Worker:
    """The caller's handle on a worker, which runs `server.serve` in another process."""

    rank: int
    channel: Channel
    process: Process
    node: str | None = None
    """The name of the worker's machine, unless that is the caller's."""
    is_up: bool = False
    """Whether the worker is known to have finished starting, so that the user's time limit applies."""

    def is_alive(self) -> bool:
        return self.process.how_it_ended(0) is None

    def kill(self) -> None:
        """A worker holds nothing that needs saving, so there is no gentler way."""
        self.process.kill()
        self.channel.close()


class Launcher(ABC):
    """A description of one model's replicas, which can start their workers any number of times."""

    devices: tuple[torch.device, ...]
    """The device of each replica."""
    model_device: torch.device
    caller_has_rows: bool
    """Whether replica 0 is the caller. Otherwise the caller only follows the shapes, with an empty share."""
    transport: type[Transport]

    @abstractmethod
    def endpoint(self) -> Endpoint:
        """Describe the caller's end of the transport."""

    @abstractmethod
    def threads(self, replicas: int) -> tuple[int, int]:
        """Return the number of threads for the caller and for each worker, while so many replicas run."""

    @abstractmethod
    def start(self) -> Sequence[Worker]:
        """Start the workers in other processes. If that fails, none is left running."""

    def release(self) -> None:  # noqa: B027
        """Let go of whatever `start` keeps in order to replace lost workers at once."""

    def adopt_parameters(self, tensors: Sequence[Tensor], buffers: Sequence[Tensor], is_first: bool) -> None:  # noqa: B027
        """Move the model's tensors to where the workers can read them, if there is such a place."""

    def release_parameters(self, tensors: Iterable[Tensor]) -> None:  # noqa: B027
        """Give tensors that `adopt_parameters` has moved, and their gradients, ordinary memory again."""
