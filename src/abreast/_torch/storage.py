"""This module reads, compares and restores the bytes of storages on any device, without bumping a version counter."""

import ctypes
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import compress
from operator import not_
from typing import Any

import torch
from torch import Tensor, UntypedStorage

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


def aligned(size: int, alignment: int = CACHE_LINE) -> int:
    """Round a number of bytes up to a multiple of `alignment`."""
    return -(-size // alignment) * alignment


def memory_of(storage: UntypedStorage) -> memoryview:
    """Return a view of a CPU storage's memory, which is valid as long as the storage keeps that memory."""
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def contents_of(storage: UntypedStorage) -> bytes:
    on_host = storage.cpu()
    return bytes(memory_of(on_host))


def storage_from(contents: bytes, device: torch.device | str = "cpu") -> UntypedStorage:
    storage = UntypedStorage(len(contents), device="cpu")
    memory_of(storage)[:] = contents
    return as_bytes(storage).to(device).untyped_storage()


def differences(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[bool]:
    """Tell for each pair of byte tensors whether they differ. On a GPU, that takes one wait for all of them."""
    if not pairs or pairs[0][0].is_cpu:
        return [bool(_memcmp()(first.data_ptr(), second.data_ptr(), len(first))) for first, second in pairs]
    return torch.stack([(_in_words(first) != _in_words(second)).any() for first, second in pairs]).tolist()


def digest(blocks: Tensor) -> Tensor:
    """Return a hash of a multiple of 512 bytes, which is itself bytes on the same device."""
    rows = blocks.view(torch.int64).view(-1, 64)
    odd_numbers = torch.arange(1, 2 * len(rows), 2, device=rows.device)
    # In a sum alone, an even number of changed signs would cancel.
    return (rows.sum(1).add_(rows.amax(1), alpha=3) * odd_numbers).sum(0, keepdim=True).view(torch.uint8)


def _in_words(tensor: Tensor) -> Tensor:
    return tensor if len(tensor) % 8 or tensor.data_ptr() % 8 or not len(tensor) else tensor.view(torch.int64)


@cache
def _memcmp() -> Any:
    memcmp = ctypes.CDLL(None).memcmp
    memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
    return memcmp


class HostContents:
    """This keeps a copy of the bytes of some CPU storages, by index, to detect and undo changes to them."""

    def __init__(self, storages: Mapping[int, UntypedStorage]) -> None:
        self._storages = storages
        self._memory = {index: memory_of(storage) for index, storage in storages.items()}
        self._saved = {index: bytes(memory) for index, memory in self._memory.items()}

    def changed(self) -> dict[int, bytes]:
        """Return the new bytes of the storages that have changed. None of them may have been given other memory."""
        # `startswith` is a memcmp, with no copy and no trouble with NaN.
        same = map(bytes.startswith, self._saved.values(), self._memory.values())
        return {index: bytes(self._memory[index]) for index in compress(self._memory, map(not_, same))}

    def write(self, contents: Mapping[int, bytes]) -> None:
        """Write new bytes both to the storages and to their saved copy."""
        for index in contents.keys() & self._storages.keys():
            memory_of(self._storages[index])[:] = self._saved[index] = contents[index]

    def restore(self, indices: Collection[int]) -> None:
        for index in self._storages.keys() & indices:
            self._memory[index][:] = self._saved[index]

    def saved(self, index: int) -> bytes | None:
        return self._saved.get(index)
