"""In the caller, a `rowwise` function works on the user's very objects, but must be recorded on the replica's tape."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor

from .._torch.swapping import are_operands_held, profiled, swap_contents
from .team import Register


@contextmanager
def swapped(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Let each of the user's tensors be its alias on the tape, for any code that uses it, be it in C++."""
    with ExitStack() as stack:
        if pairs:
            torch.clear_autocast_cache()  # It holds weak references, which forbid a swap.
        for pair in pairs:
            swap_contents(*pair)
            stack.callback(swap_contents, *pair)
        yield


@contextmanager
def borrowing(borrowed: Sequence[tuple[Tensor, Register]]) -> Iterator[None]:
    """Let the tensors be their aliases during a backward pass, in which a checkpoint may use them again."""
    distinct = {id(tensor): (tensor, register.value[0]) for tensor, register in borrowed}.values()
    with profiled(False) if distinct and are_operands_held() else nullcontext():
        with torch.enable_grad():
            pairs = [(tensor, leaf.view_as(leaf)) for tensor, leaf in distinct]
        with swapped(pairs):
            yield
