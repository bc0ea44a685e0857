"""Peers are the other replicas of a pass, with which a replica exchanges bytes. Every collective is built on that."""

from collections.abc import Callable
from typing import NoReturn, Protocol


class Peers(Protocol):
    """This is one replica's view of all the replicas that run a pass."""

    rank: int
    size: int

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        """Return every replica's payload in order of rank. The pass fails unless their tags agree."""


class Alone:
    """This stands for the peers of a replica that has the whole batch."""

    rank, size = 0, 1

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
