"""A replicated tensor becomes sharded in place when rows are written into it, so that every reference sees them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._torch.swapping import hidden_from_shape_profiler, swap_tensors
from .._torch.tensors import is_view
from .context import Context
from .placement import Placement
from .tensor import Sharded


def target_of(func: Callable[..., Any], input: Tensor) -> Tensor:
    """Return the tensor that a function is to write to: its input if it works in place, and otherwise a copy."""
    with hidden_from_shape_profiler():
        return input if func.__name__.endswith("_") else input.clone()


def shard_in_place(context: Context, tensor: Tensor, placement: Placement) -> bool:
    """Make a tensor such as `torch.zeros(rows, width)` sharded, and tell whether that was possible.

    A replica edits no replicated tensor but a copy that was made for the call, so nothing else sees its memory.
    """
    if type(tensor) is not Tensor or is_view(tensor):
        return False
    with hidden_from_shape_profiler():
        part = placement.part(tensor, context.rank).clone()
    swap_tensors(tensor, Sharded.around(part, tensor.shape, placement, tensor.stride()))
    return True
