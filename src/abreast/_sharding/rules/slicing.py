"""Rules for views of some of a tensor's elements. Along the sharded axis, each replica takes those it holds."""

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..calls import Call
from ..context import Context
from ..placement import Partition, Placement, no_elements
from ..registry import view
from ..tensor import Sharded, Spec
from .reshapes import Step, Viewing, same_on_every_share, spec_of, with_axes


def _is_sharded_axis(input: Spec, dim: int) -> bool:
    return range(len(input.shape))[dim] == input.placement.axis


def basic_index(rank: int, func: Any, input: Spec, index: Any) -> Step | None:
    """Make the step for an index of numbers, slices, `None` and `...`."""
    entries = list(index) if isinstance(index, tuple) else [index]
    if not all(it is None or it is Ellipsis or type(it) is slice or _is_number(it) for it in entries):
        return None
    result = input.meta()[tuple(entries)]
    entries = without_ellipsis(entries, len(input.shape) - sum(it is not None and it is not Ellipsis for it in entries))
    axis, partition = input.placement
    assert axis is not None
    place = [at for at, entry in enumerate(entries) if entry is not None][axis]
    new_axis = sum(not _is_number(entry) for entry in entries[:place])

    if entries[place] == slice(None):
        placement, own = Placement(new_axis, partition), entries[place]
    else:
        owners = partition.owners()
        positions = np.cumsum(owners == rank)[entries[place]] - 1  # Of each chosen index, among this replica's.
        chosen = owners[entries[place]]
        if _is_number(entries[place]):
            placement, own = Placement.on(int(chosen)), int(positions)
        else:
            if not all(_has_even_steps(owners, entries[place], other) for other in set(chosen.tolist())):
                return None
            placement, own = Placement(new_axis, Partition.of_owners(chosen)), _as_slice(positions[chosen == rank])
    spec, local_index = spec_of(result, input, placement), (*entries[:place], own, *entries[place + 1 :])
    is_absent = placement.axis is None and placement.owner != rank
    return Viewing(spec, no_elements) if is_absent else Viewing(spec, operator.getitem, local_index)


def without_ellipsis(entries: Sequence[Any], missing: int) -> list[Any]:
    """Return an index with `missing` full slices in the place of its `...`, or at its end."""
    places = [at for at, entry in enumerate(entries) if entry is Ellipsis]
    if len(places) > 1 or missing < 0:
        raise IndexError
    place = places[0] if places else len(entries)
    return [*entries[:place], *[slice(None)] * missing, *entries[place + 1 :]]


def _is_number(entry: Any) -> bool:
    return isinstance(entry, int | np.integer) and not isinstance(entry, bool)


def _has_even_steps(owners: Any, stretch: slice, rank: int) -> bool:
    if stretch.step in (None, 1):
        return True
    positions = np.cumsum(owners == rank)[stretch][owners[stretch] == rank]
    return len(set(np.diff(positions).tolist())) < 2


def _as_slice(positions: Any) -> slice:
    if not len(positions):
        return slice(0, 0)
    return slice(
        int(positions[0]), int(positions[-1]) + 1, int(positions[1] - positions[0]) if len(positions) > 1 else 1
    )


@view("select")
def select(rank: int, func: Any, input: Spec, dim: int, index: int) -> Step | None:
    return basic_index(rank, func, input, (*[slice(None)] * range(len(input.shape))[dim], index))


@view("narrow")
def narrow(rank: int, func: Any, input: Spec, dim: int, start: int, length: int) -> Step | None:
    func(input.meta(), dim, start, length)  # Unlike a slice, it refuses to reach beyond the end.
    start += input.shape[dim] if start < 0 else 0
    return basic_index(rank, func, input, (*[slice(None)] * range(len(input.shape))[dim], slice(start, start + length)))


@view("split split_with_sizes chunk tensor_split torch._tensor.split")
def split(rank: int, func: Any, input: Spec, sections: Any = None, dim: int = 0, **named: Any) -> Step | None:
    (sections,) = named.values() or [sections]  # Each of these functions has another name for it.
    if not _is_sharded_axis(input, dim):
        return same_on_every_share(rank, func, input, sections, dim)
    results, (axis, partition) = func(input.meta(), sections, dim), input.placement
    sizes, owners = [result.shape[dim] for result in results], partition.owners()
    if sum(sizes) != partition.size:
        return None
    pieces = [Partition.of_owners(owners[end - size : end]) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    specs = [spec_of(result, input, Placement(axis, piece)) for result, piece in zip(results, pieces, strict=True)]
    return Viewing(tuple(specs), torch.split_with_sizes, [piece.count(rank) for piece in pieces], dim)


@view("unbind")
def unbind(rank: int, func: Any, input: Spec, dim: int = 0) -> Step | None:
    if not _is_sharded_axis(input, dim):
        return same_on_every_share(rank, func, input, dim)
    owners = input.placement.partition.owners().tolist()
    specs = {owner: spec_of(input.meta().select(dim, 0), input, Placement.on(owner)) for owner in set(owners)}

    def step(context: Context, call: Call) -> tuple[Tensor, ...]:
        local = call.tensors[0].local  # type: ignore[attr-defined]
        own, nothing = iter(local.unbind(dim)), no_elements(local)
        return tuple([Sharded.of(next(own) if owner == rank else nothing.view(0), specs[owner]) for owner in owners])

    return step


@view("unfold")
def unfold(rank: int, func: Any, input: Spec, dimension: int, size: int, step: int) -> Step | None:
    if _is_sharded_axis(input, dimension):
        return None
    return same_on_every_share(rank, func, input, dimension, size, step)


@view("diagonal")
def diagonal(rank: int, func: Any, input: Spec, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Step | None:
    axis, dims = input.placement.axis, [range(len(input.shape))[dim] for dim in (dim1, dim2)]
    if axis is None or axis in dims:
        return None
    return with_axes(func, input, [axis - sum(dim < axis for dim in dims)], (offset, dim1, dim2), {})
