"""The model's parameters are moved into shared memory, where every replica reads the one copy, and out again."""

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, UntypedStorage

from ..._system.interrupts import allow_interrupts, run_uninterrupted
from ..._system.lifetimes import WeakIdentitySet, WeakMap
from ..._torch.operators import copy_each
from ..._torch.storage import aligned, as_bytes
from ..._torch.swapping import can_swap_memory, swap_memory
from ..._torch.tensors import tensors_using
from . import lending
from .arrays import borrowed_from_arrays, lent_to_arrays, mark_exported
from .segment import SharedSegment

_LARGE_BYTES = 4 << 20
_LEAST_SPARE_BYTES = 1 << 20


class SharedLocation(NamedTuple):
    """Where in shared memory a storage's bytes are."""

    segment: SharedSegment
    offset: int
    size: int

    def storage(self) -> UntypedStorage:
        if not self.size:
            return UntypedStorage(0)
        end = self.offset + self.size
        memory = lending.lent_at(self.segment, self.offset) or self.segment.memory(end)[self.offset : end]
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


class _Moved(NamedTuple):
    """Where a storage has been moved to. It holds only while the storage still has that address."""

    location: SharedLocation
    address: int
    is_for_good: bool = False
    """Whether the user has shared it with other processes, so that it must never move out."""


# For the whole process, since two parallelized models may hold the same parameter.
_moved = WeakMap[UntypedStorage, _Moved]()
_buffers = WeakIdentitySet[UntypedStorage]()


class _Arena:
    """A segment that has room to spare, so that tensors which come later need no further descriptors."""

    def __init__(self) -> None:
        self._segment: Callable[[], SharedSegment | None] = type(None)
        self._free, self._pid, self._lock = range(0), 0, threading.Lock()

    def reserve(self, size: int, freeing: int) -> tuple[SharedSegment, int]:
        """Return a segment, and the offset in it of `size` bytes. Filling them frees so many bytes elsewhere."""
        if self._pid != os.getpid():
            self._free, self._pid, self._lock = range(0), os.getpid(), threading.Lock()
        with self._lock:
            if (segment := self._segment()) is None or size > len(self._free):
                spare = max(_LEAST_SPARE_BYTES, sum(map(UntypedStorage.nbytes, _moved)))
                (segment := SharedSegment()).grow(size + spare, freeing + spare)
                self._segment, self._free = weakref.ref(segment), range(size + spare)
            else:
                segment.require(size - freeing)
            offset, self._free = self._free.start, self._free[size:]
        return segment, offset


_for_parameters, _for_buffers = _Arena(), _Arena()


def _location_of(storage: UntypedStorage) -> SharedLocation | None:
    moved = _moved.get(storage)
    return moved.location if moved and moved.address == storage.data_ptr() else None


def _is_ours(storage: UntypedStorage) -> bool:
    """Tell whether a storage is in shared memory, and only for the workers' sake."""
    return (moved := _moved.get(storage)) is not None and moved.address == storage.data_ptr() and not moved.is_for_good


def _unmoved(tensors: Sequence[Tensor]) -> dict[UntypedStorage, list[Tensor]]:
    """Leave out those too that the user shares with other processes already."""
    return {it: users for it, users in _by_storage(tensors).items() if not (_location_of(it) or it.is_shared())}


def move_to_shared_memory(tensors: Sequence[Tensor], arena: _Arena = _for_parameters) -> None:
    """Move the tensors that are not there yet, except those whose memory a NumPy array has too."""
    unmoved = _unmoved(tensors)
    for storage in lent_to_arrays(unmoved) | borrowed_from_arrays([*unmoved]):
        del unmoved[storage]
    run_uninterrupted(_move_all, unmoved, arena)


def _move_all(unmoved: dict[UntypedStorage, list[Tensor]], arena: _Arena) -> None:
    if not unmoved:
        return
    segment, offset = arena.reserve(sum(aligned(it.nbytes()) for it in unmoved), _freed_by_moving(unmoved))
    while unmoved:  # One at a time, so that each one's old memory is freed before the next is copied.
        storage = next(iter(unmoved))
        location = SharedLocation(segment, offset, storage.nbytes())
        loan = location.size and lending.lend(*location, gives_back=True, is_for_weights=True)
        offset += aligned(location.size)
        storage = _move(unmoved.pop(storage), location.storage())
        _moved[storage] = _Moved(location, storage.data_ptr())
        del loan  # The storage holds it now.
        allow_interrupts()


def look_for_exports(tensors: Sequence[Tensor]) -> None:
    """Have `move_to_shared_memory` leave out those tensors too that an array shares through DLPack."""
    mark_exported(_unmoved(tensors))


def share_large_buffers(buffers: Sequence[Tensor]) -> None:
    """Move into shared memory the buffers that are too large to be copied for each call."""
    # Memory that cannot be resized may be written to through a NumPy array or a file, so it stays.
    storages = {it: it.untyped_storage() for it in buffers if can_swap_memory()}
    if large := [it for it, storage in storages.items() if storage.resizable() and storage.nbytes() >= _LARGE_BYTES]:
        _guard_forks()
        for buffer in large:
            _buffers.add(storages[buffer])
        look_for_exports(large)
        move_to_shared_memory(large, _for_buffers)


