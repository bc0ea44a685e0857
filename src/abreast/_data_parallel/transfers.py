"""Copies, sums and concatenates single tensors across devices, always differentiably."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed
from torch import Tensor
from torch.cuda import nccl

from .._torch.devices import has_streams, made_current

_NCCL_DTYPES = frozenset(
    (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.uint8, torch.int32, torch.int64)
)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_tracked(tensors: Sequence[Tensor]) -> bool:
    """Tell whether autograd would record an operation on these tensors."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def may_lag(device: torch.device) -> bool:
    """Tell whether a copy to `device` may be non-blocking. A stream keeps the order, but the host would not."""
    return device.type != "cpu"


def move(tensor: Tensor, device: torch.device, copy: bool = False) -> Tensor:
    """Return `tensor` on `device`, without blocking where that is safe."""
    return tensor.to(device, non_blocking=may_lag(device), copy=copy)


def copies(tensor: Tensor, devices: Sequence[torch.device]) -> list[Tensor]:
    """Return a new copy of `tensor` on each device."""
    if not _nccl_serves([tensor], [tensor.device, *devices]):
        return [move(tensor, device, copy=True) for device in devices]
    results = [torch.empty_like(tensor, device=device) for device in devices]
    nccl.broadcast([tensor, *results])
    return results


def total(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return the sum of `parts` on `device`. It is a new tensor, except that a single part may be returned itself."""
    devices = [part.device for part in parts]
    if device not in devices or not _nccl_serves(parts, devices):
        return add_up(parts, device)
    root = devices.index(device)
    result = torch.empty_like(parts[root])
    nccl.reduce(parts, output=result, root=root)
    return result


def add_up(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    """Do what `total` does without NCCL, which would set up a communicator for every new list of devices."""
    # torch adds sparse to dense, but not dense to sparse.
    terms = (move(part, device) for part in sorted(parts, key=lambda part: part.layout != torch.strided))
    return sum(terms, next(terms))


def _has_nccl(device: torch.device) -> bool:
    return device.type == "cuda" and torch.distributed.is_available() and torch.distributed.is_nccl_available()


def _nccl_serves(tensors: Sequence[Tensor], devices: Sequence[torch.device]) -> bool:
    """Tell whether NCCL applies: it takes raw memory of one dtype, once for each GPU, and records no graph."""
    dtype = tensors[0].dtype
    return (
        all(map(_has_nccl, devices))
        and len(set(devices)) == len(devices) > 1
        and dtype in _NCCL_DTYPES
        and all(t.dtype == dtype and t.layout == torch.strided and t.is_contiguous() and t.numel() for t in tensors)
        and not is_tracked(tensors)
    )


def chunk_sizes_for(rows: int, devices: int) -> tuple[int, ...]:
    """Return the sizes that `Tensor.chunk` gives: all but the last are alike, even if a device then gets no rows."""
    if not rows:
        return (0,) * devices
    size = -(-rows // devices)
    return tuple([min(size, rows - start) for start in range(0, rows, size)])


def deliver(tensor: Tensor, device: torch.device, copy: bool) -> Tensor:
    """Do what `move` does, but copy from the host on a side stream, so as not to wait for the device's backlog."""
    if not (tensor.is_cpu and tensor.layout == torch.strided and has_streams(device)):
        return move(tensor, device, copy)
    side = _side_stream(device)
    with made_current(device, side):
        arrived = move(tensor, device)
    current = torch.accelerator.current_stream(device)
    current.wait_stream(side)
    # Its memory belongs to the side stream, which could otherwise reuse it while `current` still reads it.
    arrived.record_stream(current)
    return arrived


@cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def concatenate(parts: Sequence[Tensor], dim: int, device: torch.device) -> Tensor:
    """Do what `torch.cat` does, for parts on any devices. It needs no room on `device` for anything but the result."""
    if any(part.layout != torch.strided for part in parts):
        return torch.cat([move(part, device) for part in parts], dim)
    if not is_tracked(parts):
        return _filled(dim, device, parts)
    whole: Tensor = _Concatenate.apply(dim, device, *parts)  # type: ignore[no-untyped-call]
    return whole


def _filled(dim: int, device: torch.device, parts: Sequence[Tensor]) -> Tensor:
    shape, dtype = list(parts[0].shape), parts[0].dtype
    shape[dim] = sum(sizes := [part.shape[dim] for part in parts])
    for part in parts:
        dtype = torch.promote_types(dtype, part.dtype)
    layout = _CHANNELS_LAST.get(len(shape), torch.contiguous_format)
    if all(part.is_contiguous() for part in parts) or not all(p.is_contiguous(memory_format=layout) for p in parts):
        layout = torch.contiguous_format
    whole = torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
    for place, part in zip(whole.split_with_sizes(sizes, dim), parts, strict=True):
        place.copy_(part, non_blocking=may_lag(device))
    return whole


class _Concatenate(torch.autograd.Function):
    """An autograd node that concatenates parts from several devices, and scatters the gradient back to them."""

    @staticmethod
    def forward(ctx: Any, dim: int, device: torch.device, *parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.dim, ctx.sizes, ctx.devices = dim, [part.shape[dim] for part in parts], [part.device for part in parts]
        return _filled(dim, device, parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        pieces = zip(
            gradient.to_dense().split_with_sizes(ctx.sizes, ctx.dim), ctx.devices, ctx.needs_input_grad[2:], strict=True
        )
        return None, None, *[move(piece, device) if needed else None for piece, device, needed in pieces]
