"""A large layer's weight gradient is computed once for the whole batch, each replica a slice of it.

That gradient is the product of two *factors*, the layer's inputs and its output gradients, or for an embedding its
indices and output gradients. With few rows these are much smaller than the gradient. So a replica publishes them
instead of a gradient of its own, and reads everyone's when the pass has ended.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch.storage import aligned
from ..interface import FactorRows
from .scratch import Region
from .segment import SharedSegment

SMALLEST_FACTORED_BYTES = 1 << 18

_MOST_READ = 4
"""A replica may have to read this many times the gradient's size of everyone's factors."""

_LONG_PRODUCT = 128
"""A matrix product that sums over this many rows runs at full speed. Shorter factors are concatenated first."""


class Factors(NamedTuple):
    """Where in the scratch segment one replica's factors of one gradient are."""

    weight: int
    is_lookup: bool
    rows: int
    left: int
    """The offset of a matrix with a column for each row of the weight, or for a lookup, of the indices."""
    right: int
    """The offset of a matrix with a column for each column of the weight."""


def is_worth_factoring(shape: Sequence[int], rows: FactorRows, replicas: int) -> bool:
    own = rows.products * sum(shape) + rows.lookups * shape[1]
    return own <= shape[0] * shape[1] and replicas * rows.products <= _MOST_READ * max(shape)


class FactorWriter:
    """Publishes the factors of one replica's backward pass, as they appear."""

    def __init__(self, region: Region, expected: Mapping[int, tuple[Sequence[int], torch.dtype, FactorRows]]) -> None:
        places, size = {}, 0
        for weight, ((height, width), dtype, rows) in expected.items():
            for is_lookup, count, left_bytes in (
                (False, rows.products, height * dtype.itemsize),
                (True, rows.lookups, 8),
            ):
                right = size + aligned(count * left_bytes)
                places[weight, is_lookup], size = (size, right), right + aligned(count * width * dtype.itemsize)
        region.trim(size)
        start = region.reserve(size)
        self._scratch = _Scratch(region.segment, start + size)
        self._places = {key: (start + left, start + right) for key, (left, right) in places.items()}
        self.written: dict[tuple[int, bool], Factors] = {}

    def add(self, weight: int, left: Tensor, right: Tensor) -> None:
        key = weight, left.ndim == 1
        factors = self.written.get(key) or Factors(*key, 0, *self._places[key])
        for offset, given in ((factors.left, left), (factors.right, right)):
            width = given.shape[1:].numel()
            place = self._scratch.matrix(offset, given.dtype, width, factors.rows + len(given))
            place[factors.rows :].view(given.shape).copy_(given)
        self.written[key] = factors._replace(rows=factors.rows + len(left))


def add_own_slice(
    segment: SharedSegment,
    factors: Mapping[int, Sequence[Factors]],
    totals: Mapping[int, tuple[Tensor, bool]],
    rank: int,
    size: int,
) -> None:
    """Add one replica's slice of each factored gradient to its total, which is given with whether it is still blank."""
    ends = [it.right + it.rows * totals[it.weight][0][0].nbytes for own in factors.values() for it in own]
    scratch = _Scratch(segment, max(ends, default=0))
    for weight, own in factors.items():
        total, is_blank = totals[weight]
        products, lookups = ([it for it in own if it.is_lookup == kind] for kind in (False, True))
        (height, width), dtype = total.shape, total.dtype
        # Each replica reads all of the factor that it does not slice, so that had better be the smaller one.
        by_rows = bool(lookups) or height >= width
        start, stop = (((height if by_rows else width) * at) // size for at in (rank, rank + 1))
        rows, columns = (range(start, stop), range(width)) if by_rows else (range(height), range(start, stop))
        target = total.narrow(0 if by_rows else 1, start, stop - start)

        lefts = [scratch.matrix(it.left, dtype, height, it.rows, rows) for it in products]
        rights = [scratch.matrix(it.right, dtype, width, it.rows, columns) for it in products]
        if len(products) > 1 and min(it.rows for it in products) < _LONG_PRODUCT:
            lefts, rights = [torch.cat(lefts)], [torch.cat(rights)]
        for left, right in zip(lefts, rights, strict=True):
            target.addmm_(left.T, right, beta=0 if is_blank else 1)
            is_blank = False
        if is_blank:
            target.zero_()
        for it in lookups:
            indices = scratch.matrix(it.left, torch.int64, 1, it.rows).view(-1)
            (chosen,) = ((indices >= start) & (indices < stop)).nonzero(as_tuple=True)
            values = scratch.matrix(it.right, dtype, width, it.rows).index_select(0, chosen)
            target.index_add_(0, indices[chosen] - start, values)


class _Scratch:
    """Shows parts of the scratch segment as matrices."""

    def __init__(self, segment: SharedSegment, size: int) -> None:
        self._memory = segment.memory(size)
        self._flat: dict[torch.dtype, Tensor] = {}

    def matrix(self, offset: int, dtype: torch.dtype, width: int, rows: int, columns: range | None = None) -> Tensor:
        if dtype not in self._flat:
            self._flat[dtype] = torch.frombuffer(self._memory, dtype=dtype, count=len(self._memory) // dtype.itemsize)
        columns = range(width) if columns is None else columns
        return self._flat[dtype].as_strided((rows, len(columns)), (width, 1), offset // dtype.itemsize + columns.start)
