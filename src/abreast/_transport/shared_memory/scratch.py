"""Scratch memory is where a replica leaves something for the other replicas to read during a pass."""

from .segment import KEPT_BYTES, Segment

_SMALLEST_REGION = 1 << 16


class Region:
    """A region is one process's part of the scratch segment. It moves when it must grow, and loses its contents."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self._offset = self._size = self._used = 0

    def reserve(self, size: int) -> int:
        """Return the offset in the segment of at least `size` bytes, of which nobody may be reading any."""
        if size > self._size:
            self.segment.give_back(self._offset, self._used)
            self._size, self._used = max(1 << (size - 1).bit_length(), _SMALLEST_REGION), 0
            self._offset = self.segment.append(self._size, size)
        self._used = max(self._used, size)
        return self._offset

    def trim(self, needed: int = 0) -> None:
        """Give back the memory of a large region, unless about as much is needed again. Nobody may be reading it."""
        if self._used > max(KEPT_BYTES, 2 * needed):
            self.segment.give_back(self._offset, self._used)
            self._used = 0
