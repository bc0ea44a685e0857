"""This module tells whether dicts and lists still hold the same objects, without visiting their items in Python.

It reads CPython's own fields, where a trial at import has shown that they mean what it takes them for.
Any other interpreter gets the same answers more slowly.
"""

import ctypes
import sys
from collections.abc import Sequence
from functools import cache
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np

_WORD = ctypes.sizeof(ctypes.c_void_p)
_LENGTH, _ITEMS, _VERSION = 2 * _WORD, 3 * _WORD, 3 * _WORD
"""These are the offsets of a list's length and its array of items, and of a dict's version."""
_SHORT = 64


class DictVersions:
    """This reads, all at once, the numbers that CPython changes whenever one of some dicts is written to."""

    def __init__(self, dicts: Sequence[dict[Any, Any]]) -> None:
        self._dicts = dicts  # They must stay alive.
        addresses = np.array([id(it) + _VERSION for it in dicts] or [id(dicts)], np.int64)
        lowest = int(addresses.min())
        self._places = (addresses[: len(dicts)] - lowest) // 8
        # The array spans all memory between the dicts, of which only their versions are ever read.
        shape = (int(addresses.max() - lowest) // 8 + 1,)
        interface = {"version": 3, "data": (lowest, True), "shape": shape, "typestr": np.dtype("u8").str}
        self._pick = np.asarray(SimpleNamespace(__array_interface__=interface)).__getitem__
        self._seen = self._read()

    def _read(self) -> bytes:
        versions: bytes = self._pick(self._places).tobytes()
        return versions

    def take_written(self) -> list[int]:
        """Return the indices of the dicts that have been written to since this was last called."""
        if (now := self._read()) == self._seen:
            return []
        written: list[int] = np.flatnonzero(np.frombuffer(now, "u8") != np.frombuffer(self._seen, "u8")).tolist()
        self._seen = now
        return written


def starts_with(items: list[Any], start: list[Any]) -> bool:
    """Tell whether a list begins with the very objects that are in `start`."""
    if (length := len(items)) < len(start):
        return False
    if len(start) > _SHORT and _HAS_LIST_ARRAYS and _has_same_array(items, length, start):
        return True
    return all(map(is_, items, start))


def _has_same_array(items: list[Any], length: int, start: list[Any]) -> bool:
    expected = ctypes.c_ssize_t(length)
    ours, theirs = (ctypes.c_void_p.from_address(id(it) + _ITEMS) for it in (items, start))
    # No other thread runs within `any`, so the list cannot shrink between the check of its length and the reading.
    sizes = _WORD, len(start) * _WORD
    return not any(map(_memcmp(), (id(items) + _LENGTH, ours), (ctypes.addressof(expected), theirs), sizes))


@cache
def _memcmp() -> Any:
    memcmp = ctypes.PyDLL(None).memcmp  # Unlike a `CDLL`'s, this keeps the interpreter's lock.
    memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
    return memcmp


def _has_usual_objects() -> bool:
    return sys.implementation.name == "cpython" and _WORD == 8 and object.__basicsize__ == 2 * _WORD


def _lists_have_arrays() -> bool:
    items = [object(), object()]
    length, array = (ctypes.c_size_t * 2).from_address(id(items) + _LENGTH)
    return length == 2 and list((ctypes.c_size_t * 2).from_address(array)) == list(map(id, items))


def _dicts_have_versions() -> bool:
    holder = SimpleNamespace(value=None)
    versions, seen = DictVersions([vars(holder)]), []
    for value in range(64):  # Enough for the interpreter to specialize the assignment.
        holder.value = value
        seen.append((versions.take_written(), versions.take_written()))
    return seen == [([0], [])] * 64


_HAS_LIST_ARRAYS = _has_usual_objects() and _lists_have_arrays()
HAS_DICT_VERSIONS = _has_usual_objects() and sys.version_info < (3, 13) and _dicts_have_versions()
"""From Python 3.13 on, an object's attributes can be assigned without its dict being told."""
