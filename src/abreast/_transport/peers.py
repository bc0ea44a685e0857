"""Peers are the other replicas of a pass, with which a replica exchanges bytes. Every collective is built on that."""

from typing import Protocol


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
