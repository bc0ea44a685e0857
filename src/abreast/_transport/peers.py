"""Peers are the other replicas of a pass, with which a replica exchanges bytes, and on GPUs tensors."""

from collections.abc import Callable
from typing import NoReturn, Protocol

import torch
from torch import Tensor


class DeviceCollectives(Protocol):
    """These combine flat tensors on the replicas' GPUs, without any wait on the host.

    If the replicas' tags differ, the results are garbage, and the pass fails no later than at its end.
    """

    device: torch.device

    def all_reduce(self, tag: str, tensor: Tensor) -> None:
        """Replace a real tensor with the sum of all replicas'."""

    def all_gather(self, tag: str, own: Tensor) -> Tensor:
        """Return a table that has each replica's tensor as a row."""


class Peers(Protocol):
    """This is one replica's view of all the replicas that run a pass."""

    rank: int
    size: int

    @property
    def on_device(self) -> DeviceCollectives | None:
        """The collectives that spare a GPU's tensors the way through the host, if there are any."""

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        """Return every replica's payload in order of rank. The pass fails unless their tags agree."""


class Alone:
    """This stands for the peers of a replica that has the whole batch."""

    rank, size, on_device = 0, 1, None

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        return [payload]


class Relay(Peers, Protocol):
    """These peers exchange by way of the caller. That is also how a replica hears that its pass cannot go on."""

    def sleeper(self, descriptor: int) -> Callable[[int | None], None]:
        """Return the function for one wait, which sleeps until the descriptor is readable, or for a tick at most.

        It unwinds the replica if the pass has failed elsewhere. It is told which replica to blame for a timeout.
        """

    def abandon(self, error: Exception) -> NoReturn:
        """Fail the pass with an error that the model's code cannot catch."""
