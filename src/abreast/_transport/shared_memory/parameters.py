"""Moving parameters into shared memory, where every replica reads the one copy, and out again."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, UntypedStorage

from ..._torch.private import can_swap_memory, swap_memory, tensors_using
from ..._torch.storage import aligned
from .gradients import is_on_loan
from .segment import Segment


class Home(NamedTuple):
    """Where in shared memory a storage's bytes are."""

    segment: Segment
    offset: int
    size: int

    def storage(self) -> UntypedStorage:
        if not self.size:
            return UntypedStorage(0)
        memory = self.segment.memory(self.offset + self.size)
        return torch.frombuffer(memory, dtype=torch.uint8, count=self.size, offset=self.offset).untyped_storage()


class _Residence(NamedTuple):
    home: Home
    address: int
    is_for_good: bool = False
    """Whether the user has shared it with other processes, so that it must never move out."""


# For the whole process, since two parallelized models may hold the same parameter.
_residences: weakref.WeakKeyDictionary[UntypedStorage, _Residence] = weakref.WeakKeyDictionary()
_former_memory: weakref.WeakKeyDictionary[UntypedStorage, list[UntypedStorage]] = weakref.WeakKeyDictionary()


def _home_of(storage: UntypedStorage) -> Home | None:
    residence = _residences.get(storage)
    return residence.home if residence and residence.address == storage.data_ptr() else None


class SharedParameters:
    """The shared memory of some tensors. Creating it moves in those that are not there yet."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies: list[tuple[UntypedStorage, UntypedStorage]] = []
        homes: dict[UntypedStorage, Home] = {}
        homeless = {storage: users for storage, users in _by_storage(tensors).items() if not _home_of(storage)}
        if homeless:
            segment, offset = Segment(), 0
            segment.grow(sum(aligned(storage.nbytes()) for storage in homeless), _freed_by_moving(homeless))
            while homeless:  # One at a time, so that each one's old memory is freed before the next is copied.
                storage = next(iter(homeless))
                users = homeless.pop(storage)
                home = Home(segment, offset, storage.nbytes())
                offset += aligned(home.size)
                if storage.is_shared():
                    # Moving it would cut it off from the processes that the user shares it with.
                    self._copies.append((home.storage(), storage))
                    homes[storage] = home
                else:
                    moved = _move(users, home.storage())
                    _residences[moved] = _Residence(home, moved.data_ptr())
        self.homes = [_home_of(storage) or homes[storage] for storage in map(Tensor.untyped_storage, tensors)]
        self.refresh()

    def refresh(self) -> None:
        """Bring up to date the copies of what could not be moved."""
        for copy, original in self._copies:
            copy.copy_(original)


def _freed_by_moving(storages: Iterable[UntypedStorage]) -> int:
    """The largest is there twice for a moment, and what is mapped from a file or was never touched frees nothing."""
    sizes, used = [storage.nbytes() for storage in storages if storage.resizable()], psutil.Process().memory_info()
    return min(sum(sizes) - max(sizes, default=0), used.rss - getattr(used, "shared", 0))


def share_for_good(tensors: Sequence[Tensor]) -> list[Home]:
    """Move tensors into shared memory that `make_private` leaves them in."""
    homes = SharedParameters(tensors).homes
    for storage, home in zip(map(Tensor.untyped_storage, tensors), homes, strict=True):
        _residences[storage] = _Residence(home, storage.data_ptr(), is_for_good=True)
    return homes


def settle(home: Home) -> UntypedStorage:
    """A storage on memory that another process has shared for good. Sharing it again passes on that same memory."""
    storage = home.storage()
    _residences[storage] = _Residence(home, storage.data_ptr(), is_for_good=True)
    return storage


def make_private(tensors: Iterable[Tensor]) -> None:
    """Move back into ordinary memory those tensors that `SharedParameters` moved, and their gradients."""
    for storage, users in _by_storage(tensors).items():
        for tensor in users:
            if tensor.is_leaf and tensor.grad is not None and is_on_loan(tensor.grad):
                tensor.grad = tensor.grad.clone()
        if _home_of(storage) and not _residences[storage].is_for_good:
            del _residences[storage]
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
