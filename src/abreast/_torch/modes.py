"""torch's private names for what is switched on in a thread: modes, transforms, tracing and profiling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled, is_inference_mode_enabled
from torch.autograd import forward_ad

from .autograd import saved_tensor_hooks
from .lookup import look_up

is_profiling: Callable[[], bool] = look_up("torch._C._autograd._profiler_enabled")
is_tracing: Callable[[], bool] = look_up("torch._C._is_tracing")
function_modes: Callable[[], list[Any]] = look_up("torch.overrides._get_current_function_mode_stack")
without_function_modes = look_up("torch._C.DisableTorchFunction")
without_top_function_mode: Callable[[], Any] = look_up("torch.overrides._pop_mode_temporarily")
without_function_subclasses = look_up("torch._C.DisableTorchFunctionSubclass")
with_function_subclasses = look_up("torch._C._EnableTorchFunction")
are_function_subclasses_on: Callable[[], bool] = look_up("torch._C._is_torch_function_enabled")
overloaded_arguments: Callable[..., list[Any]] = look_up("torch.overrides._get_overloaded_args")
dispatch_modes: Callable[[], list[Any]] = look_up("torch.utils._python_dispatch._get_current_dispatch_mode_stack")
without_dispatch_modes: Callable[[], Any] = look_up("torch.utils._python_dispatch._disable_current_modes")
active_functorch_transform: Callable[[], bool] = look_up("torch._C._are_functorch_transforms_active")
fp32_precision = look_up("torch._C._get_fp32_precision_getter")
"""Return what the attribute of that name does in `torch.backends`, given a backend and its kernels, but faster."""
_is_any_autocast_enabled = look_up("torch._C._is_any_autocast_enabled")
_dispatch_modes = look_up("torch._C._len_torch_dispatch_stack")
_is_deterministic = look_up("torch._C._get_deterministic_algorithms")


def active_transform(count_hooks: bool = True) -> str | None:
    """Name whatever now intercepts this thread's tensor operations, and so would miss another's, or return `None`."""
    if active_functorch_transform():
        return "a torch.func transform such as vmap"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode AD"
    if is_tracing():
        return "torch.jit.trace"
    if torch._C._len_torch_dispatch_stack():
        return "a TorchDispatchMode"
    if torch._C._len_torch_function_stack():
        for mode in function_modes():
            if type(mode).__name__ != "DeviceContext" or mode.device.type == "meta":
                return f"the TorchFunctionMode {type(mode).__name__}"
    if count_hooks and saved_tensor_hooks() is not None:
        return "saved-tensor hooks (activation checkpointing or offloading)"
    return None


def is_transformed() -> bool:
    """Tell whether a transform of `torch.func`, or forward-mode AD, is active."""
    return active_functorch_transform() or forward_ad._current_level >= 0


def is_vmapped(tensor: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def default_device() -> torch.device | None:
    """Return the default device as the user has named it, or `None` if there is none.

    `torch.get_default_device` would start CUDA to find the current GPU's index.
    """
    if not torch._C._len_torch_function_stack():
        return None
    return next((mode.device for mode in function_modes() if type(mode).__name__ == "DeviceContext"), None)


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
