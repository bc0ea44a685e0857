"""`all_sum` and `all_gather`, with which a user's `forward` pools a tensor over the replicas."""

import numpy as np
import torch
from torch import Tensor

from .pool import current_pool


def all_sum(tensor: Tensor) -> Tensor:
    """Inside `forward`, the sum of `tensor` over all replicas, differentiably. In a plain model, `tensor` itself.

    `all_sum(x.sum(0))` is the whole batch's sum in every replica. All replicas must make the same calls in the same
    order, with tensors of one shape.
    """
    _require_tensor("all_sum", tensor)
    pool = current_pool()
    return tensor if pool is None else pool.sum("all_sum", tensor)


def all_gather(tensor: Tensor, dim: int = 0) -> Tensor:
    """Inside `forward`, all replicas' `tensor` joined along `dim`, differentiably. In a plain model, `tensor` itself.

    `all_gather(x)` is the whole batch in every replica. All replicas must make the same calls in the same order, with
    tensors that differ in shape only along `dim`.
    """
    _require_tensor("all_gather", tensor)
    if not -tensor.ndim <= dim < tensor.ndim:
        raise IndexError(f"all_gather() got shape {tuple(tensor.shape)}, which has no dim {dim}. Use all_sum().")
    pool = current_pool()
    if pool is None:
        return tensor
    sizes = pool.gather(pool.next_tag("all_gather"), np.array(tensor.shape[dim])).tolist()

    def gap(length: int) -> Tensor:
        shape = list(tensor.shape)
        shape[dim] = length
        return torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)

    with torch.autocast(tensor.device.type, enabled=False):
        in_place = torch.cat([gap(sum(sizes[: pool.rank])), tensor, gap(sum(sizes[pool.rank + 1 :]))], dim)
    return pool.sum("all_gather", in_place)


def _require_tensor(function: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{function}() takes a tensor, not a {type(tensor).__name__}. Wrap it in torch.tensor().")
