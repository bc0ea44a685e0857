"""Peers are the other replicas of a call, with which a replica exchanges bytes, and on GPUs tensors."""

from collections.abc import Callable
from typing import NoReturn, Protocol

import torch
from torch import Tensor

TO_CALLER, AMONG_WORKERS = ">", "~"
"""An exchange whose tag starts with the first gives only the caller the others' payloads for certain. In one whose tag
starts with the second, the caller only passes them on."""


class DeviceCollectives(Protocol):
    """Collectives that combine flat tensors on the replicas' GPUs, without waiting for those."""

    device: torch.device

    def all_reduce(self, tag: str, tensor: Tensor) -> None:
        """Replace a real tensor with the sum of all replicas'."""

    def all_gather(self, tag: str, own: Tensor) -> Tensor:
        """Return a table that has each replica's tensor as a row."""


class Peers(Protocol):
    """One replica's view of all the replicas that follow the same instructions."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def on_device(self) -> DeviceCollectives | None:
        """The collectives that spare a GPU's tensors the way through the host, if there are any."""

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        """Return every replica's payload in order of rank. The instruction fails unless their tags agree."""


class WithoutCaller:
    """The workers among some peers, for collectives in which a caller without rows has no part."""

    on_device = None

    def __init__(self, peers: Peers) -> None:
        self.rank, self.size, self._peers = peers.rank - 1, peers.size - 1, peers

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        return self._peers.exchange(AMONG_WORKERS + tag, payload)[1:]


class Relay(Peers, Protocol):
    """Peers that exchange by way of the caller. That is also how a replica hears that an instruction cannot go on."""

    def sleeper(self, descriptor: int) -> Callable[[int | None], None]:
        """Return the function for one wait, which sleeps until the descriptor is readable, or for a tick at most.

        It unwinds the replica if an instruction has failed elsewhere. It is told which replica to blame for a timeout.
        """

    def abandon(self, error: Exception) -> NoReturn:
        """Fail the instruction with an error that no rule and no `rowwise` function can catch."""
