"""In the caller, a `rowwise` function works on the user's very objects, but must be recorded on the replica's tape.

So each tensor that requires grad is swapped with its alias on the tape, for any code that uses it, be it in C++. Where
a profiler that records shapes forbids that, a leaf is given a history that leads to its alias instead.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from .._torch.modes import without_function_modes
from .._torch.swapping import are_operands_held, can_swap, hidden_from_shape_profiler, profiled, swap_contents
from .._torch.tensors import is_view
from .nodes import passing_on
from .segments import Borrowed


def needing_history(tensors: Sequence[Tensor]) -> set[int] | None:
    """Return the `id` of each tensor that is not to be swapped, or `None` if one can be borrowed in neither way."""
    if not tensors:
        return set()
    torch.clear_autocast_cache()  # It holds weak references, which forbid a swap.
    is_profiled, chosen = are_operands_held(), set[int]()
    for tensor in tensors:
        if is_profiled or not can_swap(tensor):
            if tensor.is_leaf and not is_view(tensor):
                chosen.add(id(tensor))
            elif not can_swap(tensor):
                return None
    return chosen


@contextmanager
def as_aliases(pairs: Sequence[tuple[Tensor, Tensor]], with_history: set[int]) -> Iterator[None]:
    """Let the gradient of the first tensor in each pair go to the second."""
    with ExitStack() as stack:
        for tensor, alias in pairs:
            if id(tensor) in with_history:
                stack.callback(_make_leaf, tensor)
                with without_function_modes(), torch.enable_grad():
                    passing_on(alias, tensor.requires_grad_(False))
            else:
                swap_contents(tensor, alias)
                stack.callback(swap_contents, tensor, alias)
        if len(with_history) < len(pairs) and are_operands_held():  # Or they could not be swapped back.
            stack.enter_context(profiled(False))
        yield


@contextmanager
def borrowing(borrowed: Sequence[Borrowed]) -> Iterator[None]:
    """Let the tensors be their aliases during a backward pass, in which a checkpoint may use them again."""
    if not borrowed:
        yield
        return
    distinct = {id(it.tensor): it for it in borrowed}.values()
    # What the forward pass has saved of a tensor with a history is that tensor itself, so it needs one again.
    with_history = {id(it.tensor) for it in borrowed if it.had_history}
    with_history |= needing_history([it.tensor for it in distinct]) or set()
    with torch.enable_grad(), hidden_from_shape_profiler():
        pairs = [(it.tensor, (leaf := it.register.value[0]).view_as(leaf)) for it in distinct]
    with as_aliases(pairs, with_history):
        yield


def _make_leaf(tensor: Tensor) -> None:
    with without_function_modes():
        tensor.detach_().requires_grad_()
