"""These functions convert between autograd's gradients in a replica and those that the user's code must see.

Autograd has a share's gradient for a sharded tensor, and a partial one for a replicated tensor. A hook or a custom
function's `backward` need not be linear, and may combine rows, so it is given the plain model's gradient.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .placement import Placement, partial_weights
from .tensor import Sharded, local_of, tracking_by

if TYPE_CHECKING:
    from .tracker import Tracker


class GradientSpec(NamedTuple):
    """A gradient spec describes a tensor's gradient. Unlike the tensor, it holds no memory."""

    shape: torch.Size
    local_shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    placement: Placement | None

    @classmethod
    def of(cls, tensor: Tensor) -> "GradientSpec":
        placement = tensor.spec.placement if type(tensor) is Sharded else None
        return cls(tensor.shape, local_of(tensor).shape, tensor.dtype, tensor.device, placement)

    def zeros(self) -> Tensor:
        return torch.zeros(self.local_shape, dtype=self.dtype, device=self.device)


def as_totals(tracker: "Tracker", specs: Sequence[GradientSpec | None], own: Sequence[Any]) -> list[Tensor | None]:
    """Return the plain model's gradients, given this replica's. One is `None` only if it is so in every replica."""
    communicator, present = tracker.communicator, np.array([gradient is not None for gradient in own])
    if tracker.has_idle_replicas:
        present = communicator.all_reduce_array(communicator.next_tag("which gradients"), present) > 0
    totals: list[Tensor | None] = []
    for spec, gradient, is_present in zip(specs, own, present, strict=True):
        if spec is None or not is_present:
            totals.append(None)
            continue
        gradient = spec.zeros() if gradient is None else gradient
        if spec.placement is None:
            totals.append(communicator.all_reduce("gradient", gradient))
        else:
            totals.append(Sharded.around(gradient.to_dense(), spec.shape, spec.placement))
    return totals


def as_local(tracker: "Tracker", spec: GradientSpec, total: Tensor | None) -> Tensor | None:
    """Return what autograd must be given in this replica, for a tensor whose gradient in the plain model is `total`."""
    if total is None:
        return None
    with tracking_by(tracker):
        tracker.note_effect(tracker.provenance.known(total) or 0)
        if total.shape != spec.shape:  # Autograd sums a gradient over the axes along which its tensor was broadcast.
            total = total.sum_to_size(spec.shape)
        if spec.placement is not None:
            return tracker.part(total, spec.placement).reshape(spec.local_shape)
        if type(total) is not Sharded:
            return total * partial_weights(len(tracker.shares))[tracker.rank]
        placement, among_zeros = total.spec.placement, total.local.new_zeros(total.shape)
        placement.put(among_zeros, tracker.rank, total.local)
        return among_zeros


@contextmanager
def in_backward(tracker: "Tracker", gradients: Sequence[Tensor | None]) -> Iterator[None]:
    """Track the user's code within a backward pass, which is given `gradients`."""
    for position, gradient in enumerate(gradients):
        if gradient is not None:
            tracker.provenance.record(gradient, hash((position, -3)))
    with tracker.following():
        yield
