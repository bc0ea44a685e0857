"""A cache whose entries differ in size is bounded in bytes."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedCache(dict[Key, Value]):
    """A dictionary that starts afresh when its entries add up to more than a limit. It always has the latest one."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, 0

    def put(self, key: Key, value: Value, size: int) -> Value:
        """Add an entry that takes about `size` bytes, and return its value."""
        if self._bytes + size > self._most_bytes:
            self.clear()
        self._bytes += size
        self[key] = value
        return value

    def clear(self) -> None:
        super().clear()
        self._bytes = 0
