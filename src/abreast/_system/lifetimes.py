"""Helpers that act when an object goes, and lose no signal. They take the place of `__del__` and of `weakref`'s own.

A pending Ctrl-C is raised in the next Python code that runs. In a finalizer, or in the callback of one of `weakref`'s
containers, Python would drop it. So most of these helpers run no Python code at all.
"""

import operator
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from .interrupts import run_in_finalizer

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

    def __getitem__(self, key: Key) -> Value:
        return self._entries[id(key)][1]

    def get(self, key: Key) -> Value | None:
        return None if (entry := self._entries.get(id(key))) is None else entry[1]

    def setdefault(self, key: Key, value: Value) -> Value:
        if key not in self:
            self[key] = value
        return self[key]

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


class WeakValueMap(Generic[Key, Value]):
    """A mapping that keeps none of its values alive."""

    def __init__(self) -> None:
        self._entries: dict[Key, weakref.ref[Value]] = {}

    def __setitem__(self, key: Key, value: Value) -> None:
        self._entries[key] = weakref.ref(value, partial(self._entries.pop, key))

    def __getitem__(self, key: Key) -> Value:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def get(self, key: Key) -> Value | None:
        return None if (reference := self._entries.get(key)) is None else reference()

    def setdefault(self, key: Key, value: Value) -> Value:
        if (known := self.get(key)) is None:
            self[key] = known = value
        return known

    def copy(self) -> dict[Key, Value]:
        """Return an ordinary mapping of those that are alive."""
        return {key: value for key, reference in self._entries.copy().items() if (value := reference()) is not None}


def keeping_signals(action: Callable[[], object]) -> Callable[[Any], object]:
    """Return a weak reference's callback that calls `action` once. A signal that falls into it comes again later.

    It resumes a generator, since that is the only way to enter Python code in the middle of a `try`.
    """
    next(generator := _resumed(action, sys.is_finalizing))
    return generator.send


def _resumed(action: Callable[[], object], is_exiting: Callable[[], bool]) -> Generator[None, Any, None]:
    started: list[bool] = []

    def start() -> None:
        started.append(True)
        action()

    try:
        yield
        if not is_exiting():  # By then, the globals that it needs may be gone.
            run_in_finalizer(start)
    except GeneratorExit:
        raise
    except BaseException as error:
        if started:
            raise
        run_in_finalizer(start, error)
    yield


def finalize(owner: object, action: Callable[[], object]) -> "weakref.finalize[[], Any]":
    """Do what `weakref.finalize` does, but lose no signal."""

    def once() -> None:
        del _owners[finalizer]
        action()

    finalizer: weakref.finalize[[], Any] = weakref.finalize(finalize, once)  # Only we and `atexit` call it.
    _owners[finalizer] = weakref.ref(owner, keeping_signals(finalizer))
    return finalizer


_owners: dict[object, weakref.ref[Any]] = {}
