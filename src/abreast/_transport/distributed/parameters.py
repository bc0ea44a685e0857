"""Keeping the workers' copies of the parameters up to date, over the collective link.

Every process holds the parameters in arenas: flat tensors, laid out alike, that replicas compute from. The caller's own
arenas are what it sends from, and so also its exact record of what the workers have. A parameter travels again only if
it differs from that record.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..._torch.private import copy_each, versions
from ..._torch.storage import aligned, as_bytes, differences
from .transport import Port

BUCKET_BYTES = 8 << 20
"""Large enough for a transfer's fixed cost to vanish, and small enough for the next to overlap with something."""

_GPU_ALIGNMENT = 512
"""That of torch's own allocations, on which the choice of kernels depends."""


class Lodging(NamedTuple):
    """Where in an arena a storage's bytes are."""

    arena: int
    offset: int
    size: int

    def storage(self, port: Port) -> UntypedStorage:
        part: UntypedStorage = port.arenas[self.arena].untyped_storage()[self.offset : self.offset + self.size]
        return part


class _Lease:
    """Held by all that use an arena, which is dropped with it."""


class Arenas:
    """In the caller. A storage keeps its lodging for life, so a new snapshot of the model sends nothing again."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self._lodgings = weakref.WeakKeyDictionary[UntypedStorage, tuple[Lodging, _Lease]]()
        self._unsent: dict[Lodging, _Lease] = {}
        self._in_use: list[_Lease] = []

    def lodge(self, tensors: Sequence[Tensor], allot: Callable[[int, object], int]) -> "LodgedParameters":
        """`allot` makes an arena of some size in every process, for as long as an object lives, and names it."""
        # The trainable ones first, so that they travel in one stretch.
        ordered = sorted(tensors, key=lambda tensor: not tensor.requires_grad)
        storages = list(dict.fromkeys(map(Tensor.untyped_storage, ordered)))
        new = [it for it in storages if it not in self._lodgings or self._lodgings[it][0].size != it.nbytes()]
        if new:
            lease, offset = _Lease(), 0
            arena = allot(sum(aligned(storage.nbytes(), _GPU_ALIGNMENT) for storage in new), lease)
            for storage in new:
                self._unsent[lodging := Lodging(arena, offset, storage.nbytes())] = lease
                self._lodgings[storage] = lodging, lease
                offset += aligned(lodging.size, _GPU_ALIGNMENT)
        lodged = LodgedParameters(tensors, {it: self._lodgings[it] for it in storages}, self._port, self._unsent)
        lodged.refresh()
        return lodged

    def take_unsent(self) -> list[tuple[int, int, int]]:
        """What has to be passed down: stretches of arenas, each of at most a bucket."""
        runs: list[list[int]] = []
        for arena, offset, size in sorted(self._unsent):
            if runs and runs[-1][0] == arena and aligned(runs[-1][2], _GPU_ALIGNMENT) == offset:
                runs[-1][2] = offset + size
            else:
                runs.append([arena, offset, offset + size])
        self._in_use = list(self._unsent.values())
        self._unsent.clear()
        return [
            (arena, at, min(at + BUCKET_BYTES, stop))
            for arena, start, stop in runs
            for at in range(start, stop, BUCKET_BYTES)
        ]


class LodgedParameters:
    """The lodgings of one snapshot's tensors."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        lodgings: dict[UntypedStorage, tuple[Lodging, _Lease]],
        port: Port,
        unsent: dict[Lodging, _Lease],
    ) -> None:
        self._tensors = tensors
        self._unsent = unsent
        self._lodgings = list(lodgings.values())
        self.homes = [lodgings[tensor.untyped_storage()][0] for tensor in tensors]
        self._pairs = [(as_bytes(lodging.storage(port)), as_bytes(own)) for own, (lodging, _) in lodgings.items()]
        self._versions = versions(tensors)

    def refresh(self) -> None:
        """A new version spares the comparison, and on a GPU the wait for its outcome. `.data` makes no new version."""
        now = versions(self._tensors)
        edited = {home for home, a, b in zip(self.homes, now, self._versions, strict=True) if a != b}
        is_stale = [lodging in edited or lodging in self._unsent for lodging, _ in self._lodgings]
        in_doubt = [index for index, stale in enumerate(is_stale) if not stale]
        for index, differs in zip(in_doubt, differences([self._pairs[index] for index in in_doubt]), strict=True):
            is_stale[index] = differs
        self._unsent.update(compress(self._lodgings, is_stale))
        stale = list(compress(self._pairs, is_stale))
        with torch.no_grad():
            copy_each([copy for copy, _ in stale], [own for _, own in stale])
        self._versions = now
