"""A replicated tensor becomes sharded in place when rows are written into it, so that every reference sees them."""

from typing import TYPE_CHECKING

from torch import Tensor

from .._torch.private import is_view, swap_tensors
from .placement import Placement
from .tensor import Sharded

if TYPE_CHECKING:
    from .tracker import Tracker


def shard_in_place(tracker: "Tracker", tensor: Tensor, placement: Placement) -> bool:
    """Make a tensor such as `torch.zeros(rows, width)` sharded, and tell whether that was possible.

    A replica edits no replicated tensor but a copy that was made for the call, so nothing else sees its memory.
    """
    if type(tensor) is not Tensor or is_view(tensor):
        return False
    sharded = Sharded.around(placement.part(tensor, tracker.rank).clone(), tensor.shape, placement, tensor.stride())
    swap_tensors(tensor, sharded)
    return True
