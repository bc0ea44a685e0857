"""Joining the replicas' `torch.distributions` objects into one over the whole batch.

They are joined attribute by attribute, without calling a constructor, so a user's subclass works too. What needs care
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
from .._torch.private import BATCH_SHAPE, HIDDEN_EVENT_DIMS, REPLICA_FLAG, TRANSFORM_CACHE, transform_state
from .transfers import move

_WAY_OUT = "Return its tensors, and build the distribution from the gathered ones."


class _Frame(NamedTuple):
    """Says where the rows are in the tensors that one distribution or transform holds."""

    shapes: Sequence[torch.Size]
    """For each replica, a distribution's batch shape, or the shape of what a transform is applied to."""
    axis: int | None
    """It is `None` in a distribution that has no rows, such as a prior."""


class DistributionJoiner:
    """Joins one distribution and everything in it. `concatenate` joins tensors along an axis, onto `device`."""

    def __init__(self, concatenate: Callable[[Sequence[Tensor], int, str], Tensor], device: torch.device) -> None:
        self._concatenate = concatenate
        self._device = device

    def join(self, parts: Sequence[Distribution], dim: int, path: str) -> Any:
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
        return self._rebuild(parts, states, _Frame(shapes, axis), path)

    def _rebuild(self, parts: Sequence[Any], states: Sequence[Mapping[str, Any]], frame: _Frame, path: str) -> Any:
        cls = type(parts[0])
        joined = object.__new__(cls)
        for name in dict.fromkeys(name for state in states for name in state):
            values = [state[name] for state in states if name in state]
            is_everywhere = len(values) == len(parts)
            if isinstance(getattr(cls, name, None), lazy_property) and not (is_everywhere and _are_tensors(values)):
                continue  # It is computed again when it is asked for.
            if not is_everywhere:
                raise ValueError(f"Only some replicas have set {path}.{name}. Have them all set it, or none.")
            vars(joined)[name] = self._member(values, parts, name, frame, f"{path}.{name}")
        return joined

    def _member(self, values: Sequence[Any], holders: Sequence[Any], name: str, frame: _Frame, path: str) -> Any:
        first = values[0]
        if _are_tensors(values):
            return self._tensor(values, holders[0], name, frame, path)
        if all(type(value) is type(first) for value in values):
            if all(value is first or (is_atom(first) and value == first) for value in values):
                return first
            if getattr(first, REPLICA_FLAG, False):  # A part of the model, such as a flow's layer.
                return first
            if isinstance(first, Distribution):
                return self._inner_distribution(values, frame, path)
            if isinstance(first, Transform | Constraint):
                if isinstance(holders[0], Distribution):
                    frame = _Frame([holder.batch_shape + holder.event_shape for holder in holders], frame.axis)
                states = list(map(transform_state if isinstance(first, Transform) else vars, values))
                return self._rebuild(values, states, frame, path)
            if name == TRANSFORM_CACHE and not _is_one_sample_each(values, frame):
                return None, None
            if isinstance(first, tuple | list) and all(len(value) == len(first) for value in values):
                columns = enumerate(zip(*values, strict=True))
                items = [self._member(column, holders, "", frame, f"{path}[{index}]") for index, column in columns]
                return getattr(type(first), "_make", type(first))(items)
            if type(first) is dict and all(value.keys() == first.keys() for value in values):
                by_key = {key: [value[key] for value in values] for key in first}
                return {key: self._member(by_key[key], holders, "", frame, f"{path}[{key!r}]") for key in first}
        raise TypeError(f"{path} is of type {type(first).__name__} and differs between the replicas. {_WAY_OUT}")

    def _inner_distribution(self, parts: Sequence[Distribution], frame: _Frame, path: str) -> Any:
        if frame.axis is not None and not _have_rows([part.batch_shape for part in parts], frame):
            # The weights of a mixture, for example, may be the same for all rows.
            pairs = zip(parts, frame.shapes, strict=True)
            parts = [part.expand((*shape, *part.batch_shape[len(shape) :])) for part, shape in pairs]
        return self._distribution(parts, frame.axis, path)

    def _tensor(self, parts: Sequence[Tensor], holder: object, name: str, frame: _Frame, path: str) -> Tensor:
        axis, first = frame.axis, parts[0]
        event_dims = _event_dims(holder, name)
        if axis is not None and event_dims is not None and (spread := _spread(parts, event_dims, frame)):
            return self._concatenate(spread, axis, path)
        shapes = [part.shape for part in parts]
        if axis is not None and _have_rows(shapes, frame):
            return self._concatenate(parts, axis, path)
        if all(part.shape == first.shape and part.to(first.device).equal(first) for part in parts[1:]):
            return move(first, self._device)
        if axis is not None and not isinstance(holder, Distribution) and (spread := _spread(parts, 0, frame)):
            return self._concatenate(spread, axis, path)
        if axis is not None and _have_rows(shapes, _Frame([shape[: axis + 1] for shape in frame.shapes], axis)):
            return self._concatenate(parts, axis, path)
        raise RuntimeError(f"{path} differs between the replicas, but has no rows to be joined along. {_WAY_OUT}")


def _are_tensors(values: Sequence[Any]) -> bool:
    return all(isinstance(value, Tensor) for value in values)


def _have_rows(shapes: Sequence[torch.Size], frame: _Frame) -> bool:
    axis, pairs = frame.axis, zip(shapes, frame.shapes, strict=True)
    return axis is not None and all(len(shape) >= len(full) and shape[axis] == full[axis] for shape, full in pairs)


def _is_one_sample_each(caches: Sequence[tuple[Any, Any]], frame: _Frame) -> bool:
    """Return whether each replica's transform remembers a single sample, which the replica may have returned too."""
    pairs = zip(caches, frame.shapes, strict=True)
    return all(isinstance(item, Tensor) and item.shape == shape for cache, shape in pairs for item in cache)


def _event_dims(holder: object, name: str) -> int | None:
    """Return how many axes of a distribution's tensor come after its batch axes, if that is known."""
    if not isinstance(holder, Distribution):
        return None
    with suppress(NotImplementedError, KeyError):
        return int(holder.arg_constraints[name].event_dim)
    return HIDDEN_EVENT_DIMS.get(name)


def _spread(parts: Sequence[Tensor], event_dims: int, frame: _Frame) -> list[Tensor] | None:
    """Return each tensor broadcast over its replica's rows, or `None` if one of them does not broadcast."""
    assert frame.axis is not None
    spread = []
    for part, shape in zip(parts, frame.shapes, strict=True):
        sizes = [1] * (len(shape) + event_dims - part.ndim) + list(part.shape)
        if sizes[frame.axis] not in (1, shape[frame.axis]):
            return None
        sizes[frame.axis] = shape[frame.axis]
        spread.append(part if tuple(sizes) == part.shape else part.expand(sizes))
    return spread
