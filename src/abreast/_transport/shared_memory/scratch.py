"""Scratch memory is where a replica leaves something for the other replicas to read during a pass.

It is one sparse segment. After the table of the collectives, it has a place for every region at every size that is a
power of two. So a replica finds room without asking the others, and only what is filled takes memory.
"""

from .segment import KEPT_BYTES, SharedSegment

TABLE_BYTES = 1 << 16
_SMALLEST_REGION = 1 << 16
_REGIONS_EACH = 3


class Region:
    """A region is a part of the scratch segment that one replica writes. It moves when it must grow."""

    def __init__(self, segment: SharedSegment, rank: int, replicas: int, use: int) -> None:
        self.segment = segment
        self._index, self._count = rank * _REGIONS_EACH + use, replicas * _REGIONS_EACH
        self._offset = self._size = self._used = 0

    def reserve(self, size: int) -> int:
        """Return the offset in the segment of at least `size` bytes. Nobody may be reading the earlier contents."""
        if size > self._size:
            self.segment.give_back(self._offset, self._used)
            room = max(1 << (size - 1).bit_length(), _SMALLEST_REGION)
            offset = TABLE_BYTES + self._count * (room - _SMALLEST_REGION) + self._index * room
            self.segment.reach(offset + room, size)
            self._offset, self._size, self._used = offset, room, 0
        self._used = max(self._used, size)
        return self._offset

    def trim(self, needed: int) -> None:
        """Give back the memory of a large region, unless about as much is needed again. Nobody may be reading it."""
        if self._used > max(KEPT_BYTES, 2 * needed):
            self.segment.give_back(self._offset, self._used)
            self._used = 0
