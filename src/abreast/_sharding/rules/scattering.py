"""Rules for `torch.scatter` and its kin, as when a graph's edges send messages or its nodes are pooled.

The result is sharded along the axis of the scatter, if possible so that each replica's rows go to rows of its own, as
in a batch of graphs. Only the *strays*, which go to another replica's rows, are exchanged.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..context import Context
from ..in_place import shard_in_place, target_of
from ..placement import Partition, Placement
from ..registry import Operand, labels
from ..tensor import Sharded
from .along_axes import equal_but_along
from .common import operands_in, usual_partition

_CLEARLY_FEWER = 4
"""Other tensors are likely to have the usual partition, so another one must have this many times fewer strays."""


@labels("scatter scatter_add scatter_reduce", in_place=True)
def scatter(input: Operand, dim: int, index: Operand, src: Any = None, reduce: Any = None, **options: Any) -> Any:
    answer = equal_but_along(input, dim, operands_in([index, src, *options.values()]))
    if not isinstance(src, Operand) or not (input.numel and src.numel) or index.dtype != torch.int64:
        return answer
    (axis,) = input.axes(dim)
    is_of_slices = index.shape == src.shape == (*input.shape[:axis], src.shape[axis], *input.shape[axis + 1 :])
    is_along = all(it.placement is None or it.placement.axis in (axis, None) for it in (input, index, src))
    return _scatter_slices if is_of_slices and is_along and src.dtype == input.dtype else answer


def _scatter_slices(
    context: Context, func: Any, input: Tensor, dim: int, index: Tensor, src: Tensor, *args: Any, **options: Any
) -> Any:
    dim, is_in_place = dim % input.ndim, func.__name__.endswith("_")
    placements = [it.spec.placement for it in (input, src, index) if type(it) is Sharded]
    if on_one := [it for it in placements if it.axis is None]:  # That replica has a whole graph, and gets the result.
        if type(input) is Sharded or any(it.owner is None for it in placements):
            return NotImplemented
        target = target_of(func, input)
        if not shard_in_place(context, target, on_one[0]):
            return NotImplemented
        return context.run(func, (target, dim, index, src, *args), options)

    if (rows := _rows_of(context, index, dim)) is None or not 0 <= rows.min() <= rows.max() < input.shape[dim]:
        return NotImplemented
    held = src.spec.placement.partition if type(src) is Sharded else None
    if held is None and type(input) is not Sharded:  # Such as a count of the edges, which every replica will need.
        return NotImplemented
    partition = placements[0].partition
    if held is not None and type(input) is not Sharded:
        partition = _partition_of_targets(context, input.shape[dim], rows, held)
    placement, owners = Placement(dim, partition), partition.owners()
    wanted = owners[rows]

    if held is not None and func.__name__.startswith("scatter_add"):
        strays = np.count_nonzero(wanted != held.owners())
        if strays > partition.size * len(context.shares):  # Then the sums are fewer bytes than the strays.
            target = target_of(func, input)
            if any(it.size == partition.size for it in context.division.partitions):  # Nodes, and not a few clusters.
                shard_in_place(context, target, placement)
            return _scatter_add_by_all_reduce(context, target, dim, rows, src)
    if is_in_place and type(input) is not Sharded and not shard_in_place(context, input, placement):
        is_sum = func.__name__ == "scatter_add_"
        return _scatter_add_by_all_reduce(context, input, dim, rows, src) if is_sum else NotImplemented

    own = _own_slices(context, src, dim, wanted)
    places = np.cumsum(owners == context.rank)[rows[wanted == context.rank]] - 1
    context.has_idle_replicas |= len(np.unique(wanted)) < len(context.shares)
    local = func(context.part(input, placement), dim, _as_index(places, dim, own), own, *args, **options)
    context.work.divided += max(src.numel(), input.numel())
    return input if is_in_place else Sharded.around(local, input.shape, placement, input.stride())


def _rows_of(context: Context, index: Tensor, dim: int) -> NDArray[Any] | None:
    """Return the row to which each slice goes, or `None` if the elements of a slice go to different rows."""
    first = index[tuple([slice(None) if axis == dim else slice(1) for axis in range(index.ndim)])]
    is_broadcast = all(index.shape[axis] == 1 or not index.stride(axis) for axis in range(index.ndim) if axis != dim)
    if not is_broadcast and not (index == first).all():
        return None
    return context.whole(first).numpy(force=True).reshape(-1)


def _as_index(rows: NDArray[Any], dim: int, src: Tensor) -> Tensor:
    shape = [len(rows) if axis == dim else 1 for axis in range(src.ndim)]
    return torch.from_numpy(rows).to(src.device, non_blocking=True).view(shape).expand(src.shape)


def _partition_of_targets(context: Context, size: int, rows: NDArray[Any], held: Partition) -> Partition:
    """Partition `size` rows in the usual way, or else into runs that follow the slices which go to them."""
    usual, sources = usual_partition(context, size), held.owners()
    lowest = np.full(size, len(context.shares) - 1, sources.dtype)
    np.minimum.at(lowest, rows, sources)
    following = np.minimum.accumulate(lowest[::-1])[::-1]
    strays = [np.count_nonzero(owners[rows] != sources) for owners in (following, usual.owners())]
    return Partition.of_owners(following) if _CLEARLY_FEWER * strays[0] < strays[1] else usual


def _own_slices(context: Context, src: Tensor, dim: int, wanted: NDArray[Any]) -> Tensor:
    """Return, in their order, the slices of `src` for which `wanted` names this replica."""
    is_wanted = wanted == context.rank

    def pick(tensor: Tensor, places: NDArray[Any]) -> Tensor:
        return tensor.index_select(dim, torch.from_numpy(places).to(tensor.device, non_blocking=True))

    if type(src) is not Sharded:
        return pick(src, np.flatnonzero(is_wanted))
    held = src.spec.placement.partition.owners()
    is_held, is_stray = held == context.rank, held != wanted
    if not is_stray.any():
        return src.local
    partition = Partition.of_owners(held[is_stray])
    shape = (*src.shape[:dim], partition.size, *src.shape[dim + 1 :])
    strays = Sharded.around(pick(src.local, np.flatnonzero(is_stray[is_held])), shape, Placement(dim, partition))
    at_hand = torch.cat([src.local, context.communicator.all_gather(strays.local, strays.spec)], dim)
    places = np.where(is_stray, src.local.shape[dim] + np.cumsum(is_stray), np.cumsum(is_held)) - 1
    return pick(at_hand, places[is_wanted])


def _scatter_add_by_all_reduce(context: Context, target: Tensor, dim: int, rows: NDArray[Any], src: Any) -> Tensor:
    """Add each replica's slices into zeros, and all-reduce those into `target`."""
    own = rows[src.spec.placement.partition.owners() == context.rank]
    sums = src.local.new_zeros(target.shape).scatter_add(dim, _as_index(own, dim, src.local), src.local)
    total = context.communicator.all_reduce("scatter_add", sums)
    context.work.divided += src.numel()
    return target.add_(total)
