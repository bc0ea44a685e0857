"""Copying and adding up many tensors at once, with the small ones packed together to save transfers.

Nothing here records a graph. Every result has its own version counter, even where it lies in a common buffer.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.private import copy_each
from .._torch.storage import strides_of_clone
from . import transfers

BUCKET_BYTES = 10 * 2**20
_ALIGNMENT = 256
"""Bytes. Some GPU kernels are slow, or fail, on a tensor that starts at an odd address."""


def copies(tensors: Sequence[Tensor], devices: Sequence[torch.device], limit: int = BUCKET_BYTES) -> list[list[Tensor]]:
    """For each device, a new copy of every tensor. The tensors are all on one device, and detached."""
    results: list[list[Any]] = [[None] * len(tensors) for _ in devices]
    if tensors and devices:
        for bucket in _buckets([tensors], [tensors[0].device, *devices], limit):
            for result, flat in zip(results, transfers.copies(bucket.pack(tensors), devices), strict=True):
                bucket.unpack(flat, result)
    return results


def totals(rows: Sequence[Sequence[Tensor]], device: torch.device, limit: int = BUCKET_BYTES) -> list[Tensor]:
    """The sum of each column, in new memory on `device`. Each row lies on one device."""
    results: list[Any] = [None] * len(rows[0])
    if results:
        rows = [[tensor.detach() for tensor in row] for row in rows]
        for bucket in _buckets(rows, [device, *(row[0].device for row in rows)], limit):
            flats = [bucket.pack(row) for row in rows]
            flat = transfers.total(flats, device) if len(flats) > 1 else transfers.move(flats[0], device, copy=True)
            bucket.unpack(flat, results)
    return results


class _Bucket:
    """Some tensors of a list, by their index, and where each lies in a flat buffer. A single one is its own buffer."""

    def __init__(self) -> None:
        self.bytes = 0
        self._indices: list[int] = []
        self._lengths: list[int] = []
        self._forms: list[tuple[torch.Size, tuple[int, ...]]] = []

    def add(self, index: int, tensor: Tensor | None = None) -> "_Bucket":
        self._indices.append(index)
        if tensor is not None:
            room = -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
            self.bytes += room
            self._lengths.append(room // tensor.itemsize)
            self._forms.append((tensor.shape, strides_of_clone(tensor)))
        return self

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        chosen = [tensors[index] for index in self._indices]
        if len(chosen) == 1:
            return chosen[0]
        flat = chosen[0].new_empty(sum(self._lengths))
        copy_each(self._places_in(flat), chosen)
        return flat

    def unpack(self, flat: Tensor, results: list[Tensor]) -> None:
        # Detached, or autograd would treat them as views, and forbid editing them in place.
        pieces = [flat] if len(self._indices) == 1 else map(Tensor.detach, self._places_in(flat))
        for index, piece in zip(self._indices, pieces, strict=True):
            results[index] = piece

    def _places_in(self, flat: Tensor) -> list[Tensor]:
        # "Unsafe" means that each piece counts its own edits. That is safe, as they do not overlap and nobody else
        # sees `flat`. With one counter, a buffer's update would invalidate the saved weight beside it.
        pieces = flat.unsafe_split_with_sizes(self._lengths)
        return [piece.as_strided(*form) for piece, form in zip(pieces, self._forms, strict=True)]


def _buckets(rows: Sequence[Sequence[Tensor]], devices: Sequence[torch.device], limit: int) -> Iterator[_Bucket]:
    is_worthwhile = any(device.type != "cpu" for device in devices)
    filling: dict[tuple[type, torch.dtype], _Bucket] = {}
    for index, column in enumerate(zip(*rows, strict=True)):
        tensor = column[0]
        if not (is_worthwhile and all(_is_packable(other, tensor.dtype) for other in column) and tensor.nbytes < limit):
            yield _Bucket().add(index)
            continue
        kind = type(tensor), tensor.dtype
        if kind in filling and filling[kind].bytes + tensor.nbytes > limit:
            yield filling.pop(kind)
        filling.setdefault(kind, _Bucket()).add(index, tensor)
    yield from filling.values()


def _is_packable(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.layout == torch.strided and tensor.dtype == dtype and not (tensor.is_quantized or tensor.is_nested)
