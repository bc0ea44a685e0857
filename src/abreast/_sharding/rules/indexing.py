"""Rules for reads and writes at indices that are tensors.

Indices and masks are small beside the values, so those that pick rows are gathered. Each replica then reads or writes
the rows that it holds, and the result is sharded as its rows were.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from ..context import Context
from ..in_place import shard_in_place, target_of
from ..placement import Partition, Placement
from ..registry import Label, Labels, Operand, handler, labels, view
from ..tensor import Sharded
from .common import usual_partition
from .slicing import basic_index, without_ellipsis

_INDEX_DTYPES = (torch.int64, torch.int32)
_MOST_READ_UNSEEN = 1 << 20
"""An all-reduce of more elements would take longer than the wait that it spares the host."""


class _Index(NamedTuple):
    """An index is parsed into the two stages in which torch applies it."""

    basic: tuple[Any, ...]
    """The numbers, slices and `None`s, which give a view."""
    tensors: dict[int, Tensor]
    """The integer tensors, by the axis of that view."""


def _parse(context: Context, input: Tensor, index: Any) -> _Index | None:
    entries = [_entry(it) for it in (index if isinstance(index, tuple) else [index])]
    if any(entry is NotImplemented for entry in entries):
        return None
    used = sum(it.ndim if _is_mask(it) else it is not None and it is not Ellipsis for it in entries)
    if used > input.ndim or sum(entry is Ellipsis for entry in entries) > 1:
        return None
    basic: list[Any] = []
    tensors, axis, new_axis = {}, 0, 0
    for entry in without_ellipsis(entries, input.ndim - used):
        if _is_mask(entry) and entry.shape != input.shape[axis : axis + entry.ndim]:
            return None
        for part in context.whole(entry).nonzero().unbind(1) if _is_mask(entry) else [entry]:
            if isinstance(part, Tensor):
                tensors[new_axis] = part
            basic.append(slice(None) if isinstance(part, Tensor) else part)
            axis, new_axis = axis + (part is not None), new_axis + (not isinstance(part, int))
    return _Index(tuple(basic), tensors)


def _entry(entry: Any) -> Any:
    if isinstance(entry, np.ndarray | range) or (type(entry) is list and {*map(type, entry)} in ({int}, {bool})):
        entry = torch.as_tensor(entry, device="cpu")
    if isinstance(entry, Tensor):
        if entry.dtype in _INDEX_DTYPES:
            return entry if entry.ndim else int(entry)
        return entry if entry.dtype == torch.bool and entry.ndim else NotImplemented
    if isinstance(entry, slice):
        return slice(*(None if it is None else operator.index(it) for it in (entry.start, entry.stop, entry.step)))
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
        return int(entry)
    return entry if entry is None or entry is Ellipsis else NotImplemented


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype == torch.bool


class _ResultAxes(NamedTuple):
    """A layout says where the axes of the input and of the broadcast indices go in the result."""

    shape: list[int]
    of_input: list[Label]
    start: int
    index_shape: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int], axes: Sequence[int], index_shapes: Sequence[Sequence[int]]) -> "_ResultAxes":
        index_shape = np.broadcast_shapes(*index_shapes)
        start = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        places = {axis: place + len(index_shape) * (place >= start) for place, axis in enumerate(kept)}
        sizes = [shape[axis] for axis in kept]
        return cls(
            [*sizes[:start], *index_shape, *sizes[start:]], [*map(places.get, range(len(shape)))], start, index_shape
        )


def _as_index(axes: Sequence[int], indices: Sequence[Tensor]) -> tuple[Any, ...]:
    by_axis = dict(zip(axes, indices, strict=True))
    return tuple([by_axis.get(axis, slice(None)) for axis in range(axes[-1] + 1)])


def take(input: Tensor, axes: list[int], indices: list[Tensor]) -> Tensor:
    """Index `input` on `axes`. This function exists to give that step a rule of its own."""
    return input[_as_index(axes, indices)]


@labels(f"{__name__}.take")
def _take_rule(input: Operand, axes: list[int], indices: list[Operand]) -> Labels:
    layout = _ResultAxes.of(input.shape, axes, [index.shape for index in indices])
    end = layout.start + len(layout.index_shape)
    return Labels({input: layout.of_input, **{index: range(end - index.ndim, end) for index in indices}})


class _LocalIndex(NamedTuple):
    """A local index is this replica's part in indexing a sharded tensor."""

    entries: tuple[Any, ...]
    shape: list[int]
    placement: Placement
    """The placement of the values that are read or written."""


