"""This module holds the private torch names that tell a call's ambient settings. Each has a test."""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import torch

from .private import function_modes, is_in_backward, saved_tensor_hooks


def default_device() -> torch.device | None:
    """Return the default device as the user has named it, or `None` if there is none.

    `torch.get_default_device` would start CUDA to find the current GPU's index.
    """
    if not torch._C._len_torch_function_stack():
        return None
    return next((mode.device for mode in function_modes() if type(mode).__name__ == "DeviceContext"), None)


def attention_order() -> tuple[int, ...]:
    """Return the order in which a GPU's attention kernels are tried, which `sdpa_kernel` can set."""
    return tuple(torch._C._get_sdp_priority_order())


def set_attention_order(order: Sequence[int]) -> None:
    if torch.cuda.is_available():
        # On some GPUs, a process's first choice of a kernel replaces the order. So that choice has to come before ours.
        nothing = torch.empty(0, 1, 1, 8, dtype=torch.float16, device="cuda")
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            torch._fused_sdp_choice(nothing, nothing, nothing)
    torch._C._set_sdp_priority_order(list(order))


def may_be_checkpointed() -> bool:
    """Tell whether the running code may be that of an activation checkpoint, in its first run or in its second."""
    is_in_custom_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return is_in_custom_function or saved_tensor_hooks() is not None or is_in_backward()
