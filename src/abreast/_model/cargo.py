"""*Cargo* is what a model carries and `forward` is not known to read: large attributes, and the items of its logs.

A snapshot withholds it, so it is not pickled, copied or watched. A replica that reaches for some abandons the attempt,
and the next snapshot includes that. A log is a list that `forward` writes to.
"""

import gc
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, MethodDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from .._batch.leaves import is_atom, is_ordinary
from .._torch.private import BUFFER_TABLE, HOOK_TABLES, MEMBER_TABLES
from .slots import BoundSlot, logs_among
from .stand_ins import EVERYTHING, Placeholder
from .tensors import is_weight

_LARGE = 2048
"""A value is large if it leads to this many objects."""
_BYTES_PER_OBJECT = 256
_MOST_SEARCHED = 512
"""A container with more members than this is data, and is not searched for attributes."""
_FREE_LESSONS = 4
_FIRST_WINDOW, _WINDOW_GROWTH = 2, 16
_CONTAINERS = (list, dict, set, deque)
_NOT_DATA = (type, ModuleType, FunctionType, nn.Module)


@dataclass
class Manifest:
    """A manifest says what one snapshot withholds. All of its tables are by `id`."""

    entries: dict[int, dict[str, Placeholder]] = field(default_factory=dict)
    """The withheld attributes of each object, and items of each dict."""
    values: dict[int, Placeholder] = field(default_factory=dict)
    copies: dict[int, Any] = field(default_factory=dict)
    """For each plain dict or log that has anything withheld, a copy with the placeholders in it."""
    searched: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """The places on the way to each value that the model itself leads to, of which every replica has a copy."""


