"""What a replica can ask of the others in the middle of a step."""

from typing import Protocol


class Peers(Protocol):
    rank: int
    size: int

    def exchange(self, tag: str, payload: bytes) -> bytes:
        """Every replica's payload, joined in order of rank. The step fails unless their tags and lengths agree."""
