"""`gather` turns the replicas' nested outputs into one output for the whole batch."""

import warnings
from collections.abc import Iterable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.nn.utils.rnn import PackedSequence

from .._batch.leaves import is_atom
from .._batch.tree import flatten, is_branch, is_container, leaf_paths, open_branch, unflatten
from .._errors import users_stack_level
from .._torch.devices import Device
from .checks import checked_device, listed, require_integer
from .distributions import DistributionGatherer
from .transfers import concatenate

_SAME_OUTPUTS = "Have every replica return the same structure."


def gather(outputs: Iterable[Any], target_device: Device | None, dim: int = 0) -> Any:
    """Return the replicas' outputs as one, on `target_device`, with their containers' types.

    Tensors are concatenated along `dim`, and those without axes become a vector. Distributions become one over
    all the rows. Any other value that is the same in every replica is returned once. Numbers that differ become a
    vector too.
    """
    parts = listed("outputs", outputs, "a list with each replica's output")
    require_integer("dim", dim)
    if not parts:
        raise IndexError("gather() needs the output of at least one replica, but got none.")
    return _OutputGatherer(checked_device("target_device", target_device), dim).gather(parts, "output")


def tensors_in(value: object) -> list[Tensor]:
    """Return the tensors in any nesting of containers and distributions."""
    return [leaf for leaf in flatten(value, _holds_outputs)[0] if isinstance(leaf, Tensor)]


def _holds_outputs(value: object) -> bool:
    return is_container(value) or isinstance(value, Distribution | Transform) or _is_like_a_distribution(value)


def _is_like_a_distribution(value: object) -> bool:
    """Tell whether this is a library's own kind of distribution, such as the posterior of a diffusers VAE."""
    return callable(getattr(type(value), "sample", None)) and is_branch(value) and not isinstance(value, Iterable)


class _OutputGatherer:
    """Gathers the outputs of one call. A value that occurs twice in them is gathered once."""

    def __init__(self, device: torch.device, dim: int) -> None:
        self._device = device
        self._dim = dim
        # A `ModelOutput` holds each tensor twice. The parts are kept so that their ids are not used again.
        self._gathered: dict[tuple[int, ...], tuple[Sequence[Any], Any]] = {}

    def gather(self, parts: Sequence[Any], path: str) -> Any:
        key = tuple(map(id, parts))
        if key not in self._gathered:
            self._gathered[key] = parts, self._gather(parts, path)
        return self._gathered[key][1]

    def _gather(self, parts: Sequence[Any], path: str) -> Any:
        first = parts[0]
        for rank, part in enumerate(parts):
            if _kind(part) is not _kind(first):
                kinds = f"{type(first).__name__} in replica 0, but {type(part).__name__} in replica {rank}"
                raise TypeError(f"{path} is of type {kinds}. {_SAME_OUTPUTS}")
        if isinstance(first, Tensor):
            return self._gather_tensors(parts, path)
        if isinstance(first, PackedSequence):
            raise TypeError(f"{path} is a PackedSequence, whose rows are interleaved. Pad it inside forward().")
        if is_container(first):
            return self._gather_containers(parts, path)
        if all(part is first or (is_atom(first) and part == first) for part in parts):
            return first
        if isinstance(first, Distribution):
            return DistributionGatherer(self._gather_along, self._device).gather(parts, self._dim, path)
        if _is_like_a_distribution(first):
            return self._gather_containers(parts, path)
        if isinstance(first, Number):
            exact = torch.float64 if any(isinstance(part, float) for part in parts) else None
            return torch.tensor(parts, dtype=exact, device=self._device)
        if isinstance(first, Iterable) and not isinstance(first, str | bytes | np.ndarray):
            # torch's rule, which classes such as transformers' caches are written to meet.
            rebuild: Any = type(first)
            return rebuild(self.gather([list(part) for part in parts], path))
        raise TypeError(
            f"{path} is of type {type(first).__name__} and differs between the replicas, so it cannot be gathered. "
            "Return tensors, numbers, distributions and containers of them."
        )

    def _gather_along(self, parts: Sequence[Tensor], axis: int, path: str) -> Tensor:
        """Concatenate tensors along `axis`. If that is `dim`, one that is also returned by itself stays one tensor."""
        gatherer = self if self._dim in (axis, axis - parts[0].ndim) else _OutputGatherer(self._device, axis)
        whole: Tensor = gatherer.gather(parts, path)
        return whole

    def _gather_tensors(self, parts: Sequence[Tensor], path: str) -> Tensor:
        if not any(part.ndim for part in parts):
            warnings.warn(
                f"Was asked to gather along dimension {self._dim}, but the replicas returned scalars for {path}. "
                "The result is a vector with one element for each.",
                stacklevel=users_stack_level(),
            )
            return concatenate([part.unsqueeze(0) for part in parts], 0, self._device)
        if (rank := first_mismatch(parts, self._dim)) is not None:
            raise RuntimeError(
                f"{path} has shape {tuple(parts[0].shape)} in replica 0, but {tuple(parts[rank].shape)} in replica "
                f"{rank}, so it cannot be joined along dim {self._dim}. Pad it to the same size in every replica."
            )
        if not -parts[0].ndim <= self._dim < parts[0].ndim:
            raise IndexError(
                f"{path} has shape {tuple(parts[0].shape)}, with no dim {self._dim}. Give it its batch on that axis."
            )
        return concatenate(parts, self._dim, self._device)

    def _gather_containers(self, parts: Sequence[Any], path: str) -> Any:
        opened = list(map(open_branch, parts))
        branch = opened[0][1]
        steps = branch.child_keys
        rows = [dict(zip(other.child_keys, members, strict=True)) for members, other in opened]
        for rank, row in enumerate(rows):
            if odd := row.keys() ^ rows[0].keys():
                step = next(step for step in (*rows[0], *row) if step in odd)
                has, lacks = (rank, 0) if step in row else (0, rank)
                name = path + leaf_paths(opened[has][1], "")[list(rows[has]).index(step)]
                raise ValueError(f"Replica {has} returned {name}, but replica {lacks} did not. {_SAME_OUTPUTS}")
        paths = leaf_paths(branch, path)
        members = [self.gather([row[step] for row in rows], name) for step, name in zip(steps, paths, strict=True)]
        return unflatten(members, branch)


def first_mismatch(parts: Sequence[Tensor], dim: int) -> int | None:
    """Return the index of the first part whose shape differs from `parts[0]`'s other than along `dim`, or `None`."""

    def other_sizes(part: Tensor) -> list[int | None]:
        return [None if dim in (axis, axis - part.ndim) else size for axis, size in enumerate(part.shape)]

    return next((rank for rank, part in enumerate(parts) if other_sizes(part) != other_sizes(parts[0])), None)


def _kind(value: object) -> type:
    return next((kind for kind in (Tensor, Number) if isinstance(value, kind)), type(value))
