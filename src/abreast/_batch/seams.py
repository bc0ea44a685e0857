"""How a whole value relates to the replicas' parts of it.

A seam's `spread` and `join` are each other's transpose. So the seam that joins an output also spreads its gradient,
the seam that spreads an argument also joins its gradient, and so on to any order.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._sharding.placement import Placement


class Cut(NamedTuple):
    """The parts lie side by side along an axis."""

    axis: int
    sizes: tuple[int, ...]

    def spread(self, whole: Tensor) -> Sequence[Tensor]:
        if whole.layout != torch.strided:
            whole = whole.to_dense()
        return whole.split_with_sizes(self.sizes, self.axis)

    def join(self, parts: Sequence[Tensor | None]) -> Tensor | None:
        """A missing part counts as zeros."""
        present = [part.to_dense() if part.is_sparse else part for part in parts if part is not None]
        if len(present) == len(parts):
            return torch.cat(present, self.axis)
        if not present:
            return None
        shape = list(present[0].shape)
        shape[self.axis] = sum(self.sizes)
        whole = present[0].new_zeros(shape)
        for place, part in zip(self.spread(whole), parts, strict=True):
            if part is not None:
                place.add_(part)
        return whole


class Blend(NamedTuple):
    """The whole is a weighted sum of the parts."""

    weights: tuple[float, ...]

    @classmethod
    def sum(cls, shares: Sequence[int]) -> "Blend":
        return cls((1,) * len(shares))

    @classmethod
    def mean(cls, shares: Sequence[int]) -> "Blend":
        rows = sum(shares)
        return cls(tuple(share / rows for share in shares))

    def spread(self, whole: Tensor) -> Sequence[Tensor]:
        return [whole if weight == 1 else whole * weight for weight in self.weights]

    def join(self, parts: Sequence[Tensor | None]) -> Tensor | None:
        """A missing part counts as zeros."""
        terms = [part * weight for part, weight in zip(parts, self.weights, strict=True) if part is not None]
        terms.sort(key=lambda term: term.is_sparse)  # torch adds sparse to dense, but not dense to sparse.
        return sum(terms[1:], terms[0]) if terms else None


class Pick(NamedTuple):
    """Each part's slices along an axis lie at some indices of the whole."""

    axis: int
    indices: tuple[Tensor, ...]

    def spread(self, whole: Tensor) -> Sequence[Tensor]:
        return [whole.to_dense().index_select(self.axis, index.to(whole.device)) for index in self.indices]

    def join(self, parts: Sequence[Tensor | None]) -> Tensor | None:
        """A missing part counts as zeros."""
        whole = None
        for part, index in zip(parts, self.indices, strict=True):
            if part is not None:
                if whole is None:
                    shape = list(part.shape)
                    shape[self.axis] = sum(map(len, self.indices))
                    whole = torch.zeros(shape, dtype=part.dtype, device=part.device)
                whole.index_copy_(self.axis, index.to(part.device), part.to_dense())
        return whole


class Sharding(NamedTuple):
    """The parts are the local tensors of a sharded tensor."""

    placement: Placement
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    replicas: int

    def spread(self, whole: Tensor) -> Sequence[Tensor]:
        dense = whole.to_dense()
        return [self.placement.part(dense, rank) for rank in range(self.replicas)]

    def join(self, parts: Sequence[Tensor | None]) -> Tensor | None:
        """A missing part counts as zeros."""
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
    """The rows of each share."""
    return list(starmap(range, pairwise(accumulate(shares, initial=0))))


Seam: TypeAlias = Cut | Blend | Pick | Sharding
