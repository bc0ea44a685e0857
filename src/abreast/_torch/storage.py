"""Reads and compares the bytes of storages on any device, and makes dense copies of tensors."""

import ctypes
import random
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._system.caches import remembering

CACHE_LINE = 64
"""torch aligns its own allocations on the CPU to this many bytes."""


def as_bytes(storage: UntypedStorage) -> Tensor:
    """Return a `uint8` tensor that views the whole of a storage."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def strides_of_clone(tensor: Tensor) -> tuple[int, ...]:
    """Return the strides that `tensor.clone()` would have."""
    is_dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    return (tensor if is_dense else torch.empty_like(tensor, device="meta")).stride()


def dense_strides(shape: Sequence[int], like: Sequence[int]) -> tuple[int, ...]:
    """Return strides without gaps or overlap, which order the axes in memory as the strides `like` do."""
    return _dense_strides(tuple(shape), tuple(like))


@remembering(4096)
def _dense_strides(shape: tuple[int, ...], like: tuple[int, ...]) -> tuple[int, ...]:
    order = list(range(len(shape)))
    # A broadcast axis says nothing about the order, so it keeps its place.
    telling = [axis for axis in order if like[axis]]
    for place, axis in zip(telling, sorted(telling, key=lambda it: (-like[it], shape[it] == 1)), strict=True):
        order[place] = axis
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def dense_empty(shape: Sequence[int], like: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Return new memory whose axes are ordered as the strides `like` say, if those are for as many axes."""
    strides = dense_strides(shape, like if len(like) == len(shape) else [0] * len(shape))
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def dense_copy(tensor: Tensor, like: Sequence[int]) -> Tensor:
    """Return a copy of a tensor in such memory."""
    return dense_empty(tensor.shape, like, tensor.dtype, tensor.device).copy_(tensor)


def bytes_of(dense: Tensor) -> Tensor:
    """Return a flat `uint8` view of a tensor that has no gaps."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def aligned(size: int, alignment: int = CACHE_LINE) -> int:
    """Round a number of bytes up to a multiple of `alignment`."""
    return -(-size // alignment) * alignment


def memory_of(storage: UntypedStorage) -> memoryview:
    """Return a view of a CPU storage's memory, which is valid as long as the storage keeps that memory."""
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def contents_of(storage: UntypedStorage) -> bytes:
    on_host = storage.cpu()
    return bytes(memory_of(on_host)) if on_host.nbytes() else b""


def storage_from(contents: bytes, device: torch.device | str = "cpu") -> UntypedStorage:
    storage = UntypedStorage(len(contents), device="cpu")
    if contents:
        memory_of(storage)[:] = contents
    return as_bytes(storage).to(device).untyped_storage()


def differences(pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Return a flag for each pair of byte tensors, on their device, which says whether they differ."""
    if not pairs or pairs[0][0].is_cpu:
        flags = [bool(_memcmp()(first.data_ptr(), second.data_ptr(), len(first))) for first, second in pairs]
        return torch.tensor(flags, dtype=torch.bool, device="cpu")
    return torch.stack([(_in_words(first) != _in_words(second)).any() for first, second in pairs])


DIGESTED_BYTES = 512


def digests(blocks: Tensor) -> Tensor:
    """Return a hash of 8 bytes for each block of `DIGESTED_BYTES`, as bytes on the same device.

    Each 32-bit word has a random 64-bit factor, so any change of a block is missed with a chance of about 2**-32.
    """
    rows = blocks.view(torch.int32).view(-1, DIGESTED_BYTES // 4)
    parts = rows.split(max(len(rows) // 8, 2048))  # The products take twice the memory.
    return torch.cat([(part * _factors(blocks.device)).sum(1) for part in parts]).view(torch.uint8)


@cache
def _factors(device: torch.device) -> Tensor:
    chance = random.Random(0)
    with torch.inference_mode(False):
        return torch.tensor([chance.getrandbits(63) | 1 for _ in range(DIGESTED_BYTES // 4)], device=device)


def _in_words(tensor: Tensor) -> Tensor:
    return tensor if len(tensor) % 8 or tensor.data_ptr() % 8 or not len(tensor) else tensor.view(torch.int64)


@cache
def _memcmp() -> Any:
    memcmp = ctypes.CDLL(None).memcmp
    memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
    return memcmp


def is_plain(tensor: Tensor) -> bool:
    """Tell whether a tensor is no more than a strided view of memory, whatever metadata its class may add."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    return is_dense and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Return the memory of a plain tensor, or `None` for any other."""
    try:
        return tensor.untyped_storage() if is_plain(tensor) else None
    except NotImplementedError:  # A transform has wrapped it.
        return None
