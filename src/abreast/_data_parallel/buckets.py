"""Copies and adds up many tensors at once, with the small ones packed in buckets to save transfers.

Nothing here records a graph. Every result has its own version counter, even where it lies in a common buffer.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.buckets import Bucket, plan_buckets
from .._torch.operators import copy_each
from . import transfers

BUCKET_BYTES = 10 * 2**20


def copies(tensors: Sequence[Tensor], devices: Sequence[torch.device], limit: int = BUCKET_BYTES) -> list[list[Tensor]]:
    """Return, for each device, a new copy of every tensor. The tensors are all on one device, and detached."""
    results: list[list[Any]] = [[None] * len(tensors) for _ in devices]
    if tensors and devices:
        for bucket in _buckets([tensors], [tensors[0].device, *devices], limit):
            for result, flat in zip(results, transfers.copies(_pack(bucket, tensors), devices), strict=True):
                _unpack(bucket, flat, result)
    return results


def totals(rows: Sequence[Sequence[Tensor]], device: torch.device, limit: int = BUCKET_BYTES) -> list[Tensor]:
    """Return the sum of each column, in new memory on `device`. Each row lies on one device."""
    results: list[Any] = [None] * len(rows[0])
    if results:
        rows = [[tensor.detach() for tensor in row] for row in rows]
        for bucket in _buckets(rows, [device, *(row[0].device for row in rows)], limit):
            flats = [_pack(bucket, row) for row in rows]
            flat = transfers.total(flats, device) if len(flats) > 1 else transfers.move(flats[0], device, copy=True)
            _unpack(bucket, flat, results)
    return results


def _buckets(rows: Sequence[Sequence[Tensor]], devices: Sequence[torch.device], limit: int) -> list[Bucket | int]:
    """Return the buckets, and the index of each tensor that travels by itself."""
    is_worthwhile = any(device.type != "cpu" for device in devices)
    packable = {
        index: column[0]
        for index, column in enumerate(zip(*rows, strict=True))
        if is_worthwhile and all(_is_packable(tensor, column[0].dtype) for tensor in column)
    }
    buckets = [it if len(it.indices) > 1 else it.indices[0] for it in plan_buckets(packable.items(), limit, limit)]
    return [*(index for index in range(len(rows[0])) if index not in packable), *buckets]


def _is_packable(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.layout == torch.strided and tensor.dtype == dtype and not (tensor.is_quantized or tensor.is_nested)


def _pack(bucket: Bucket | int, tensors: Sequence[Tensor]) -> Tensor:
    if isinstance(bucket, int):
        return tensors[bucket]
    chosen = [tensors[index] for index in bucket.indices]
    flat = chosen[0].new_empty(bucket.length)
    copy_each(bucket.views(flat), chosen)
    return flat


def _unpack(bucket: Bucket | int, flat: Tensor, results: list[Tensor]) -> None:
    if isinstance(bucket, int):
        results[bucket] = flat
        return
    for index, view in zip(bucket.indices, bucket.views(flat), strict=True):
        results[index] = view.detach()  # Or autograd would treat it as a view, and forbid editing it in place.