def _keep_buffers_from_child() -> None:
    """A forked child runs the plain model, whose writes to its buffers must not reach the parent's."""
    for storage in _buffers:
        if (location := _location_of(storage)) and _is_ours(storage):
            location.segment.copy_on_write(location.segment.memory(0))
            _moved.discard(storage)


@cache
def _guard_forks() -> None:
    os.register_at_fork(after_in_child=_keep_buffers_from_child)


class SharedParameters:
    """The shared-memory transport's `ParameterBuffer`. A tensor that has not been moved gets a copy."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        storages, copies = list(map(Tensor.untyped_storage, tensors)), {}
        if unmoved := [storage for storage in dict.fromkeys(storages) if not _location_of(storage)]:
            segment, (*offsets, size) = SharedSegment(), accumulate((aligned(it.nbytes()) for it in unmoved), initial=0)
            segment.grow(size)
            copies = {it: SharedLocation(segment, at, it.nbytes()) for it, at in zip(unmoved, offsets, strict=True)}
        self.locations = [_location_of(storage) or copies[storage] for storage in storages]
        # A graph may still need a weight that the user has dropped.
        self._loans = [lending.lent_at(it.segment, it.offset) for it in self.locations]
        self._are_moved = [storage not in copies for storage in storages]
        self._copies, self._originals = [as_bytes(it.storage()) for it in copies.values()], list(map(as_bytes, copies))
        self.sync()

    def is_in_common(self, index: int) -> bool:
        return self._are_moved[index]

    def sync(self, is_for_backward: bool = False) -> None:
        if not is_for_backward:
            copy_each(self._copies, self._originals)

    def check_later(self, indices: Iterable[int]) -> None:
        """There is no wait to spare."""


def _freed_by_moving(storages: Iterable[UntypedStorage]) -> int:
    """Return the bytes that a move frees. The largest is there twice for a moment, and mapped files free nothing."""
    sizes, used = [storage.nbytes() for storage in storages if storage.resizable()], psutil.Process().memory_info()
    return min(sum(sizes) - max(sizes, default=0), used.rss - getattr(used, "shared", 0))


def share_for_good(tensors: Sequence[Tensor]) -> list[SharedLocation]:
    """Move tensors into shared memory that `make_private` leaves them in."""
    mark_exported(unmoved := _unmoved(tensors))
    for storage in lent_to_arrays(unmoved):  # The array keeps its memory, and the tensors get a copy.
        users, copy = unmoved.pop(storage), storage.clone()
        _point_to(users, copy)
        unmoved[copy] = users
    run_uninterrupted(_move_all, unmoved, _Arena())
    locations = SharedParameters(tensors).locations
    for storage, location in zip(map(Tensor.untyped_storage, tensors), locations, strict=True):
        _moved[storage] = _Moved(location, storage.data_ptr(), is_for_good=True)
        lending.never_give_back(location.segment, location.offset)
    return locations


def storage_for_good(location: SharedLocation) -> UntypedStorage:
    """Return a storage on memory that another process has shared for good. Sharing it again passes on the same."""
    storage = location.storage()
    _moved[storage] = _Moved(location, storage.data_ptr(), is_for_good=True)
    return storage


def make_private(tensors: Iterable[Tensor]) -> None:
    """Move back into ordinary memory those tensors that `move_to_shared_memory` moved, and their gradients."""
    storages = _by_storage(tensors)
    ours = {it: users for it, users in storages.items() if _is_ours(it)}
    with_arrays = lent_to_arrays(ours)
    for storage, users in storages.items():
        for tensor in users:
            if tensor.is_leaf and tensor.grad is not None and _is_alone_on_a_loan(tensor.grad):
                tensor.grad.data = tensor.grad.detach().clone()
        if storage in ours and storage not in with_arrays:
            _move(users, UntypedStorage(storage.nbytes()))
            _moved.discard(storage)
        allow_interrupts()


def _is_alone_on_a_loan(gradient: Tensor) -> bool:
    """A gradient that shares its memory with another tensor, or with an array, has to stay there."""
    return lending.is_on_loan(gradient) and tensors_using(gradient.untyped_storage()) == 1


def _by_storage(tensors: Iterable[Tensor]) -> dict[UntypedStorage, list[Tensor]]:
    users = defaultdict(list)
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        users[tensor.untyped_storage()].append(tensor)
    return users


def _move(users: list[Tensor], target: UntypedStorage) -> UntypedStorage:
    """Put the tensors that use one storage on the memory of `target`. Returns the storage that they now use."""
    storage = users[0].untyped_storage()
    target.copy_(storage)
    if not can_swap_memory():
        _point_to(users, target)
        return target

    # Swapping carries along the aliases that the user holds, such as an earlier `.data` or a flat view.
    swap_memory(storage, target)
    return storage


def _point_to(tensors: list[Tensor], storage: UntypedStorage) -> None:
    for tensor in tensors:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
