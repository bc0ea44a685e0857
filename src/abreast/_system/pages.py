"""A private mapping reads a shared file in place, keeps its own writes to itself, and knows whether there were any."""

import ctypes
import mmap
import os
import resource
import weakref
from functools import cache
from typing import Any

import numpy as np

_ENTRY_BYTES = 8
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20
"""These flags are in the last byte of a page's entry in Linux's `pagemap`."""


class PrivateMapping:
    """This maps part of a file copy-on-write. A page that is not written here shows what others write to the file."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        start = offset % mmap.PAGESIZE
        # Python's own `mmap` would keep a descriptor open for each mapping.
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc().mmap(None, start + size, access, mmap.MAP_PRIVATE, descriptor, offset - start)
        if address == ctypes.c_void_p(-1).value:
            raise MemoryError(f"abreast could not map {size / 1e6:,.0f} MB. Raise the limit of ulimit -v.")
        self._range = address, start + size
        whole = (ctypes.c_char * (start + size)).from_address(address)
        weakref.finalize(whole, _libc().munmap, *self._range).atexit = False
        self.memory = memoryview(whole).cast("B")[start:]
        self._first_page, self._pages = address // mmap.PAGESIZE, -(-(start + size) // mmap.PAGESIZE)
        self._clean_at = -1

    def is_written(self) -> bool:
        """Tell whether any page has become this process's own. That reads page tables, and never the contents."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        if (faults := usage.ru_minflt + usage.ru_majflt) == self._clean_at:  # A page's first write is a fault.
            return False
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            entries = os.pread(table.fileno(), self._pages * _ENTRY_BYTES, self._first_page * _ENTRY_BYTES)
        flags = np.frombuffer(entries, np.uint8, self._pages * _ENTRY_BYTES)[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]
        if ((flags & (_PRESENT | _SWAPPED) != 0) & (flags & _OF_FILE == 0)).any():
            return True
        self._clean_at = faults
        return False

    def forget_writes(self) -> None:
        _libc().madvise(*self._range, mmap.MADV_DONTNEED)


@cache
def _libc() -> Any:
    libc, place = ctypes.CDLL(None), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = *place, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    libc.mmap.restype, libc.munmap.argtypes, libc.madvise.argtypes = ctypes.c_void_p, place, (*place, ctypes.c_int)
    return libc


@cache
def can_map_privately() -> bool:
    """Tell whether a `PrivateMapping` does all that it says on this system. Only Linux's own kernel is known to."""
    try:
        with open(os.memfd_create("abreast"), "r+b", buffering=0) as file:
            file.truncate(1)
            mapping = PrivateMapping(file.fileno(), 0, 1)
            seen = [mapping.memory[0], os.pwrite(file.fileno(), b"\1", 0), mapping.memory[0], mapping.is_written()]
            mapping.is_written()
            mapping.memory[0] = 2
            seen += mapping.is_written(), os.pread(file.fileno(), 1, 0)[0]
            mapping.forget_writes()
            return [*seen, mapping.memory[0], mapping.is_written()] == [0, 1, 1, False, True, 1, 1, False]
    except (AttributeError, MemoryError, OSError, ValueError):
        return False
