"""This module describes tensors so that they can be rebuilt on other memory, with their aliasing kept."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage


def first_users(tensors: Sequence[Tensor]) -> list[int]:
    """Return for each tensor the index of the first one on the same storage. That index names the storage."""
    first: dict[UntypedStorage, int] = {}
    return [first.setdefault(tensor.untyped_storage(), index) for index, tensor in enumerate(tensors)]


class TensorSpec(NamedTuple):
    """A tensor spec says how a tensor views its storage, which it names by the index that `first_users` gives."""

    storage: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor, storage: int) -> "TensorSpec":
        place = storage, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        return cls(*place, tensor.dtype)

    def data(self, storages: Mapping[int, UntypedStorage]) -> Tensor:
        """Return a plain tensor that views its storage among `storages` as the original did."""
        storage = storages[self.storage]
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)
