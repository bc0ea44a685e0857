"""Caches are bounded: by their bytes if their entries differ in size, and else by their count."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

Key = TypeVar("Key")
Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])

_remembering: list[Any] = []


def remembering(count: int) -> Callable[[Function], Function]:
    """Return a decorator that caches a function's latest results, which must be small, until `forget_results`."""

    def decorate(function: Function) -> Function:
        _remembering.append(cached := lru_cache(count)(function))
        return cast(Function, cached)

    return decorate


def forget_results() -> None:
    for function in _remembering:
        function.cache_clear()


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
