"""With `all_sum` and `all_gather`, code that sees only a share combines a tensor over the replicas."""

import numpy as np
from torch import Tensor

from .._sharding.collectives import current_communicator
from .._sharding.placement import Partition, Placement
from .._sharding.tensor import Sharded


def all_sum(tensor: Tensor) -> Tensor:
    """Under `verify=False` or `rowwise`, return the sum of `tensor` over all replicas, differentiably.

    `all_sum(x.sum(0))` is then the whole batch's sum in every replica. All replicas must make the same calls in the
    same order, with tensors of one shape. Everywhere else a tensor is the whole batch's already, and is returned.
    """
    _require_tensor("all_sum", tensor)
    communicator = current_communicator()
    return tensor if communicator is None else communicator.all_reduce("all_sum", tensor)


def all_gather(tensor: Tensor, dim: int = 0) -> Tensor:
    """Under `verify=False` or `rowwise`, return all replicas' `tensor` joined along `dim`, differentiably.

    `all_gather(x)` is then the whole batch in every replica. All replicas must make the same calls in the same order,
    with tensors that differ in shape only along `dim`. Everywhere else `tensor` itself is returned.
    """
    _require_tensor("all_gather", tensor)
    if not -tensor.ndim <= dim < tensor.ndim:
        raise IndexError(f"all_gather() got shape {tuple(tensor.shape)}, which has no dim {dim}. Use all_sum().")
    if (communicator := current_communicator()) is None:
        return tensor
    axis = dim % tensor.ndim
    sizes = communicator.all_gather_array(communicator.next_tag("all_gather"), np.array(tensor.shape[axis])).tolist()
    shape = (*tensor.shape[:axis], sum(sizes), *tensor.shape[axis + 1 :])
    part = Sharded.around(tensor, shape, Placement(axis, Partition.of_shares(sizes)))
    return communicator.all_gather(part.local, part.spec)


def _require_tensor(function: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{function}() takes a tensor, not a {type(tensor).__name__}. Wrap it in torch.tensor().")
