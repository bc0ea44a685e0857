"""The model's parameters are moved into shared memory, where every replica reads the one copy, and out again."""

import os
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, UntypedStorage

from ..._torch.private import can_swap_memory, copy_each, swap_memory, tensors_using
from ..._torch.storage import aligned, as_bytes
from .lending import is_on_loan
from .segment import SharedSegment

_LARGE_BYTES = 4 << 20


class SharedLocation(NamedTuple):
    """This says where in shared memory a storage's bytes are."""

    segment: SharedSegment
    offset: int
    size: int

    def storage(self) -> UntypedStorage:
        if not self.size:
            return UntypedStorage(0)
        memory = self.segment.memory(self.offset + self.size)
        return torch.frombuffer(memory, dtype=torch.uint8, count=self.size, offset=self.offset).untyped_storage()


class _Moved(NamedTuple):
    """This records where a storage has been moved to. It holds only while the storage still has that address."""

    location: SharedLocation
    address: int
    is_for_good: bool = False
    """Whether the user has shared it with other processes, so that it must never move out."""


# For the whole process, since two parallelized models may hold the same parameter.
_moved: weakref.WeakKeyDictionary[UntypedStorage, _Moved] = weakref.WeakKeyDictionary()
_former_memory: weakref.WeakKeyDictionary[UntypedStorage, list[UntypedStorage]] = weakref.WeakKeyDictionary()
_buffers: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def _location_of(storage: UntypedStorage) -> SharedLocation | None:
    moved = _moved.get(storage)
    return moved.location if moved and moved.address == storage.data_ptr() else None


def move_to_shared_memory(tensors: Sequence[Tensor]) -> None:
    """Move the tensors that are not there yet, except those that the user shares with other processes already."""
    unmoved = {it: users for it, users in _by_storage(tensors).items() if not (_location_of(it) or it.is_shared())}
    if not unmoved:
        return
    segment, offset = SharedSegment(), 0
    segment.grow(sum(aligned(storage.nbytes()) for storage in unmoved), _freed_by_moving(unmoved))
    while unmoved:  # One at a time, so that each one's old memory is freed before the next is copied.
        storage = next(iter(unmoved))
        location = SharedLocation(segment, offset, storage.nbytes())
        offset += aligned(location.size)
        storage = _move(unmoved.pop(storage), location.storage())
        _moved[storage] = _Moved(location, storage.data_ptr())


def share_large_buffers(buffers: Sequence[Tensor]) -> None:
    """Move into shared memory the buffers that are too large to be copied for each call."""
    # Memory that cannot be resized may be written to through a NumPy array or a file, so it stays.
    storages = {it: it.untyped_storage() for it in buffers if can_swap_memory()}
    if large := [it for it, storage in storages.items() if storage.resizable() and storage.nbytes() >= _LARGE_BYTES]:
        move_to_shared_memory(large)
        _guard_forks()
        _buffers.update(map(Tensor.untyped_storage, large))


def _keep_buffers_from_child() -> None:
    """A forked child runs the plain model, whose writes to its buffers must not reach the parent's."""
    for storage in list(_buffers):
        if (location := _location_of(storage)) and not _moved[storage].is_for_good:
            location.segment.copy_on_write(location.segment.memory(0))
            del _moved[storage]


@cache
def _guard_forks() -> None:
    os.register_at_fork(after_in_child=_keep_buffers_from_child)


class SharedParameters:
    """This is the shared-memory transport's `ParameterBuffer`. A tensor that has not been moved gets a copy."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        storages, copies = list(map(Tensor.untyped_storage, tensors)), {}
        if unmoved := [storage for storage in dict.fromkeys(storages) if not _location_of(storage)]:
            segment, (*offsets, size) = SharedSegment(), accumulate((aligned(it.nbytes()) for it in unmoved), initial=0)
            segment.grow(size)
            copies = {it: SharedLocation(segment, at, it.nbytes()) for it, at in zip(unmoved, offsets, strict=True)}
        self.locations = [_location_of(storage) or copies[storage] for storage in storages]
        self._are_moved = [storage not in copies for storage in storages]
        self._copies, self._originals = [as_bytes(it.storage()) for it in copies.values()], list(map(as_bytes, copies))
        self.sync()

    def is_in_common(self, index: int) -> bool:
        return self._are_moved[index]

    def sync(self, is_for_backward: bool = False) -> None:
        if not is_for_backward:
            copy_each(self._copies, self._originals)


def _freed_by_moving(storages: Iterable[UntypedStorage]) -> int:
    """Return the bytes that a move frees. The largest is there twice for a moment, and mapped files free nothing."""
    sizes, used = [storage.nbytes() for storage in storages if storage.resizable()], psutil.Process().memory_info()
    return min(sum(sizes) - max(sizes, default=0), used.rss - getattr(used, "shared", 0))


def share_for_good(tensors: Sequence[Tensor]) -> list[SharedLocation]:
    """Move tensors into shared memory that `make_private` leaves them in."""
    move_to_shared_memory(tensors)
    locations = SharedParameters(tensors).locations
    for storage, location in zip(map(Tensor.untyped_storage, tensors), locations, strict=True):
        _moved[storage] = _Moved(location, storage.data_ptr(), is_for_good=True)
    return locations


def storage_for_good(location: SharedLocation) -> UntypedStorage:
    """Return a storage on memory that another process has shared for good. Sharing it again passes on the same."""
    storage = location.storage()
    _moved[storage] = _Moved(location, storage.data_ptr(), is_for_good=True)
    return storage


def make_private(tensors: Iterable[Tensor]) -> None:
    """Move back into ordinary memory those tensors that `move_to_shared_memory` moved, and their gradients."""
    for storage, users in _by_storage(tensors).items():
        for tensor in users:
            if tensor.is_leaf and tensor.grad is not None and is_on_loan(tensor.grad):
                tensor.grad = tensor.grad.clone()
        if _location_of(storage) and not _moved[storage].is_for_good:
            del _moved[storage]
            _move(users, UntypedStorage(storage.nbytes()))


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
        for tensor in users:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.new_empty(0).set_(target, tensor.storage_offset(), tensor.shape, tensor.stride())
        return target

    # Swapping carries along the aliases that the user holds, such as an earlier `.data` or a flat view.
    # But an array from `.numpy()`, which marks the storage as not resizable, keeps a raw pointer to the old memory.
    may_have_array = not storage.resizable() and tensors_using(storage) > len(users)
    swap_memory(storage, target)
    if may_have_array:
        _former_memory.setdefault(storage, []).append(target)
    return storage
