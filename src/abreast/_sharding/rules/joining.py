"""Rules for concatenating, stacking and repeating. Along the sharded axis, each replica joins its own parts."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..context import Context
from ..placement import Partition, Placement
from ..registry import Labels, Operand, handler, labels
from ..tensor import Sharded
from .common import all_but, is_sharded_on


def _is_undivided(operand: Operand) -> bool:
    return operand.placement is not None and operand.placement.axis is None


@labels("cat concat concatenate")
def cat(tensors: Sequence[Operand], dim: int = 0) -> Any:
    pieces = [it for it in tensors if it.shape != (0,) or it.placement] or tensors  # torch skips those.
    (axis,) = pieces[0].axes(dim)
    if len({(it.ndim, it.shape[:axis], it.shape[axis + 1 :]) for it in pieces}) > 1:
        return None
    divided = [it for it in pieces if it.placement is not None and not _is_undivided(it)]
    if not divided or any(is_sharded_on(it, [axis]) for it in divided):
        return _end_to_end
    return Labels({it: all_but(it, [axis]) for it in pieces})


def _end_to_end(context: Context, func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Concatenate along the sharded axis without moving rows: the result's partition is the pieces', end to end."""
    first = max(tensors, key=Tensor.dim)
    axis, parts, partitions = dim % first.ndim, [], []
    for tensor in tensors:
        if tensor.ndim < first.ndim:
            parts.append(tensor)
            continue
        size, own = tensor.shape[axis], tensor.spec.placement if type(tensor) is Sharded else None
        if own is not None and own.owner is not None:
            partition = Partition.of_runs([(own.owner, size)])
            parts.append(tensor.local.reshape(Placement(axis, partition).local_shape(tensor.shape, context.rank)))  # type: ignore[attr-defined]
        else:
            partition = own.partition if own is not None and own.axis == axis else context.partition_for(size)
            parts.append(context.part(tensor, Placement(axis, partition)))
        partitions.append(partition)
    joined = Partition.of_runs(chain.from_iterable(partition.runs for partition in partitions))
    shape = (*first.shape[:axis], joined.size, *first.shape[axis + 1 :])
    is_channels_last = all(
        not it.is_contiguous() and it.is_contiguous(memory_format=torch.channels_last) for it in tensors
    )
    like = first.stride() if is_channels_last else ()
    return Sharded.around(torch.cat(parts, axis), shape, Placement(axis, joined), like)


@labels("stack")
def stack(tensors: Sequence[Operand], dim: int = 0) -> Any:
    if len({tensor.shape for tensor in tensors}) > 1:
        return None
    if all(it.placement is None or _is_undivided(it) for it in tensors):
        return _one_by_one
    new_axis = range(tensors[0].ndim + 1)[dim]
    return Labels({it: [axis + (axis >= new_axis) for axis in range(it.ndim)] for it in tensors})


def _one_by_one(context: Context, func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@handler("vstack row_stack hstack")
def stack_as_numpy(context: Context, func: Any, tensors: Sequence[Tensor]) -> Any:
    if func.__name__ != "hstack":
        return torch.cat([tensor if tensor.ndim > 1 else tensor.reshape(1, -1) for tensor in tensors])
    return torch.cat([it if it.ndim else it.reshape(1) for it in tensors], int(tensors[0].ndim > 1))


@handler("pad_sequence")
def pad_sequence(
    context: Context, func: Any, sequences: Any, batch_first: bool = False, value: float = 0.0, side: str = "right"
) -> Any:
    if isinstance(sequences, Tensor) or len({(it.shape[1:], it.dtype, it.ndim > 0) for it in sequences}) > 1:
        return NotImplemented
    longest, rest = max(map(len, sequences)), (0, 0) * (sequences[0].ndim - 1)
    gaps = [(0, longest - len(it)) if side == "right" else (longest - len(it), 0) for it in sequences]
    padded = [F.pad(sequence, (*rest, *gap), value=value) for sequence, gap in zip(sequences, gaps, strict=True)]
    return torch.stack(padded, 0 if batch_first else 1)


@labels("repeat tile")
def repeat(input: Operand, *listed: Any, **named: Any) -> Any:
    (times,) = named.values() or [listed[0] if isinstance(listed[0], Sequence) else listed]
    times = [1] * (input.ndim - len(times)) + [int(count) for count in times]
    own = [axis if times[axis] == 1 else None for axis in range(-input.ndim, 0)]
    if input.placement is None or input.placement.axis is None or own[input.placement.axis] is not None:
        return Labels({input: own})
    axis, partition = input.placement.axis - input.ndim, input.placement.partition
    return _repeated(axis, partition.tiled(times[axis]))


@labels("repeat_interleave")
def repeat_interleave(input: Operand, repeats: Any, dim: int, *, output_size: Any = None) -> Any:
    if isinstance(repeats, Operand):
        return _each_as_often if input.placement and input.placement.owner is None and repeats.ndim == 1 else None
    (axis,) = input.axes(dim)
    if input.placement is None or input.placement.axis != axis:
        return Labels({input: all_but(input, [axis])})
    return _repeated(axis, input.placement.partition.stretched(repeats)) if output_size is None else None


def _each_as_often(context: Context, func: Any, input: Tensor, repeats: Tensor, dim: int, **options: Any) -> Tensor:
    places = torch.arange(input.shape[dim], device=input.device)
    return input.index_select(dim, func(places, context.whole(repeats), 0, **options))


def _repeated(axis: int, partition: Partition) -> Any:
    def step(context: Context, func: Any, input: Sharded, *args: Any, **kwargs: Any) -> Tensor:
        local = func(input.local, *args, **kwargs)
        shape = [*local.shape]
        shape[axis] = partition.size
        return Sharded.around(local, shape, Placement(axis % local.ndim, partition))

    return step
