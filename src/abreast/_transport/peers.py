"""What a replica can ask of the others in the middle of a step."""

from typing import Protocol


class Peers(Protocol):
    rank: int
    size: int

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        """Return every replica's payload in order of rank. The step fails unless their tags agree."""


class Alone:
    """The peers of a replica that has none."""

    rank, size = 0, 1

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        return [payload]
