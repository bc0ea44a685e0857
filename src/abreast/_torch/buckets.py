"""A bucket packs many small tensors side by side in one flat tensor, so that one transfer carries them all."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .storage import aligned, strides_of_clone

_ALIGNMENT = 256
"""Some GPU kernels are slow, or fail, on a tensor whose address is no multiple of this."""


class Bucket(NamedTuple):
    """A bucket says where some tensors of one dtype lie in a flat tensor. It holds no data itself."""

    indices: list[int]
    """The numbers under which the tensors were given to `plan_buckets`."""
    dtype: torch.dtype
    lengths: list[int]
    """The elements that each takes up, with the padding before the next."""
    layouts: list[tuple[torch.Size, tuple[int, ...]]]
    """The shape and strides of each."""

    @classmethod
    def of(cls, tensors: dict[int, Tensor]) -> "Bucket":
        *padded, last = tensors.values()
        lengths = [*(aligned(it.nbytes, _ALIGNMENT) // it.itemsize for it in padded), last.numel()]
        return cls(list(tensors), last.dtype, lengths, [(it.shape, strides_of_clone(it)) for it in tensors.values()])

    @property
    def length(self) -> int:
        return sum(self.lengths)

    def views(self, flat: Tensor) -> list[Tensor]:
        """Return each tensor's part of `flat`."""
        # "Unsafe" means that each piece counts its own edits. That is safe, as they do not overlap and nobody else
        # sees `flat`. With one counter, a buffer's update would invalidate the saved weight beside it.
        pieces = flat.unsafe_split_with_sizes(self.lengths)
        return [piece.as_strided(*layout) for piece, layout in zip(pieces, self.layouts, strict=True)]


def plan_buckets(tensors: Iterable[tuple[int, Tensor]], limit: int, alone_from: int) -> list[Bucket]:
    """Put numbered tensors in buckets of at most `limit` bytes, and return those in the order in which they fill up.

    A tensor of `alone_from` bytes or more is a bucket of its own, which spares copying it.
    """
    groups: list[dict[int, Tensor]] = []
    filling: dict[tuple[type, torch.dtype], tuple[dict[int, Tensor], int]] = {}
    positions = {}
    for position, (index, tensor) in enumerate(tensors):
        positions[index], kind = position, (type(tensor), tensor.dtype)
        if tensor.nbytes >= alone_from:
            groups.append({index: tensor})
            continue
        group, size = filling.get(kind, ({}, 0))
        if not group or size + tensor.nbytes > limit:
            group, size = {}, 0
            groups.append(group)
        group[index] = tensor
        filling[kind] = group, size + aligned(tensor.nbytes, _ALIGNMENT)
    return sorted(map(Bucket.of, groups), key=lambda bucket: positions[bucket.indices[-1]])
