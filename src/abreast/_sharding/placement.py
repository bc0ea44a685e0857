"""A placement says which replica holds which part of a sharded tensor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._torch.storage import dense_strides


@dataclass(frozen=True)
class Partition:
    """A partition assigns each index along one axis to a replica, which holds its indices in rising order."""

    runs: tuple[tuple[int, int], ...]
    """The rank and the length of each run of consecutive indices that one replica holds."""

    @classmethod
    def of_runs(cls, runs: Iterable[tuple[int, int]]) -> "Partition":
        """Build a partition without empty runs and with neighbours merged, so that equal assignments compare equal."""
        groups = groupby((run for run in runs if run[1]), itemgetter(0))
        return cls(tuple([(rank, sum(length for _, length in group)) for rank, group in groups]))

    @classmethod
    def of_shares(cls, shares: Sequence[int]) -> "Partition":
        """Give the first `shares[0]` indices to replica 0, the next `shares[1]` to replica 1, and so on."""
        return cls.of_runs(enumerate(shares))

    @classmethod
    def of_owners(cls, owners: NDArray[Any]) -> "Partition":
        """Give each index to the rank that `owners` has at that index."""
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        return cls(tuple(zip(owners[starts].tolist(), np.diff(starts, append=len(owners)).tolist(), strict=True)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Partition, (self.runs,)  # Without the cached properties.

    @cached_property
    def size(self) -> int:
        return sum(length for _, length in self.runs)

    @cached_property
    def _counts(self) -> dict[int, int]:
        counts: dict[int, int] = {}
        for rank, length in self.runs:
            counts[rank] = counts.get(rank, 0) + length
        return counts

    def count(self, rank: int) -> int:
        """Return how many indices a replica holds."""
        return self._counts.get(rank, 0)

    def owners(self) -> NDArray[Any]:
        """Return the rank that holds each index."""
        ranks, lengths = np.array(self.runs, dtype=np.int64).reshape(-1, 2).T
        return np.repeat(ranks.astype(np.int16), lengths)

    def indices(self, rank: int) -> Tensor:
        """Return the indices that a replica holds."""
        return torch.from_numpy(np.flatnonzero(self.owners() == rank))

    def span(self, rank: int) -> tuple[int, int] | None:
        """Return the start and length of a replica's indices, or `None` if there are others between them."""
        start = 0
        for owner, length in self.runs:
            if owner == rank:
                return (start, length) if length == self.count(rank) else None
            start += length
        return 0, 0

    def stretched(self, factor: int) -> "Partition":
        """Return the partition in which each index has become `factor` neighbouring ones."""
        return Partition.of_runs((rank, length * factor) for rank, length in self.runs)

    def tiled(self, times: int) -> "Partition":
        """Return the partition of `times` such axes laid end to end."""
        return self.stretched(times) if len(self.runs) == 1 else Partition.of_runs(self.runs * times)

    def shrunk(self, factor: int) -> "Partition | None":
        """Undo `stretched`, or return `None` if some group of `factor` indices has several owners."""
        if any(length % factor for _, length in self.runs):
            return None
        return Partition(tuple([(rank, length // factor) for rank, length in self.runs]))

    def period(self, times: int) -> "Partition | None":
        """Undo `tiled`, or return `None` if the partition does not repeat itself so often."""
        if times == 1 or self.size % times:
            return self if times == 1 else None
        first = Partition.of_owners(self.owners()[: self.size // times])
        return first if first.tiled(times) == self else None


class Placement(NamedTuple):
    """A placement shards a tensor along one axis or, if `axis` is `None`, puts all of it on one replica."""

    axis: int | None
    partition: Partition

    @classmethod
    def on(cls, rank: int) -> "Placement":
        """Return the placement of a tensor that one replica holds, such as a single row. The others hold no element."""
        return cls(None, Partition(((rank, 1),)))

    @property
    def owner(self) -> int | None:
        """The rank that holds all of the tensor, if one does."""
        runs = self.partition.runs
        return runs[0][0] if len(runs) == 1 else None

    def local_shape(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        """Return the shape of a replica's part of a tensor that has `shape`."""
        if self.axis is None:
            return tuple(shape) if rank == self.owner else (0,)
        return (*shape[: self.axis], self.partition.count(rank), *shape[self.axis + 1 :])

    def part(self, whole: Tensor, rank: int) -> Tensor:
        """Return a replica's part of `whole`, differentiably, and as a view where that is possible."""
        if self.axis is None:
            return whole if rank == self.owner else no_elements(whole)
        if (span := self.partition.span(rank)) is not None:
            return whole.narrow(self.axis, *span)
        return whole.index_select(self.axis, self.partition.indices(rank).to(whole.device, non_blocking=True))

    def put(self, whole: Tensor, rank: int, part: Tensor) -> None:
        """Copy a replica's part to its place in `whole`."""
        if self.axis is None:
            if rank == self.owner:
                whole.copy_(part)
        elif (span := self.partition.span(rank)) is not None:
            whole.narrow(self.axis, *span).copy_(part)
        else:
            indices = self.partition.indices(rank).to(whole.device, non_blocking=True)
            whole[(slice(None),) * self.axis + (indices,)] = part.to(whole.device)


def no_elements(tensor: Tensor) -> Tensor:
    """Return an empty view of `tensor`, through which autograd still reaches whatever `tensor` was computed from."""
    return tensor.unsqueeze(0).narrow(0, 0, 0).view(0)


def share_sizes(rows: int, replicas: int) -> tuple[int, ...]:
    """Return the number of rows for each replica that gets any, as evenly as possible.

    Replica 0 has the caller's other work to do, so the extra rows go to the last replicas.
    """
    active = min(rows, replicas)
    size, extra = divmod(rows, active)
    return (size,) * (active - extra) + (size + 1,) * extra


def partial_weights(replicas: int) -> tuple[float, ...]:
    """Return the fractions in which a total gradient is made partial. As powers of two, they add no rounding."""
    power = 1 << (replicas - 1).bit_length()
    doubled = power - replicas
    return (2 / power,) * doubled + (1 / power,) * (replicas - doubled)


def is_in_layout(local: Tensor, strides: Sequence[int]) -> bool:
    """Tell whether a tensor has no gaps, and its axes lie in memory in the order that `strides` have."""
    if not local.numel() or (own := local.stride()) == (wanted := dense_strides(local.shape, strides)):
        return True
    return all(a == b for a, b, size in zip(own, wanted, local.shape, strict=True) if size > 1)


def in_layout(local: Tensor, strides: Sequence[int]) -> Tensor:
    """Return `local`, or a copy that is laid out so."""
    if is_in_layout(local, strides):
        return local
    return local.new_empty_strided(local.shape, dense_strides(local.shape, strides)).copy_(local)
