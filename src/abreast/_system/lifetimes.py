"""Helpers that act when an object goes, without running any Python code.

A pending Ctrl-C is raised in the next Python code that runs. In a finalizer, or in the callback of one of `weakref`'s
containers, it would be lost.
"""

import operator
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class OnDrop:
    """An object that calls some builtin functions when it is dropped."""

    __slots__ = ("__del__",)

    def __init__(self, *steps: Callable[[], object]) -> None:
        self.__del__: Callable[[], object] = partial(list, map(operator.call, steps))

    def cancel(self) -> None:
        self.__del__ = type(None)


class WeakMap(Generic[Key, Value]):
    """A mapping that compares its keys by identity, and keeps none of them alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Key], Value]] = {}

    def __setitem__(self, key: Key, value: Value) -> None:
        self._entries[id(key)] = weakref.ref(key, partial(self._entries.pop, id(key))), value

    def get(self, key: Key) -> Value | None:
        return None if (entry := self._entries.get(id(key))) is None else entry[1]

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Key]:
        return iter([key for reference, _ in [*self._entries.values()] if (key := reference()) is not None])

    def discard(self, key: Key) -> None:
        self._entries.pop(id(key), None)

    def clear(self) -> None:
        self._entries.clear()


class WeakIdentitySet(WeakMap[Key, None]):
    """A set of that kind."""

    def add(self, key: Key) -> None:
        self[key] = None
