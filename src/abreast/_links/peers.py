"""What a replica can ask of the others in the middle of a step."""

from collections.abc import Hashable
from typing import Protocol


class Peers(Protocol):
    rank: int
    size: int

    def exchange(self, tag: Hashable, payload: bytes) -> list[bytes]:
        """Every replica's payload, in order of rank. The step fails unless they all arrive with the same tag."""
