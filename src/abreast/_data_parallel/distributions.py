"""Gathers the replicas' `torch.distributions` objects into one over the whole batch.

They are gathered attribute by attribute, without calling a constructor, so a user's subclass works too. What needs care
is that a distribution may hold a tensor that it only broadcasts over its rows, such as one covariance for them all.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint
from torch.distributions.utils import lazy_property

from .._batch.leaves import is_atom
from .._torch.modules import BATCH_SHAPE, HIDDEN_EVENT_DIMS, REPLICA_FLAG, TRANSFORM_CACHE, transform_state
from .transfers import move

_WAY_OUT = "Return its tensors, and build the distribution from the gathered ones."


class _RowAxis(NamedTuple):
    """Where the rows are in the tensors that one distribution or transform holds."""

    shapes: Sequence[torch.Size]
    """Each replica's batch shape of a distribution, or its shape of what a transform is applied to."""
    axis: int | None
    """The axis of the rows, or `None` in a distribution that has none, such as a prior."""


class DistributionGatherer:
    """Gathers one distribution, and everything in it, onto `device`.

    It leaves each tensor to `concatenate`, which takes the replicas' parts, an axis and the tensor's key path.
    """

    def __init__(self, concatenate: Callable[[Sequence[Tensor], int, str], Tensor], device: torch.device) -> None:
        self._concatenate = concatenate
        self._device = device

    def gather(self, parts: Sequence[Distribution], dim: int, path: str) -> Any:
        """Return the distribution whose samples are those of `parts`, concatenated along `dim`."""
        rank = len(parts[0].batch_shape)
        axis = dim if dim >= 0 else dim + rank + len(parts[0].event_shape)
        return self._distribution(parts, axis if 0 <= axis < rank else None, path)

    def _distribution(self, parts: Sequence[Distribution], axis: int | None, path: str) -> Any:
        shapes = [part.batch_shape for part in parts]
        whole = list(shapes[0])
        for rank, shape in enumerate(shapes):
            if len(shape) != len(whole) or any(size != whole[at] for at, size in enumerate(shape) if at != axis):
                raise RuntimeError(
                    f"{path} has batch shape {tuple(whole)} in replica 0, but {tuple(shape)} in replica {rank}, so it "
                    "cannot be joined. Give it the same shape in every replica, apart from its rows."
                )
        if axis is not None:
            whole[axis] = sum(shape[axis] for shape in shapes)
        states = [vars(part) | {BATCH_SHAPE: torch.Size(whole)} for part in parts]
        return self._rebuild(parts, states, _RowAxis(shapes, axis), path)

    def _rebuild(self, parts: Sequence[Any], states: Sequence[Mapping[str, Any]], rows: _RowAxis, path: str) -> Any:
        cls = type(parts[0])
        whole = object.__new__(cls)
        for name in dict.fromkeys(name for state in states for name in state):
            values = [state[name] for state in states if name in state]
            is_everywhere = len(values) == len(parts)
            if isinstance(getattr(cls, name, None), lazy_property) and not (is_everywhere and _are_tensors(values)):
                continue  # It is computed again when it is asked for.
            if not is_everywhere:
                raise ValueError(f"Only some replicas have set {path}.{name}. Have them all set it, or none.")
            vars(whole)[name] = self._member(values, parts, name, rows, f"{path}.{name}")
        return whole

    def _member(self, values: Sequence[Any], holders: Sequence[Any], name: str, rows: _RowAxis, path: str) -> Any:
        first = values[0]
        if _are_tensors(values):
            return self._tensor(values, holders[0], name, rows, path)
        if all(type(value) is type(first) for value in values):
            if all(value is first or (is_atom(first) and value == first) for value in values):
                return first
            if getattr(first, REPLICA_FLAG, False):  # A part of the model, such as a flow's layer.
                return first
            if isinstance(first, Distribution):
                return self._inner_distribution(values, rows, path)
            if isinstance(first, Transform | Constraint):
                if isinstance(holders[0], Distribution):
                    rows = _RowAxis([holder.batch_shape + holder.event_shape for holder in holders], rows.axis)
                states = list(map(transform_state if isinstance(first, Transform) else vars, values))
                return self._rebuild(values, states, rows, path)
            if name == TRANSFORM_CACHE and not _is_one_sample_each(values, rows):
                return None, None
            if isinstance(first, tuple | list) and all(len(value) == len(first) for value in values):
                columns = enumerate(zip(*values, strict=True))
                items = [self._member(column, holders, "", rows, f"{path}[{index}]") for index, column in columns]
                return getattr(type(first), "_make", type(first))(items)
            if type(first) is dict and all(value.keys() == first.keys() for value in values):
                by_key = {key: [value[key] for value in values] for key in first}
                return {key: self._member(by_key[key], holders, "", rows, f"{path}[{key!r}]") for key in first}
        raise TypeError(f"{path} is of type {type(first).__name__} and differs between the replicas. {_WAY_OUT}")

    def _inner_distribution(self, parts: Sequence[Distribution], rows: _RowAxis, path: str) -> Any:
        if rows.axis is not None and not _have_rows([part.batch_shape for part in parts], rows):
            # The weights of a mixture, for example, may be the same for all rows.
            pairs = zip(parts, rows.shapes, strict=True)
            parts = [part.expand((*shape, *part.batch_shape[len(shape) :])) for part, shape in pairs]
        return self._distribution(parts, rows.axis, path)

    def _tensor(self, parts: Sequence[Tensor], holder: object, name: str, rows: _RowAxis, path: str) -> Tensor:
        axis, first = rows.axis, parts[0]
        event_dims = _event_dims(holder, name)
        if axis is not None and event_dims is not None and (expanded := _expand_to_rows(parts, event_dims, rows)):
            return self._concatenate(expanded, axis, path)
        shapes = [part.shape for part in parts]
        if axis is not None and _have_rows(shapes, rows):
            return self._concatenate(parts, axis, path)
        if all(part.shape == first.shape and part.to(first.device).equal(first) for part in parts[1:]):
            return move(first, self._device)
        if axis is not None and not isinstance(holder, Distribution) and (expanded := _expand_to_rows(parts, 0, rows)):
            return self._concatenate(expanded, axis, path)
        if axis is not None and _have_rows(shapes, _RowAxis([shape[: axis + 1] for shape in rows.shapes], axis)):
            return self._concatenate(parts, axis, path)
        raise RuntimeError(f"{path} differs between the replicas, but has no rows to be joined along. {_WAY_OUT}")


