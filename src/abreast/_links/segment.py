"""A piece of shared memory that has no name, so nothing is left behind however its users end."""

import ctypes
import mmap
import os
import tempfile
import weakref
from typing import ClassVar

import psutil
import torch
from torch import Tensor

_ALIGNMENT = 64
_MAP_FIXED = 0x10
_mmap = ctypes.CDLL(None).mmap
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)


def aligned(size: int) -> int:
    """Round up to a cache line, the alignment of torch's own allocations."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def tensor_in(
    memory: memoryview, offset: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    """A dense tensor, with a storage and a version counter of its own, that keeps `memory` alive."""
    count = torch.Size(shape).numel()
    if not count:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).as_strided_(shape, strides)


class Segment:
    """A file in memory, which reaches other processes as a descriptor. It can grow, and never shrinks."""

    _open: ClassVar[weakref.WeakValueDictionary[tuple[int, int], "Segment"]] = weakref.WeakValueDictionary()

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = _anonymous_file() if descriptor is None else descriptor
        self._memory = memoryview(b"")
        weakref.finalize(self, os.close, self.descriptor)

    @classmethod
    def received(cls, descriptor: int) -> "Segment":
        """Take over a descriptor. A file that is open already keeps its mapping, whose pages are faulted in."""
        status = os.fstat(descriptor)
        segment = cls(descriptor)
        return cls._open.setdefault((status.st_dev, status.st_ino), segment)

    def grow(self, size: int) -> None:
        """Make the segment at least `size` bytes long. Only one process may do so."""
        if size <= len(self._memory):
            return
        missing = size - os.fstat(self.descriptor).st_size
        if missing > 0:
            # The kernel would agree to any size, and kill the process that touches one page too many.
            available = psutil.virtual_memory().available
            if missing > available:
                raise MemoryError(
                    f"abreast needs {missing / 1e6:,.0f} MB more of shared memory, but only {available / 1e6:,.0f} MB "
                    "are available. Use fewer replicas, a smaller batch or a smaller model."
                )
            os.ftruncate(self.descriptor, size)

    def memory(self, size: int) -> memoryview:
        """At least the first `size` bytes. What earlier calls returned stays valid."""
        if size > len(self._memory):
            self._memory = memoryview(mmap.mmap(self.descriptor, 0))
        return self._memory

    def copy_on_write(self, memory: memoryview) -> None:
        """From now on, keep this process's writes to what `memory()` returned from reaching the file."""
        if memory:
            flags = mmap.MAP_PRIVATE | _MAP_FIXED
            _mmap(address_of(memory), len(memory), mmap.PROT_READ | mmap.PROT_WRITE, flags, self.descriptor, 0)


def _anonymous_file() -> int:
    # Unlike /dev/shm, which containers often cap at 64 MB, a memory file is limited only by memory.
    if hasattr(os, "memfd_create"):
        return os.memfd_create("abreast")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