class Cargo:
    """This knows which of a model's large values `forward` reads. It outlives the model's snapshots."""

    def __init__(self) -> None:
        self.lends_buffers = True
        """Whether the replicas may read large buffers in the user's own memory, which cannot grow there."""
        self._read: set[str] = set()
        self._windows: dict[str, int] = {}
        """For a log that is read, the number of its last items that are sent."""
        self._restless: deque[int] = deque(maxlen=_MOST_SEARCHED)
        self._searched: dict[int, tuple[str, ...]] = {}
        self._sizes: dict[str, int] = {}
        self._lessons = 0

    def note_reading(self, place: str) -> None:
        """Stop withholding what is at a place, or more of it. Each lesson costs an attempt, so many teach faster."""
        self._read.add(place)
        self._windows[place] = self._windows.get(place, 0) * _WINDOW_GROWTH or _FIRST_WINDOW
        self._lessons += 1
        if self._lessons > _FREE_LESSONS:
            unread = sorted(self._sizes.keys() - self._read, key=self._sizes.__getitem__)
            self._read.update(unread[: len(unread) * 3 // 4])

    def note_success(self) -> None:
        self._lessons = 0

    def note_edit(self, value: object) -> None:
        """Withhold a container that the user has edited, however small. Otherwise each edit would cost a snapshot."""
        if type(value) in _CONTAINERS:
            self._restless.append(id(value))

    def manifest(self, model: nn.Module, slots: Mapping[str, BoundSlot]) -> Manifest:
        """Decide what the next snapshot is to withhold."""
        manifest, logs, self._sizes = Manifest(), logs_among(slots), {}
        if EVERYTHING in self._read:
            return manifest
        for slot in slots.values():  # What leads to a slot is read, though it may have been too small to tell.
            self._read.update(self._searched.get(id(slot.holder), ()))
        with suppress(Exception):  # The snapshot will report an object that cannot be looked at.
            manifest = self._search(model, set(map(id, logs.values())))
        self._searched = manifest.searched
        for name, log in logs.items():
            end = max(len(log) - self._windows.get(name, 0), 0)
            manifest.copies[id(log)] = _withholding(log[:end], name, id(log) in manifest.searched) + log[end:]
        return manifest

    def _search(self, model: nn.Module, logs: set[int]) -> Manifest:
        manifest, restless, large, sent_storages = Manifest(), set(self._restless), [], set()
        waiting: list[tuple[Any, tuple[str, ...]]] = [(model, ("",))]
        while waiting:
            holder, path = waiting.pop()
            if manifest.searched.setdefault(id(holder), path) is not path or id(holder) in logs:
                continue
            sent_storages.add(_storage_of(holder))
            for name, place, value in _members(holder, path[-1]):
                if name is None or place in self._read or id(value) in logs or not (size := _size(value, restless)):
                    waiting.append((value, (*path, place)))
                else:
                    large.append((holder, name, value, Placeholder(place)))
                    self._sizes[place] = max(size, self._sizes.get(place, 0))
        sent_storages.discard(None)
        for holder, name, value, placeholder in large:
            if _storage_of(value) not in sent_storages:  # A replica must know of every tensor on a buffer's memory.
                manifest.entries.setdefault(id(holder), {})[name] = manifest.values[id(value)] = placeholder
                if type(holder) is dict:
                    manifest.copies.setdefault(id(holder), holder.copy())[name] = placeholder
        return manifest

    def items_to_send(self, name: str, items: list[Any], is_copied: bool) -> list[Any] | None:
        """Return a log's new items as the replicas are to have them, or `None` if that takes a snapshot."""
        if name not in self._read and EVERYTHING not in self._read:
            items = _withholding(items, name, is_copied)
        return items if all(type(it) is Placeholder or _is_constant(it) for it in items) else None


def _withholding(items: list[Any], place: str, is_copied: bool) -> list[Any]:
    """Replica 0 has the user's own list unless that `is_copied`. Its edit of an unwatched container would stay."""
    return [it if _is_constant(it) or not (is_copied or _is_fixed(it)) else Placeholder(place) for it in items]


def _is_constant(value: object) -> bool:
    return is_atom(value) or (type(value) is tuple and all(map(_is_constant, value)))


def _is_fixed(value: object) -> bool:
    is_leaf = is_atom(value) or isinstance(value, Tensor | np.ndarray)
    return is_leaf or (type(value) is tuple and all(map(_is_fixed, value)))


def _members(holder: Any, path: str) -> Iterator[tuple[str | None, str, Any]]:
    """Yield the name, place and value of each member. One without a name cannot be withheld, but what it holds can.

    An attribute's place is the same in all objects of a class, which spares a lesson for each layer.
    """
    if isinstance(holder, list | tuple | dict) and len(holder) <= _MOST_SEARCHED:
        if isinstance(holder, dict):
            for key, value in dict.items(holder):
                yield key if type(key) is str else None, f"{path}[{key if type(key) is str else ''}]", value
        else:
            yield from ((None, f"{path}[]", value) for value in holder)
    elif _has_plain_state(holder) and not is_atom(holder):
        for name, value in vars(holder).items():
            place = f"{type(holder).__qualname__}.{name}"
            if not isinstance(holder, nn.Module) or name not in (*MEMBER_TABLES, *HOOK_TABLES):
                yield name, place, value
            elif name == BUFFER_TABLE:
                yield None, place, value
            elif isinstance(value, dict):
                yield from ((None, place, it) for it in value.values() if isinstance(it, nn.Module))


def _has_plain_state(obj: object) -> bool:
    """Tell whether an object is rebuilt from its attributes, and not by a recipe of its own."""
    cls: Any = type(obj)
    is_plain = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
    is_instance = is_plain and not isinstance(obj, type | ModuleType | FunctionType) and cls.__dictoffset__ != 0
    return is_instance or cls is SimpleNamespace or isinstance(obj, nn.Module)


def _storage_of(value: object) -> object:
    return value.untyped_storage() if isinstance(value, Tensor) and is_ordinary(value) else None


def _size(value: Any, restless: set[int]) -> int:
    """Return roughly how many objects a large value leads to, and 0 for any other. That takes a bounded time."""
    if id(value) in restless and type(value) in _CONTAINERS:
        return 1
    size, level, met = 0, [value], {id(value)}
    while level and size < _LARGE:
        size += sum(map(_own_size, level))
        holders = [it for it in level if not isinstance(it, (*_NOT_DATA, Tensor))] if size < _LARGE else []
        members = {id(it): it for it in gc.get_referents(*holders) if id(it) not in met}
        met.update(members)
        level = list(members.values())
    return size if size >= _LARGE else 0


def _own_size(obj: Any) -> int:
    if isinstance(obj, Tensor):
        is_data = is_ordinary(obj) and not (obj.requires_grad or is_weight(obj))
        return 1 + obj.untyped_storage().nbytes() // _BYTES_PER_OBJECT if is_data else 0
    if isinstance(obj, np.ndarray):
        return 1 + (obj.size if obj.dtype.hasobject else obj.nbytes // _BYTES_PER_OBJECT)
    if isinstance(obj, dict | list | tuple | set | frozenset | deque):
        return 1 + len(obj)
    cls = type(obj)
    if (package := str(cls.__module__).partition(".")[0]) in sys.stdlib_module_names:
        return 1 + (0 if isinstance(obj, _NOT_DATA) else sys.getsizeof(obj) // _BYTES_PER_OBJECT)
    # Nothing tells how much an extension's object holds, such as a tokenizer that is written in Rust.
    methods = [vars(cls).get(name) for name in ("__getstate__", "__reduce__")]
    return _LARGE if package not in ("torch", "numpy") and MethodDescriptorType in map(type, methods) else 1
