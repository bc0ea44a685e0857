"""A replica passes `forward` its own copy of the arguments, and finds out what `forward` has done to them."""

from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._batch.arguments import ReplicaArguments
from .._batch.entries import changes_between, entries_of, reset_entries, update_entries
from .._batch.tree import flatten, unflatten
from .._sharding.provenance import content_hash, edits_argument
from .._sharding.tensor import Sharded, local_of
from .._torch.private import versions


class OwnArguments:
    """These are the arguments that a replica passes to `forward`, with the records that show an edit."""

    def __init__(self, share: ReplicaArguments) -> None:
        self._share = share
        self._leaves, self.inputs = own_copies(share.leaves, share.inputs)
        for index in share.on_host:
            self._leaves[index] = self._leaves[index].cpu()
        for index, placement in share.sharded:
            self._leaves[index] = placement.wrap(self._leaves[index])
        met: list[Any] = []
        self._value = unflatten(self._leaves, share.tree_spec, met)
        self.args, self.kwargs, self.state = self._value
        self.containers = [met[number] for number in share.containers]
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self._editable = {name: value for name, value in self.state.items() if isinstance(value, Tensor)}
        self.fixed = [x for x in self.tensors if all(x is not value for value in self._editable.values())]
        """The tensors that `forward` must not edit in place: all but those that are a slot's value."""
        self._versions = _versions(self.fixed), _versions(self._editable.values())
        self._entries = {at: it for at, it in enumerate(map(entries_of, self.containers)) if it is not None}

    def returned(self, results: Sequence[Any]) -> dict[int, int]:
        """Return the results that are arguments as they were given, each with its index among the share's leaves."""
        fixed, inputs = set(map(id, self.fixed)), set(self._share.inputs)
        given = {
            id(it): at
            for at, it in enumerate(self._leaves)
            if id(it) in fixed and local_of(it).requires_grad == (at in inputs)
        }
        return {index: given[id(result)] for index, result in enumerate(results) if id(result) in given}

    def edited_state(self) -> dict[str, Tensor]:
        """Return the slots' tensors that have been edited in place, also through `.data`, which counts no version."""
        given, now = dict(zip(map(id, self._leaves), self._share.leaves, strict=True)), self._editable.items()
        versions_ = zip(_versions(self._editable.values()), self._versions[1], strict=True)
        return {
            name: tensor
            for (name, tensor), (after, before) in zip(now, versions_, strict=True)
            if after != before or type(tensor) is Sharded or _state_of(tensor) != _state_of(given[id(tensor)])
        }

    def take_edits(self) -> dict[int, dict[Any, Any]]:
        """Return the entries that `forward` has set or removed. Any other edit raises `CannotSplit`."""
        edits = {}
        for number, before in self._entries.items():
            if changed := changes_between(before, entries_of(self.containers[number]) or {}):
                edits[number] = changed
                reset_entries(self.containers[number], before)
        leaves, tree_spec = flatten(self._value)
        arrays = [(a, b) for a, b in zip(self._leaves, self._share.leaves, strict=True) if isinstance(a, np.ndarray)]
        if (
            tree_spec != self._share.tree_spec
            or not all(map(is_, leaves, self._leaves))
            or _versions(self.fixed) != self._versions[0]
            or any(ours.tobytes() != given.tobytes() for ours, given in arrays)
        ):
            raise edits_argument()
        for number, changed in edits.items():  # A checkpointed layer may read them again in the backward pass.
            update_entries(self.containers[number], changed)
        return edits


def _versions(tensors: Iterable[Tensor]) -> list[int]:
    return versions(list(map(local_of, tensors)))


def _state_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, content_hash(tensor)


def own_copies(values: Sequence[Any], differentiable: Sequence[int | None]) -> tuple[list[Any], list[Tensor]]:
    """Return copies of values that are the user's or lie in reused memory, and the leaves to differentiate for."""
    values = list(values)
    with torch.inference_mode(False):  # Turns grad mode on, and gives the copies version counters.
        inputs = [
            (torch.empty(0, device="cpu") if i is None else values[i].detach()).requires_grad_() for i in differentiable
        ]
        for index, leaf in zip(differentiable, inputs, strict=True):
            if index is not None:
                values[index] = leaf
        return [_copy(value) for value in values], inputs


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value.copy("K") if isinstance(value, np.ndarray) else value
