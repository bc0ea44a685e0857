"""With `verify=False`, this module gathers the replicas' values for one output into the whole batch's value."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import packed
from .arguments import is_plain_list
from .placements import Partial, Shard, TensorPlacement
from .tree import flatten, unflatten


class Misfit(Exception):
    """The replicas' values cannot be gathered in the way that was asked for."""


class Parts(NamedTuple):
    """This holds the replicas' values for one output, and whatever else gathering them may need."""

    values: Sequence[Any]
    shares: Sequence[int]
    before: Any = None
    """If `forward` writes this value, the one that was there before."""
    packed_inputs: Sequence[PackedSequence] = ()
    drew: bool = False
    """True if the replicas drew random numbers."""


class GatheredTensor(NamedTuple):
    """This pairs a tensor of the whole batch with the replicas' tensors from which it was gathered."""

    whole: Tensor
    placement: TensorPlacement
    parts: Sequence[Tensor | None]


Kind = Literal["concatenate", "items", "packed", "same", "mean", "sum", "increment"]


class Gather(NamedTuple):
    """A `Gather` is one way to combine the replicas' values.

    The kind "increment" adds up what each replica has added to the value from before the call.
    """

    kind: Kind
    axis: int = 0

    def __call__(self, parts: Parts) -> tuple[Any, list[GatheredTensor]]:
        """Return the whole batch's value, in memory of its own, and the tensors in it that were gathered."""
        values = parts.values
        first = values[0]
        if all(map(_is_number, values)):
            return self._gather_numbers(parts), []
        if any(type(value) is not type(first) for value in values):
            raise Misfit
        if isinstance(first, Tensor):
            gathered = self._gather_tensors(parts)
            return gathered.whole, [gathered]
        if self.kind == "items" and is_plain_list(first):
            return _gather_items(parts)
        if self.kind == "packed" and isinstance(first, PackedSequence):
            return _gather_packed(parts)
        if isinstance(first, np.ndarray):
            return self._gather_arrays(parts), []
        if self.kind == "same" and not isinstance(first, tuple | list) and all(value == first for value in values):
            return first, []
        raise Misfit

    def _gather_tensors(self, parts: Parts) -> GatheredTensor:
        values, shares = parts.values, parts.shares
        is_sharded = self.kind == "concatenate"
        shapes = [list(value.shape) for value in values]
        if self.kind in ("items", "packed") or (is_sharded and any(len(shape) <= self.axis for shape in shapes)):
            raise Misfit
        sizes = [shape.pop(self.axis) for shape in shapes] if is_sharded else []
        if any(value.dtype != values[0].dtype for value in values) or shapes.count(shapes[0]) < len(shapes):
            raise Misfit

        placement: TensorPlacement
        if self.kind == "concatenate":
            placement = Shard(self.axis, tuple(sizes))
        else:
            # Equal values count as their own mean: the replicas' gradients for them then add up to one whole.
            placement = Partial.mean(shares) if self.kind in ("same", "mean") else Partial.sum(shares)

        whole: Tensor | None
        if self.kind == "same" and all(map(_identical, values, values[1:])):
            whole = values[0].clone()
        elif self.kind == "same" and not (parts.drew and values[0].is_floating_point() and not values[0].ndim):
            raise Misfit  # But for a term like a sampled weight's KL, each replica's is as good as any.
        elif self.kind == "increment":
            if not _is_comparable(parts.before, values[0]):
                raise Misfit
            whole = sum((value - parts.before for value in values[1:]), values[0].clone()).detach()
        else:
            whole = placement.gather(values)
        assert whole is not None
        return GatheredTensor(whole, placement, values)

    def _gather_numbers(self, parts: Parts) -> Any:
        values, shares, first = parts.values, parts.shares, parts.values[0]
        if self.kind == "same" and all(value == first or (value != value and first != first) for value in values):
            return first
        if self.kind == "sum":
            return sum(values)
        if self.kind == "mean":
            return sum(value * share for value, share in zip(values, shares, strict=True)) / sum(shares)
        if self.kind == "increment" and _is_number(parts.before):
            return sum((value - parts.before for value in values[1:]), first)
        raise Misfit

    def _gather_arrays(self, parts: Parts) -> Any:
        arrays = parts.values
        if arrays[0].dtype.kind in "biufc":
            before = torch.tensor(parts.before, device="cpu") if isinstance(parts.before, np.ndarray) else parts.before
            tensors = [torch.from_numpy(array.copy()) for array in arrays]
            return self._gather_tensors(parts._replace(values=tensors, before=before)).whole.numpy()
        if self.kind == "same" and all(np.array_equal(array, arrays[0]) for array in arrays):
            return arrays[0].copy()
        if self.kind == "concatenate" and len({array.shape[1:] for array in arrays}) == 1 and not self.axis:
            return np.concatenate(arrays)
        raise Misfit


def _gather_items(parts: Parts) -> tuple[Any, list[GatheredTensor]]:
    placement, lists, gathered_tensors = Partial.sum(parts.shares), [], []
    for rank, items in enumerate(parts.values):
        leaves, tree_spec = flatten(items)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                leaves[index] = leaf.clone()
                gathered_tensors.append(
                    GatheredTensor(
                        leaves[index], placement, [leaf if at == rank else None for at in range(len(placement.weights))]
                    )
                )
        lists.append(unflatten(leaves, tree_spec))
    return type(lists[0])(chain.from_iterable(lists)), gathered_tensors


def _gather_packed(parts: Parts) -> tuple[Any, list[GatheredTensor]]:
    data = [value.data for value in parts.values]
    if len({(tensor.dtype, tensor.shape[1:]) for tensor in data}) > 1:
        raise Misfit
    if (gathered := packed.gather(parts.values, parts.packed_inputs)) is None:
        raise Misfit
    return gathered[0], [GatheredTensor(gathered[0].data, gathered[1], data)]


def guess_gather(parts: Parts, axis: int) -> Gather:
    """Return the likeliest way to gather these parts. `axis` is the row axis of the first argument."""
    values, first = parts.values, parts.values[0]
    if isinstance(first, tuple | list):
        return Gather("packed" if isinstance(first, PackedSequence) else "items")
    if isinstance(first, Tensor | np.ndarray):
        for at in sorted(range(first.ndim), key=lambda at: at != axis):
            if [value.shape[at : at + 1] for value in values] == [(share,) for share in parts.shares]:
                return Gather("concatenate", at)
    elif list(values) == list(parts.shares):
        return Gather("sum")
    try:
        Gather("same")(parts)
    except Misfit:
        if getattr(first, "ndim", 0):
            return Gather("concatenate")
        return Gather("mean" if _is_inexact(first) else "sum" if parts.before is None else "increment")
    return Gather("same")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def _is_inexact(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return value.dtype.kind in "fc" if isinstance(value, np.ndarray) else isinstance(value, float | np.floating)


def _is_summable(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dtype.is_signed
    return value.dtype.kind in "ifc" if isinstance(value, np.ndarray) else _is_number(value)


def _is_comparable(before: Any, value: Any) -> bool:
    """Tell whether `value` could be `before` plus something."""
    if not (_is_summable(before) and _is_summable(value)):
        return False
    return _is_number(before) or (type(before) is type(value) and before.shape == value.shape)


def _identical(first: Tensor, second: Tensor) -> bool:
    return first.equal(second) or bool(((first == second) | (first.isnan() & second.isnan())).all())
