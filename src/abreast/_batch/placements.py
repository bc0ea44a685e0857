"""A placement says how a whole tensor relates to the replicas' parts of it.

Its `scatter` and `gather` are each other's transpose. So the placement that gathers an output also scatters its
gradient, the one that scatters an argument also gathers its gradient, and so on to any order.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._sharding.placement import Placement
from .._sharding.tensor import Sharded


class Shard(NamedTuple):
    """The parts lie side by side along an axis."""

    axis: int
    sizes: tuple[int, ...]

    def scatter(self, whole: Tensor) -> Sequence[Tensor]:
        if whole.layout != torch.strided:
            whole = whole.to_dense()
        return whole.split_with_sizes(self.sizes, self.axis)

    def part(self, whole: Tensor, rank: int) -> Tensor:
        return whole.to_dense().narrow(self.axis, sum(self.sizes[:rank]), self.sizes[rank])

    def gather(self, parts: Sequence[Tensor | None]) -> Tensor | None:
        """Concatenate the parts. A missing part counts as zeros."""
        present = [part.to_dense() if part.is_sparse else part for part in parts if part is not None]
        if len(present) == len(parts):
            return torch.cat(present, self.axis)
        if not present:
            return None
        shape = list(present[0].shape)
        shape[self.axis] = sum(self.sizes)
        whole = present[0].new_zeros(shape)
        for place, part in zip(self.scatter(whole), parts, strict=True):
            if part is not None:
                place.add_(part)
        return whole


class Partial(NamedTuple):
    """The whole is a weighted sum of the parts."""

    weights: tuple[float, ...]

    @classmethod
    def sum(cls, shares: Sequence[int]) -> "Partial":
        return cls((1,) * len(shares))

    @classmethod
    def mean(cls, shares: Sequence[int]) -> "Partial":
        rows = sum(shares)
        return cls(tuple(share / rows for share in shares))

    def scatter(self, whole: Tensor) -> Sequence[Tensor]:
        return [whole if weight == 1 else whole * weight for weight in self.weights]

    def part(self, whole: Tensor, rank: int) -> Tensor:
        return whole * self.weights[rank]  # A copy in any case, since all replicas may be reading `whole`.

    def gather(self, parts: Sequence[Tensor | None]) -> Tensor | None:
        """Return the weighted sum of the parts. A missing part counts as zeros."""
        terms = [part * weight for part, weight in zip(parts, self.weights, strict=True) if part is not None]
        terms.sort(key=lambda term: term.is_sparse)  # torch adds sparse to dense, but not dense to sparse.
        return sum(terms[1:], terms[0]) if terms else None


class IndexedShard(NamedTuple):
    """Each part's slices along an axis lie at some indices of the whole."""

    axis: int
    indices: tuple[Tensor, ...]

    def scatter(self, whole: Tensor) -> Sequence[Tensor]:
        return [
            whole.to_dense().index_select(self.axis, index.to(whole.device, non_blocking=True))
            for index in self.indices
        ]

    def part(self, whole: Tensor, rank: int) -> Tensor:
        return whole.to_dense().index_select(self.axis, self.indices[rank].to(whole.device, non_blocking=True))

    def gather(self, parts: Sequence[Tensor | None]) -> Tensor | None:
        """Copy each part to its indices in a new tensor. A missing part counts as zeros."""
        whole = None
        for part, index in zip(parts, self.indices, strict=True):
            if part is not None:
                if whole is None:
                    shape = list(part.shape)
                    shape[self.axis] = sum(map(len, self.indices))
                    whole = torch.zeros(shape, dtype=part.dtype, device=part.device)
                whole.index_copy_(self.axis, index.to(part.device, non_blocking=True), part.to_dense())
        return whole


class Sharding(NamedTuple):
    """The parts are the local tensors of a sharded tensor."""

    placement: Placement
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    replicas: int

    def wrap(self, local: Tensor) -> Tensor:
        """Return the sharded tensor of which `local` is one replica's part."""
        return Sharded.around(local, self.shape, self.placement, self.strides)

    def scatter(self, whole: Tensor) -> Sequence[Tensor]:
        dense = whole.to_dense()
        return [self.placement.part(dense, rank) for rank in range(self.replicas)]

    def part(self, whole: Tensor, rank: int) -> Tensor:
        return self.placement.part(whole.to_dense(), rank)

    def put(self, whole: Tensor, rank: int, part: Tensor) -> None:
        """Write one replica's part into the whole tensor."""
        if self.placement.axis is not None or rank == self.placement.owner:
            self.placement.put(whole, rank, part)

    def gather(self, parts: Sequence[Tensor | None]) -> Tensor | None:
        """Assemble the whole tensor from the local ones. A missing part counts as zeros."""
        present = {rank: part for rank, part in enumerate(parts) if part is not None}
        if self.placement.axis is None:
            present = {rank: part for rank, part in present.items() if rank == self.placement.owner}
        if not present:
            return None
        first = next(iter(present.values()))
        whole = torch.empty_strided(self.shape, self.strides, dtype=first.dtype, device=first.device)
        if len(present) < len(parts) and self.placement.axis is not None:
            whole.zero_()
        for rank, part in present.items():
            self.placement.put(whole, rank, part.to_dense())
        return whole


def spans(shares: Sequence[int]) -> list[range]:
    """Return the range of rows that each share covers."""
    return list(starmap(range, pairwise(accumulate(shares, initial=0))))


TensorPlacement: TypeAlias = Shard | Partial | IndexedShard | Sharding
