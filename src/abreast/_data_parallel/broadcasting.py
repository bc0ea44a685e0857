"""Copies tensors to several devices, so that the copies' gradients add up in the originals'."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .._torch.autograd import spare_hooks_from_none
from . import buckets, transfers


def broadcast(tensors: Sequence[Tensor], devices: Sequence[torch.device], tracked: bool) -> list[list[Tensor]]:
    """Return a list of aliases of `tensors`, which are on one device, and then a list of copies for each of `devices`.

    If `tracked`, one autograd node sums the gradients, always in the same order. Otherwise no result requires grad.
    """
    learned = [tensor for tensor in tensors if tracked and tensor.requires_grad]
    fixed = [tensor for tensor in tensors if not (tracked and tensor.requires_grad)]
    in_graph = iter(_Broadcast.apply(devices, *learned) if learned else ())  # type: ignore[no-untyped-call]
    return [
        [next(in_graph if tracked and tensor.requires_grad else others) for tensor in tensors]
        for others in map(iter, _aliases_and_copies(fixed, devices))
    ]


def _aliases_and_copies(tensors: Sequence[Tensor], devices: Sequence[torch.device]) -> list[list[Tensor]]:
    # A detached alias shares the original's version counter, so autograd objects to the edits that it would in the
    # plain model. The tensor itself would come out of an autograd function as a view, which may not be edited at all.
    aliases = [tensor.detach() for tensor in tensors]
    return [aliases, *buckets.copies(aliases, devices)]


class _Broadcast(torch.autograd.Function):
    """An autograd node that hands out aliases and copies, and sums their gradients on the originals' device."""

    @staticmethod
    def forward(ctx: Any, devices: Sequence[torch.device], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.device, ctx.tensors = tensors[0].device, tensors
        return tuple(chain.from_iterable(_aliases_and_copies(tensors, devices)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.tensors)
        sums: list[Tensor | None] = [None] * count
        complete: dict[int, list[Tensor]] = {}
        for index, tensor in enumerate(ctx.tensors):
            parts = [part for part in gradients[index::count] if part is not None]
            if not parts:
                spare_hooks_from_none(tensor)
            elif len(parts) * count == len(gradients) > count and not torch.is_grad_enabled():
                complete[index] = parts
            else:
                sums[index] = transfers.add_up(parts, ctx.device)
        if complete:
            rows = list(zip(*complete.values(), strict=True))
            for index, total in zip(complete, buckets.totals(rows, ctx.device), strict=True):
                sums[index] = total
        return None, *sums
