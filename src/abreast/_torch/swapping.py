"""A Python tensor can be turned into another in place.

torch refuses if C++ has a weak reference to either. A profiler that records shapes takes one to each operator's inputs.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from .modes import without_function_modes

_UNCHANGED = nullcontext()


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Let each Python object be the other's tensor, while it keeps its own class and attributes."""
    torch._C._swap_tensor_impl(first, second)


def swap_tensors(first: Tensor, second: Tensor) -> None:
    """Let each Python object be the other's tensor, with its class. Unlike torch's own, it allows weak references."""
    with without_function_modes():
        first.__class__, second.__class__ = second.__class__, first.__class__
        first.__dict__, second.__dict__ = second.__dict__, first.__dict__
        torch._C._swap_tensor_impl(first, second)


def can_swap_memory() -> bool:
    """Tell whether `swap_memory` works, which it does from torch 2.12 on."""
    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages of one size, under every tensor that uses them."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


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


def hidden_from_shape_profiler(title: str | None = None) -> AbstractContextManager[None]:
    """Keep the tensors that are used within this context fit for a swap. The profiler sees only the title, if any."""
    is_its_own = title is not None and title.startswith("profiler.")
    return _hidden(title) if are_operands_held() and not is_its_own else _UNCHANGED


@contextmanager
def _hidden(title: str | None) -> Iterator[None]:
    with torch.profiler.record_function(f"abreast::{title}") if title else _UNCHANGED, profiled(False):
        yield