def _are_tensors(values: Sequence[Any]) -> bool:
    return all(isinstance(value, Tensor) for value in values)


def _have_rows(shapes: Sequence[torch.Size], rows: _RowAxis) -> bool:
    axis, pairs = rows.axis, zip(shapes, rows.shapes, strict=True)
    return axis is not None and all(len(shape) >= len(full) and shape[axis] == full[axis] for shape, full in pairs)


def _is_one_sample_each(caches: Sequence[tuple[Any, Any]], rows: _RowAxis) -> bool:
    """Tell whether each replica's transform remembers a single sample, which the replica may have returned too."""
    pairs = zip(caches, rows.shapes, strict=True)
    return all(isinstance(item, Tensor) and item.shape == shape for cache, shape in pairs for item in cache)


def _event_dims(holder: object, name: str) -> int | None:
    """Return how many axes of a distribution's tensor come after its batch axes, if that is known."""
    if not isinstance(holder, Distribution):
        return None
    with suppress(NotImplementedError, KeyError):
        return int(holder.arg_constraints[name].event_dim)
    return HIDDEN_EVENT_DIMS.get(name)


def _expand_to_rows(parts: Sequence[Tensor], event_dims: int, rows: _RowAxis) -> list[Tensor] | None:
    """Return each tensor broadcast over its replica's rows, or `None` if one of them does not broadcast."""
    assert rows.axis is not None
    expanded = []
    for part, shape in zip(parts, rows.shapes, strict=True):
        sizes = [1] * (len(shape) + event_dims - part.ndim) + list(part.shape)
        if sizes[rows.axis] not in (1, shape[rows.axis]):
            return None
        sizes[rows.axis] = shape[rows.axis]
        expanded.append(part if tuple(sizes) == part.shape else part.expand(sizes))
    return expanded
