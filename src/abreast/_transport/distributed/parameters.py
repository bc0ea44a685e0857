"""The distributed transport keeps a copy of the parameters in every process, and broadcasts only what has changed.

The copies lie in flat tensors, laid out alike everywhere, from which the replicas compute. The caller's own are what it
sends from, and so also its exact record of what the workers have. A parameter travels again only if it differs from
that record.
"""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..._torch.private import copy_each, versions
from ..._torch.storage import aligned, as_bytes, differences

BUCKET_BYTES = 8 << 20
"""This is large enough for a transfer's fixed cost to vanish, and small enough for the next to overlap with work."""

_GPU_ALIGNMENT = 512
"""torch aligns its own allocations so, and the choice of kernels depends on that."""

Stretch = tuple[int, int, int]
"""A stretch is the number of a flat tensor, with a start and a stop in it."""


class FlatLocation(NamedTuple):
    """This says where in which flat tensor a storage's bytes are."""

    number: int
    offset: int
    size: int

    def storage(self, flat: Mapping[int, Tensor]) -> UntypedStorage:
        part: UntypedStorage = flat[self.number].untyped_storage()[self.offset : self.offset + self.size]
        return part


class _Lease:
    """All who use a flat tensor hold its lease. The tensor is freed in every process once that is dropped."""


class ParameterCopies:
    """The caller keeps this record. A storage has one location for life, so a new snapshot sends nothing again."""

    def __init__(self, flat: dict[int, Tensor]) -> None:
        self._flat = flat
        self._numbers = itertools.count()
        self._locations = weakref.WeakKeyDictionary[UntypedStorage, tuple[FlatLocation, _Lease]]()
        self._unsent: dict[FlatLocation, _Lease] = {}
        self._being_sent: list[_Lease] = []
        self._freed: list[int] = []

    def add(self, tensors: Sequence[Tensor], allocate: Callable[[int, int], object]) -> "CopiedParameters":
        """Give the tensors locations. `allocate` makes a flat tensor with a number and a size in every process."""
        # The trainable ones come first, so that they travel in one stretch.
        ordered = sorted(tensors, key=lambda tensor: not tensor.requires_grad)
        storages = list(dict.fromkeys(map(Tensor.untyped_storage, ordered)))
        if new := [it for it in storages if it not in self._locations or self._locations[it][0].size != it.nbytes()]:
            number, lease, offset = next(self._numbers), _Lease(), 0
            weakref.finalize(lease, _free, number, self._flat, self._freed).atexit = False
            allocate(number, sum(aligned(storage.nbytes(), _GPU_ALIGNMENT) for storage in new))
            for storage in new:
                self._unsent[location := FlatLocation(number, offset, storage.nbytes())] = lease
                self._locations[storage] = location, lease
                offset += aligned(location.size, _GPU_ALIGNMENT)
        copied = CopiedParameters(tensors, {it: self._locations[it] for it in storages}, self._flat, self._unsent)
        copied.sync()
        return copied

    def take_changes(self) -> tuple[list[Stretch], list[int]]:
        """Return the stretches to broadcast, each of at most a bucket, and the flat tensors that have been freed."""
        runs: list[list[int]] = []
        for number, offset, size in sorted(self._unsent):
            if runs and runs[-1][0] == number and aligned(runs[-1][2], _GPU_ALIGNMENT) == offset:
                runs[-1][2] = offset + size
            else:
                runs.append([number, offset, offset + size])
        self._being_sent = list(self._unsent.values())
        self._unsent.clear()
        stretches = [
            (number, at, min(at + BUCKET_BYTES, stop))
            for number, start, stop in runs
            for at in range(start, stop, BUCKET_BYTES)
        ]
        return stretches, [self._freed.pop() for _ in range(len(self._freed))]


def _free(number: int, flat: dict[int, Tensor], freed: list[int]) -> None:
    flat.pop(number, None)
    freed.append(number)


class CopiedParameters:
    """This is the distributed transport's `ParameterBuffer`, for the tensors of one snapshot."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        leased: dict[UntypedStorage, tuple[FlatLocation, _Lease]],
        flat: Mapping[int, Tensor],
        unsent: dict[FlatLocation, _Lease],
    ) -> None:
        self.locations = [leased[tensor.untyped_storage()][0] for tensor in tensors]
        self._tensors = tensors
        self._unsent = unsent
        self._leased = list(leased.values())
        self._pairs = [(as_bytes(location.storage(flat)), as_bytes(own)) for own, (location, _) in leased.items()]
        self._versions = versions(tensors)

    def sync(self) -> None:
        # A new version spares the comparison, and on a GPU the wait for its outcome. `.data` makes no new version.
        now = versions(self._tensors)
        edited = {location for location, a, b in zip(self.locations, now, self._versions, strict=True) if a != b}
        is_stale = [location in edited or location in self._unsent for location, _ in self._leased]
        in_doubt = [index for index, stale in enumerate(is_stale) if not stale]
        for index, differs in zip(in_doubt, differences([self._pairs[index] for index in in_doubt]), strict=True):
            is_stale[index] = differs
        self._unsent.update(compress(self._leased, is_stale))
        stale = list(compress(self._pairs, is_stale))
        with torch.no_grad():
            copy_each([copy for copy, _ in stale], [own for _, own in stale])
        self._versions = now
