"""A replicated tensor becomes sharded in place when rows are written into it, so that every reference sees them."""

from typing import TYPE_CHECKING

from torch import Tensor

from .._torch.private import has_one_owner, swap_tensors, tensors_using
from .placement import Placement, dense_strides
from .tensor import Sharded

if TYPE_CHECKING:
    from .tracker import Tracker


def shard_in_place(tracker: "Tracker", tensor: Tensor, placement: Placement) -> bool:
    """Make a tensor such as `torch.zeros(rows, width)` sharded, and tell whether that was possible.

    It is impossible if anything else could see the tensor's memory: a view, autograd, the model or the user.
    """
    if not (
        type(tensor) is Tensor
        and tracker.provenance.is_temporary(tensor)
        and has_one_owner(tensor)
        and tensors_using(tensor.untyped_storage()) == 1
        and tensor.stride() == dense_strides(tensor.shape, tensor.stride())
        and not (tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad))
    ):
        return False
    fingerprint = tracker.fingerprint_of(tensor)
    sharded = Sharded.around(placement.part(tensor, tracker.rank).clone(), tensor.shape, placement, tensor.stride())
    swap_tensors(tensor, sharded)
    tracker.provenance.record(tensor, fingerprint)
    return True