def _local_index(context: Context, input: Sharded, tensors: dict[int, Tensor]) -> _LocalIndex | None:
    """Translate an index of the whole tensor into one of the local tensor, or return `None` if there is none."""
    axis, partition = input.spec.placement
    axes = list(tensors)
    try:
        layout = _ResultAxes.of(input.shape, axes, [index.shape for index in tensors.values()])
    except ValueError:
        return None
    if axis is None:
        return None
    if isinstance(label := layout.of_input[axis], int):
        return _LocalIndex(
            _as_index(axes, [*map(context.whole, tensors.values())]), layout.shape, Placement(label, partition)
        )

    rows, owners = context.whole(tensors[axis]).numpy(force=True), partition.owners()
    if rows.size and not -partition.size <= rows.min() <= rows.max() < partition.size:
        return None
    if (found := _axis_of_owners(np.broadcast_to(owners[rows], layout.index_shape))) is None:
        return None
    along, picked = found
    positions = torch.from_numpy(np.cumsum(owners == context.rank)[rows] - 1).to(input.device, non_blocking=True)
    own = []
    for index in (tensors | {axis: positions}).values():
        at = along - len(layout.index_shape) + index.ndim
        if index is positions and (at < 0 or index.shape[at] != picked.size):
            index, at = index.expand(layout.index_shape), along
        is_along = at >= 0 and index.shape[at] == picked.size
        own.append(context.part(index, Placement(at, picked)) if is_along else context.whole(index))
    return _LocalIndex(_as_index(axes, own), layout.shape, Placement(layout.start + along, picked))


def _axis_of_owners(owners: Any) -> tuple[int, Partition] | None:
    """Find an axis of the indices along which each position picks rows of only one replica."""
    if not owners.size:
        return owners.shape.index(0), Partition(())
    for axis in range(owners.ndim):
        table = np.moveaxis(owners, axis, 0).reshape(owners.shape[axis], -1)
        if (table == table[:, :1]).all():
            return axis, Partition.of_owners(table[:, 0])
    return None


def _read(context: Context, input: Tensor, tensors: dict[int, Tensor]) -> Tensor:
    if type(input) is Sharded and (axis := input.spec.placement.axis) in tensors:
        if not tensors[axis].is_cpu and (read := _read_unseen(context, input, axis, tensors)) is not None:
            return read
        if own := _local_index(context, input, tensors):
            return Sharded.around(input.local[own.entries], own.shape, own.placement)
    result: Tensor = context.run(take, (input, list(tensors), list(tensors.values())), {})
    return result


def _read_unseen(context: Context, input: Sharded, axis: int, tensors: dict[int, Tensor]) -> Tensor | None:
    """Read few values with one index for each row, as in `x[torch.arange(len(x)), i]`, or else return `None`.

    To see which rows the indices pick, the host would have to wait for the GPU. Instead, each replica reads at all of
    them and keeps what lies in its own rows. The sum of those is then divided as the rows are.
    """
    partition, rows = input.spec.placement.partition, tensors[axis]
    shapes, ranks = [index.shape for index in tensors.values()], range(len(context.shares))
    if not (rows.numel() == partition.size in rows.shape and all(map(partition.count, ranks))):
        return None
    try:
        layout = _ResultAxes.of(input.shape, list(tensors), shapes)
    except ValueError:
        return None
    if not 0 < math.prod(layout.shape) <= _MOST_READ_UNSEEN:
        return None

    is_held = partition.owners() == context.rank
    places = torch.from_numpy(np.where(is_held, np.cumsum(is_held) - 1, -1)).to(input.device, non_blocking=True)
    indices = {at: context.whole(index) for at, index in tensors.items()}
    indices[axis] = own_places = places[indices[axis]]
    values = input.local[_as_index(list(indices), list(indices.values()))]
    axes_after = len(layout.shape) - layout.start - len(layout.index_shape)
    terms = values.masked_fill((own_places < 0)[(..., *[None] * axes_after)], 0)
    total = context.communicator.all_reduce("index", terms.byte() if terms.dtype == torch.bool else terms)
    placement = Placement(len(layout.shape) - axes_after - rows.ndim + rows.shape.index(partition.size), partition)
    return Sharded.around(placement.part(total, context.rank).to(terms.dtype, copy=True), layout.shape, placement)


