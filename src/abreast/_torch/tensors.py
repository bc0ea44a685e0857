"""torch's private facts about tensors and storages: versions, views and owners."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .lookup import look_up

make_wrapper: Callable[..., Any] = look_up("torch.Tensor._make_wrapper_subclass")
forbid_data_pointer = look_up("torch._C._set_throw_on_mutable_data_ptr")
_version = attrgetter("_version")


def version_of(tensor: Tensor) -> int:
    """Return how often a tensor has been edited in place. An inference tensor keeps no count, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return list(map(version_of, tensors))


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that a view was taken of in the first place, or `None` if it is no view."""
    return tensor._base


def has_owners(tensor: Any, count: int) -> bool:
    """Tell whether a tensor has no hooks, and so many owners: its Python object, its views, and nodes of a graph."""
    return tensor._use_count() == count and not tensor._backward_hooks


def tensors_using(storage: torch.UntypedStorage) -> int:
    """Return the number of tensors that use a storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # One use is the Python object's own.


def is_allocated_by_torch(storage: torch.UntypedStorage) -> bool:
    """Tell whether a CPU storage owns its memory, and does not borrow an array's or a file's."""
    try:  # Only such memory can be made copy-on-write.
        torch._lazy_clone(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
    except RuntimeError:
        return False
    return True


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices and values of a sparse COO tensor, on its own memory, even if it is not coalesced."""
    return tensor._indices(), tensor._values()
