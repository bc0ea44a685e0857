"""A segment is a piece of shared memory that has no name, so nothing is left behind however its users end."""

import ctypes
import errno
import mmap
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._errors import explaining_limits
from ..._system.lifetimes import OnDrop, WeakValueMap
from ..._system.limits import require_memory
from ..._torch.storage import aligned
from ..interface import SharedFile

KEPT_BYTES = 64 << 20
"""Memory of up to this size is kept for the next step. Anything larger goes back to the system after its use."""

_MOST_SMALL_USES = 8
_MAP_FIXED, _MFD_CLOEXEC = 0x10, 1
_WORTH_CHECKING = 1 << 20
_WAY_OUT = "Use fewer replicas, a smaller batch or a smaller model."


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def tensor_in(
    memory: memoryview, offset: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    """Return a dense tensor, with a storage and a version counter of its own, that keeps `memory` alive."""
    count = torch.Size(shape).numel()
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).as_strided_(shape, strides)


class SharedSegment(SharedFile):
    """A file in memory, which reaches other processes as a descriptor. It can grow, and never shrinks."""

    _open: ClassVar[WeakValueMap[tuple[int, int], "SharedSegment"]] = WeakValueMap()

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = _anonymous_file() if descriptor is None else descriptor
        self._memory = memoryview(bytearray())
        self._closer = OnDrop(partial(os.close, self.descriptor))

    @classmethod
    def received(cls, descriptor: int) -> "SharedSegment":
        """Take over a descriptor. A file that is open already keeps its mapping, whose pages are faulted in."""
        status = os.fstat(descriptor)
        segment = cls(descriptor)
        return cls._open.setdefault((status.st_dev, status.st_ino), segment)

    def grow(self, size: int, freeing: int = 0) -> None:
        """Make it at least `size` bytes long. Processes that do so at once must agree on the size.

        `freeing` bytes of it take no new memory, such as those that filling it frees elsewhere.
        """
        if size <= len(self._memory) or (missing := size - os.fstat(self.descriptor).st_size) <= 0:
            return
        self.require(missing - freeing)
        _require_room(self.descriptor, missing)
        try:
            os.ftruncate(self.descriptor, size)
        except OSError as error:
            raise _over_a_limit(size, error) from None

    def require(self, size: int) -> None:
        """Raise `MemoryError` unless so many more of its bytes can be filled."""
        if size >= _WORTH_CHECKING:
            require_memory(size, "of shared memory", _WAY_OUT)

    def reach(self, end: int, filled: int) -> None:
        """Make it extend to `end`, whatever others do meanwhile, in order to fill so many bytes that are unused."""
        self.require(filled)
        _require_room(self.descriptor, filled)
        try:
            os.pwrite(self.descriptor, b"\0", end - 1)  # Unlike truncating, this can never shorten it.
        except OSError as error:
            raise _over_a_limit(end, error) from None

    def give_back(self, offset: int, size: int) -> None:
        """Return the whole pages of a stretch to the system, where it allows that. They then read as zeros."""
        self.giving_back(offset, size)()

    def giving_back(self, offset: int, size: int) -> Callable[[], object]:
        """Return a builtin function that does so."""
        start = aligned(offset, mmap.PAGESIZE)
        if (length := offset + size - start) < mmap.PAGESIZE or not _can_remove_pages():
            return type(None)
        mapping: Any = self.memory(offset + size).obj
        return partial(mapping.madvise, mmap.MADV_REMOVE, start, length - length % mmap.PAGESIZE)

    def memory(self, size: int) -> memoryview:
        """Return at least the first `size` bytes. What earlier calls returned stays valid."""
        if size > len(self._memory):
            try:
                self._memory = memoryview(mmap.mmap(self.descriptor, 0))
            except OSError as error:
                raise _over_a_limit(size, error) from None
        return self._memory

    def lock(self) -> object | None:
        """Return an object that keeps it locked in every process which inherits that, or `None` if there is none.

        The lock belongs to a mapping, so it outlasts a child's closing of all its descriptors.
        """
        import fcntl  # Windows lacks it.

        with suppress(OSError), open(f"/proc/self/fd/{self.descriptor}", "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ)
        return None

    def is_locked(self) -> bool:
        import fcntl

        with suppress(OSError):
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
            return False
        return True

    def copy_on_write(self, memory: memoryview) -> None:
        """From now on, keep this process's writes to what `memory()` returned from reaching the file."""
        if memory:
            place = ctypes.c_void_p(address_of(memory)), ctypes.c_size_t(len(memory))
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
            ctypes.CDLL(None).mmap(*place, access, flags, self.descriptor, ctypes.c_long(0))


class HighWaterMark:
    """Follows how much of some reused memory has been filled, and says when the surplus should be given back."""

    def __init__(self) -> None:
        self.used = self._small_uses = 0

    def surplus_after(self, size: int) -> int:
        """Take note of a new use, and return how many bytes beyond it to give back: a lot at once, a little later."""
        self._small_uses = self._small_uses + 1 if 2 * size < self.used else 0
        if self._small_uses < (1 if self.used > KEPT_BYTES else _MOST_SMALL_USES):
            self.used = max(self.used, size)
            return 0
        surplus, self.used, self._small_uses = self.used - size, size, 0
        return surplus


def _require_room(descriptor: int, missing: int) -> None:
    """A temporary file that outgrows its disk gives a bus error."""
    disk = os.fstatvfs(descriptor)
    if disk.f_blocks and missing > (free := disk.f_bavail * disk.f_frsize):
        raise MemoryError(
            f"abreast needs {missing / 1e6:,.0f} MB more of shared memory, which on this system is a temporary file, "
            f"but {tempfile.gettempdir()} has only {free / 1e6:,.0f} MB free. Point TMPDIR at a larger disk."
        )


def _over_a_limit(size: int, error: OSError) -> MemoryError:
    return MemoryError(
        f"abreast could not get {size / 1e6:,.0f} MB of shared memory ({error.strerror}). Raise this process's limits "
        f"on address space, file size and open files (ulimit -v, -f and -n). {_WAY_OUT}"
    )


@cache
def _can_remove_pages() -> bool:
    with suppress(AttributeError, OSError), mmap.mmap(-1, mmap.PAGESIZE) as page:
        page.madvise(mmap.MADV_REMOVE)
        return _has_memory_files()
    return False


def _memory_file() -> int:
    """conda's builds of Python lack `os.memfd_create`."""
    if (descriptor := int(ctypes.CDLL(None, use_errno=True).memfd_create(b"abreast", _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


@cache
def _has_memory_files() -> bool:
    """macOS has none, and a sandbox may forbid them."""
    try:
        os.close(_memory_file())
    except (AttributeError, OSError) as error:
        return getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE)
    return True


@explaining_limits()
def _anonymous_file() -> int:
    if _has_memory_files():  # Unlike /dev/shm, which containers often cap at 64 MB, they are limited only by memory.
        return _memory_file()
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