def _getitem(context: Context, func: Any, input: Tensor, index: Any) -> Any:
    if (parsed := _parse(context, input, index)) is None:
        return NotImplemented
    return _read(context, _viewed(input, parsed), parsed.tensors) if parsed.tensors else NotImplemented


def _viewed(input: Tensor, index: _Index) -> Tensor:
    return input if all(entry == slice(None) for entry in index.basic) else input[index.basic]


view("__getitem__", otherwise=_getitem)(basic_index)


@handler("index_select")
def index_select(context: Context, func: Any, input: Tensor, dim: int, index: Tensor) -> Any:
    if index.ndim != 1 or index.dtype not in _INDEX_DTYPES or not -input.ndim <= dim < input.ndim:
        return NotImplemented
    return _read(context, input, {dim % input.ndim: index}).contiguous()


@handler("__setitem__")
def setitem(context: Context, func: Any, input: Tensor, index: Any, value: Any) -> Any:
    is_number = isinstance(value, int | float | complex)
    if not (is_number or isinstance(value, Tensor)) or not _is_or_becomes_sharded(input, context, value, index):
        return NotImplemented
    if is_number and _is_mask(index) and index.ndim and index.shape == input.shape[: index.ndim]:
        input.masked_fill_(index[(..., *[None] * (input.ndim - index.ndim))], input.new_empty(()).fill_(value))
        return None
    if (parsed := _parse(context, input, index)) is None or not _can_view(context, input, parsed):
        return NotImplemented
    target = _viewed(input, parsed)
    if parsed.tensors:
        return _write(context, target, parsed.tensors, value)
    if is_number:
        target.fill_(value)
    else:
        target.copy_(_without_leading_ones(value, target.ndim))
    return None


def _can_view(context: Context, input: Any, index: _Index) -> bool:
    """Tell whether the view stays sharded. A view of a gathered copy would not pass a write on."""
    if input.spec.placement.axis is None:
        return True
    return basic_index(context.rank, None, input.spec, index.basic) is not None


def _without_leading_ones(value: Tensor, ndim: int) -> Tensor:
    extra = value.shape[: max(value.ndim - ndim, 0)]
    return value[(0,) * len(extra)] if extra and set(extra) == {1} else value


def _write(context: Context, target: Any, tensors: dict[int, Tensor], value: Any, accumulate: bool = False) -> Any:
    if (own := _local_index(context, target, tensors)) is None:
        return NotImplemented
    if isinstance(value, Tensor) and (value.ndim or type(value) is Sharded):
        value = context.part(_without_leading_ones(value, len(own.shape)).expand(own.shape), own.placement)
    if accumulate:
        target.local.index_put_(own.entries, value, accumulate=True)
    else:
        target.local[own.entries] = value
    return None


def _is_or_becomes_sharded(target: Tensor, context: Context, *sources: Any) -> TypeGuard[Sharded]:
    """Shard a replicated target as one of the `sources` is, or as the batch is. Any choice gives the right result."""
    if type(target) is Sharded:
        return True
    partitions = [
        it.spec.placement.partition for it in sources if type(it) is Sharded and it.spec.placement.owner is None
    ]
    fitting = [Placement(axis, it) for it in partitions for axis, size in enumerate(target.shape) if size == it.size]
    rows = context.rows.size
    multiples = sorted(
        (axis for axis, size in enumerate(target.shape) if size and not size % rows),
        key=lambda it: target.shape[it] != rows,
    )
    fitting += [Placement(axis, context.partition_for(target.shape[axis])) for axis in multiples]
    fitting.sort(key=lambda placement: placement.partition != context.rows)
    return bool(fitting) and shard_in_place(context, target, fitting[0])


