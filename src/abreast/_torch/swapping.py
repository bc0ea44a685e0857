"""A Python tensor can be turned into another in place. Like `private.py`, this relies on private names of torch's.

torch refuses if C++ has a weak reference to either. A profiler that records shapes takes one to each operator's inputs.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Let each Python object be the other's tensor, while it keeps its own class and attributes."""
    torch._C._swap_tensor_impl(first, second)


def can_swap(tensor: Tensor) -> bool:
    try:
        swap_contents(tensor, tensor)
    except RuntimeError:
        return False
    return True


def are_operands_held() -> bool:
    """Tell whether a tensor that is given to an operator now cannot be swapped afterwards."""
    return torch._C._autograd._profiler_enabled() and not can_swap(torch.empty(0, device="cpu").zero_())


@contextmanager
def profiled(is_on: bool) -> Iterator[None]:
    """Show or hide this thread's operators from the profiler. Afterwards it is the other way round."""
    torch._C._autograd._enable_record_function(is_on)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(not is_on)
