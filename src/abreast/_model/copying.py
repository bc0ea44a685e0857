"""This module makes a deep copy of a model, on which a call can be tried without touching the original."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .cargo import Manifest
from .pickling import Loader
from .snapshot import Snapshot
from .stand_ins import Tripwire


def private_copy(
    model: nn.Module,
    copy_tensor: Callable[[Tensor, dict[int, Any]], Tensor] | None = None,
    keeps_hooks: bool = True,
    manifest: Manifest | None = None,
    wire: Tripwire | None = None,
) -> nn.Module:
    """Return a deep copy of a model, or raise `CannotSplit` if it cannot be pickled.

    Unlike `copy.deepcopy`, this takes lazy buffers and non-leaf tensors, and makes closures refer to the copy. What
    `manifest` withholds becomes stand-ins on `wire`.
    """
    snapshot = Snapshot(model, keeps_hooks, manifest)
    if not snapshot.is_pickled:
        assert snapshot.obstacle is not None
        raise snapshot.obstacle
    pickled_model, memo = snapshot.for_this_process, dict[int, Any]()
    with torch.inference_mode(False):
        tensors = [(copy_tensor or copy_of_tensor)(tensor, memo) for tensor in snapshot.tensors]
    duplicate: nn.Module = Loader(pickled_model.pickled, tensors, pickled_model.kept, wire).load()
    return duplicate


def copy_of_tensor(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        lazy: Any = type(tensor)
        duplicate: Tensor = lazy(tensor.requires_grad, tensor.device, tensor.dtype)
        return duplicate
    data = copy.deepcopy(tensor.detach(), memo)  # Which keeps views of one storage together.
    vars(data).update(vars(tensor))
    if isinstance(tensor, nn.Parameter):
        data.__class__ = type(tensor)
    return data.requires_grad_(tensor.requires_grad and tensor.is_leaf)
