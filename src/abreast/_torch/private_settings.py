"""This module holds the private torch names that tell a call's ambient settings. Each has a test."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import get_default_dtype, is_grad_enabled, is_inference_mode_enabled
from torch.autograd import forward_ad

from .lookup import look_up
from .private import active_functorch_transform, function_modes, saved_tensor_hooks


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


fp32_precision = look_up("torch._C._get_fp32_precision_getter")
"""Return what the attribute of that name does in `torch.backends`, given a backend and its kernels, but faster."""
_is_any_autocast_enabled = look_up("torch._C._is_any_autocast_enabled")
_dispatch_modes = look_up("torch._C._len_torch_dispatch_stack")
_is_deterministic = look_up("torch._C._get_deterministic_algorithms")


def volatile_settings(device_type: str) -> tuple[Any, ...]:
    """Return, in a microsecond, the settings that code may change between any two calls, and that any call heeds."""
    return (
        is_grad_enabled(),
        is_inference_mode_enabled(),
        _is_any_autocast_enabled() and _autocast_dtypes(device_type),
        get_default_dtype(),
        _is_deterministic(),
        fp32_precision("mkldnn" if device_type == "cpu" else "cuda", "matmul"),
        saved_tensor_hooks(),
        _dispatch_modes(),
        active_functorch_transform(),
        forward_ad._current_level,
    )


def _autocast_dtypes(device_type: str) -> list[Any]:
    return [torch.is_autocast_enabled(it) and torch.get_autocast_dtype(it) for it in ("cpu", device_type)]


def is_transformed() -> bool:
    """Tell whether a transform of `torch.func`, or forward-mode AD, is active."""
    return active_functorch_transform() or forward_ad._current_level >= 0