@handler("index_put", in_place=True)
def index_put(
    context: Context, func: Any, input: Tensor, indices: Any, values: Tensor, accumulate: bool = False
) -> Any:
    if not all(isinstance(index, Tensor) and index.ndim for index in indices):
        return NotImplemented
    target = target_of(func, input)
    if (
        not _is_or_becomes_sharded(target, context, values)
        or (parsed := _parse(context, target, tuple(indices))) is None
    ):
        return NotImplemented
    return NotImplemented if _write(context, target, parsed.tensors, values, accumulate) is NotImplemented else target


@handler("index_add index_copy", in_place=True)
def index_add(
    context: Context, func: Any, input: Tensor, dim: int, index: Tensor, source: Tensor, **options: Any
) -> Any:
    if index.ndim != 1 or source.ndim != input.ndim or not -input.ndim <= dim < input.ndim:
        return NotImplemented
    dim, name = dim % input.ndim, func.__name__.removesuffix("_")
    if source.shape != (*input.shape[:dim], len(index), *input.shape[dim + 1 :]):
        return NotImplemented
    target = target_of(func, input)
    if type(target) is not Sharded and type(source) is Sharded and source.spec.placement.axis in (dim, None):
        index, rows = context.whole(index), Placement(dim, usual_partition(context, target.shape[dim]))
        if not (_are_own_rows(rows, index, source) and shard_in_place(context, target, rows)):
            if name != "index_add":
                return NotImplemented
            return _index_add_by_all_reduce(context, target, dim, index, source, options)
    if not _is_or_becomes_sharded(target, context, source):
        return NotImplemented
    if (own := _local_index(context, target, {dim: index})) is None:
        return NotImplemented
    getattr(target.local, f"{name}_")(dim, own.entries[dim], context.part(source, own.placement), **options)
    context.work.divided += source.numel()
    return target


def _are_own_rows(rows: Placement, index: Tensor, source: Sharded) -> bool:
    """Tell whether each replica's part of `source` goes to rows that it would hold, as an expert's output does."""
    numbers = index.numpy(force=True)
    if numbers.size and not 0 <= numbers.min() <= numbers.max() < rows.partition.size:
        return False
    wanted = Partition.of_owners(rows.partition.owners()[numbers])
    return wanted == source.spec.placement.partition or wanted.runs == ((source.spec.placement.owner, len(numbers)),)


def _index_add_by_all_reduce(
    context: Context, target: Tensor, dim: int, index: Tensor, source: Sharded, options: dict[str, Any]
) -> Any:
    """Add each replica's rows into zeros, as for the sums of a cluster's members, and all-reduce into `target`."""
    if source.spec.placement.axis is None:
        return NotImplemented
    own = torch.zeros_like(target).index_add(
        dim, context.part(index, Placement(0, source.spec.placement.partition)), source.local, **options
    )
    context.work.divided += source.numel()
    return target.add_(context.communicator.all_reduce("index_add", own))


@handler("masked_select")
def masked_select(context: Context, func: Any, input: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool or not input.ndim:
        return NotImplemented
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask]


@handler("masked_scatter")
def masked_scatter(context: Context, func: Any, input: Tensor, mask: Tensor, source: Tensor) -> Any:
    """Fill each replica's masked elements, as a vision-language model does to put image features among its tokens."""
    if type(input) is not Sharded or input.spec.placement.axis != 0 or mask.dtype != torch.bool or not input.numel():
        return NotImplemented
    sizes = zip(mask.shape[::-1], input.shape[::-1], strict=False)
    if mask.ndim > input.ndim or any(size not in (1, own) for size, own in sizes):
        return NotImplemented
    placement, mask = input.spec.placement, mask.expand(input.shape)
    own_mask = context.part(mask, placement)
    counts = Sharded.around(
        own_mask.reshape(len(own_mask), input.numel() // len(input)).sum(1), [len(input)], placement
    )
    lengths = context.communicator.all_gather(counts.local, counts.spec).tolist()
    wanted = Partition.of_runs(zip(placement.partition.owners().tolist(), lengths, strict=True))
    if wanted.size > source.numel():
        return NotImplemented
    own_source = context.part(source.reshape(-1)[: wanted.size], Placement(0, wanted))
    return Sharded.around(func(input.local, own_mask, own_source), input.shape, placement)
