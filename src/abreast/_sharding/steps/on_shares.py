"""Most functions run on each replica's own share, as far as their labels allow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._errors import tolerating
from ..._torch.storage import dense_strides
from ..calls import Call, map_result, refilled, tensors_in
from ..context import Context
from ..dropout import with_own_masks
from ..functions import Traits
from ..placement import Partition, Placement, in_layout, is_in_layout
from ..registry import Label, Labels
from ..shortcuts import Shortcut
from ..tensor import Sharded, Spec, local_of
from ..work import operations
from .dry_runs import circumstances, dry_run, links_all_operands, without_computing, zeros_for

TORCHS_ERRORS = (RuntimeError, IndexError, ValueError)


class _Example(NamedTuple):
    """An example describes what a function returns for two rows of zeros."""

    result: Any
    """The result, with meta tensors."""
    is_input: bool
    """Whether the function returned its first operand itself."""
    device: torch.device
    """The results' device."""


class OnShares:
    """A step that brings each operand into its chosen placement, calls the function, and wraps the results."""

    def __init__(
        self,
        traits: Traits,
        labels: Labels,
        label: Label,
        partition: Partition,
        placements: list[Placement | None],
        context: Context,
    ) -> None:
        self._traits = traits
        self._exchanges = labels.instead is not None
        self._instead = with_own_masks if labels.draws else labels.instead
        self._takes_empty = labels.takes_empty
        self._label = label
        self._result_axes = labels.result_axes.get(label) if labels.result_axes and isinstance(label, int) else None
        self._partition = partition
        self.placements = placements
        self._count = partition.count(context.rank)
        self._computes = self._count > 0 or traits.edits or isinstance(label, str) or self._exchanges
        # The strides of fewer than two rows do not show where the axis of the rows lies in memory.
        self._fewest = min(map(partition.count, range(len(context.shares))))
        self._strides_tell = self._fewest > 1
        self._are_all_busy = all(map(partition.count, context.ranks))
        self.is_local = False
        """Whether every replica that is given rows has found a shortcut, in which it does not need the others."""
        self._specs: dict[Any, Spec] = {}
        self._examples: dict[Any, _Example | None] = {}
        self._can_be_empty: dict[Any, bool] = {}
        self._operations: int | None = None
        self.shortcut: Shortcut | None = None
        self.likely_rows: int | None = None
        """If a layer's input arrives sharded on an axis that does not suit it, the size of the axis that does."""

    def __call__(self, context: Context, call: Call) -> Any:
        context.has_idle_replicas |= not self._fewest
        parts = []
        for tensor, placement in zip(call.tensors, self.placements, strict=True):
            if placement is None:
                parts.append(context.whole(tensor) if type(tensor) is Sharded else tensor)
            else:
                parts.append(context.part(tensor, placement))
        if not self._computes:
            local = self._without_rows(call, parts)
        elif self._instead is not None:
            args, kwargs = call.arguments(parts)
            local = self._instead(context, call.func, *args, **kwargs)
        else:
            local = call.on(parts)
        if isinstance(self._label, str):
            result = context.communicator.all_reduce("sum", local)
        elif type(local) is Tensor:
            result = self._wrap(call, parts, local, 0)
        else:
            positions = iter(range(len(tensors_in(local))))
            result = map_result(lambda tensor: self._wrap(call, parts, tensor, next(positions)), local)
        if self._operations is None:
            self._operations = operations(self._traits.name, call, result)
            self.shortcut = self._shortcut_for(call, parts, local, self._operations)
        context.work.divided += self._operations
        return result

    def _shortcut_for(self, call: Call, parts: list[Tensor], local: Any, operations: int) -> Shortcut | None:
        in_place = self.placements == [it.spec.placement if type(it) is Sharded else None for it in call.tensors]
        is_edit = self._traits.edits and local is parts[0]
        if not (in_place and type(local) is Tensor) or isinstance(self._label, str):
            return None
        if not is_edit and any(local is part for part in parts):
            return None
        self.is_local = self._are_all_busy and not self._exchanges
        if not self._count:
            return None
        if is_edit:
            return Shortcut(None, operations=operations, instead=self._instead)

        def wrap(call: Call, local: Tensor) -> Tensor:
            return self._wrap(call, list(map(local_of, call.tensors)), local, 0)

        spec = self._spec_of(call, parts, local, 0)
        strides = local.stride() if is_in_layout(local, spec.strides) else None
        return Shortcut(spec, None, operations, strides, wrap, self._instead, self._exchanges)

    def _wrap(self, call: Call, parts: list[Tensor], local: Tensor, position: int) -> Tensor:
        for part, tensor in zip(parts, call.tensors, strict=True):
            if local is part:  # The function has edited its argument, or has had nothing to do.
                return tensor
        key = position, local.dtype, local.device, local.shape, local.stride()
        if (spec := self._specs.get(key)) is None:
            spec = self._specs[key] = self._spec_of(call, parts, local, position)
        return Sharded.of(in_layout(local, spec.strides), spec)  # It may have gaps, as that of flash attention can.

    def _axis(self, result: Tensor, position: int) -> int:
        assert isinstance(self._label, int)
        return (self._label if self._result_axes is None else self._result_axes[position]) % result.ndim

    def _spec_of(self, call: Call, parts: list[Tensor], local: Tensor, position: int) -> Spec:
        axis = self._axis(local, position)
        assert local.shape[axis] == self._count, f"The rule for {self._traits.name} is wrong."
        shape = (*local.shape[:axis], self._partition.size, *local.shape[axis + 1 :])
        like = local.stride() if self._strides_tell else (0,) * local.ndim
        if not self._strides_tell:
            like = tensors_in(example.result)[position].stride() if (example := self._example(call, parts)) else like
        return Spec.of(shape, dense_strides(shape, like), local, Placement(axis, self._partition))

    def _example(self, call: Call, parts: Sequence[Tensor]) -> _Example | None:
        """Return what the function gives for two rows of zeros, if anything. That is the same in every replica."""
        if (key := circumstances(call)) in self._examples:
            return self._examples[key]
        operands, example = [], None
        for tensor, part, placement in zip(call.tensors, parts, self.placements, strict=True):
            if placement is not None:
                rows = Placement(placement.axis, Partition.of_shares([min(self._partition.size, 2)]))
                part = zeros_for(tensor, rows.local_shape(tensor.shape, 0), tensor.device)
            operands.append(part)
        with tolerating(*TORCHS_ERRORS):
            result = dry_run(call, operands)
            device = next((it.device for it in tensors_in(result)), call.device)
            example = _Example(map_result(_description, result), result is operands[0], device)
        self._examples[key] = example
        return example

    def _without_rows(self, call: Call, parts: list[Tensor]) -> Any:
        """Return the results for an empty share. Some functions refuse one, and some hand it back as it is."""
        if (example := self._example(call, parts)) is None or example.is_input:
            return call.on(parts)
        results = tensors_in(example.result)
        shapes = [
            (*it.shape[: (axis := self._axis(it, position))], 0, *it.shape[axis + 1 :])
            for position, it in enumerate(results)
        ]
        with tolerating(*TORCHS_ERRORS):  # The function itself is best, since it saves what it does in other replicas.
            if (key := circumstances(call)) not in self._can_be_empty:
                has_graph = any(it.requires_grad for it in results)
                self._can_be_empty[key] = self._takes_empty and (not has_graph or links_all_operands(call, parts))
            result = call.on(parts) if self._can_be_empty[key] else None
            if result is not parts[0] and [it.shape for it in tensors_in(result)] == shapes:
                return result
        return refilled(example.result, iter(without_computing(parts, results, shapes, example.device)))


def _description(tensor: Tensor) -> Tensor:
    described = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return described.requires_grad_(tensor.requires_grad)
