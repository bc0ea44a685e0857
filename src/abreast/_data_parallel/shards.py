"""A shard describes how a tensor is cut into pieces along one axis."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Shard(NamedTuple):
    """The parts lie side by side along an axis."""

    axis: int
    sizes: tuple[int, ...]

    def scatter(self, whole: Tensor) -> Sequence[Tensor]:
        if whole.layout != torch.strided:
            whole = whole.to_dense()
        return whole.split_with_sizes(self.sizes, self.axis)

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
