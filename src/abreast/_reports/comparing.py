"""Tells a real difference between two results from rounding."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch.devices import GPU

_SMALL = 1e-2
"""A value that is smaller than this part of its neighbours' size, such as a gradient that cancels, is all rounding."""


def relative_errors(found: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, float]:
    """Return how far each value is off, relative to its size. A value that only one side has is infinitely far."""
    floor = _SMALL * max(map(size, expected.values()), default=0.0)
    errors = {}
    for name in {**expected, **found}:
        error = distance(found[name], expected[name]) if name in found and name in expected else math.inf
        errors[name] = error and error / (max(size(expected.get(name)), floor) or 1.0)
    return errors


def is_rounding(error: float, values: Sequence[Any]) -> bool:
    """Tell whether a relative error is within what the least precise dtype of a computation can explain."""
    dtypes = {value.dtype for value in values if isinstance(value, Tensor) and _is_inexact(value)}
    dtypes |= {torch.get_autocast_dtype(kind) for kind in ("cpu", GPU) if torch.is_autocast_enabled(kind)}
    dtypes |= {_multiplied_as(it.device) for it in values if isinstance(it, Tensor) and it.dtype == torch.float32}
    return error <= math.sqrt(max(torch.finfo(dtype).eps for dtype in dtypes or [torch.float32]))


def _multiplied_as(device: torch.device) -> torch.dtype:
    """Return a dtype as precise as the coarsest in which the settings let a device multiply float32 numbers."""
    backends: Any = torch.backends
    kernels = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    if device.type == GPU:
        kernels = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    precisions = {it.fp32_precision for it in kernels}
    return torch.bfloat16 if "bf16" in precisions else torch.float16 if "tf32" in precisions else torch.float32


def size(value: Any) -> float:
    """Return the Euclidean norm of the finite numbers in a value."""
    value = _as_torch(value)
    if isinstance(value, float):
        return abs(value) if math.isfinite(value) else 0.0
    if not isinstance(value, Tensor) or not _is_inexact(value):
        return 0.0
    value = _dense(value)
    norm = float(torch.linalg.vector_norm(value))
    return norm if math.isfinite(norm) else float(torch.linalg.vector_norm(_finite_part(value)))


def distance(first: Any, second: Any) -> float:
    """Return the size of the difference. It is infinite if they differ in anything that is not subject to rounding."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and first.dtype.kind not in "biufc":
        return 0.0 if np.array_equal(first, second) else math.inf
    first, second = _as_torch(first), _as_torch(second)
    if isinstance(first, float) and isinstance(second, float):
        first, second = torch.tensor([first, second], dtype=torch.float64, device="cpu")
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return 0.0 if type(first) is type(second) and first == second else math.inf
    if any(getattr(first, it) != getattr(second, it) for it in ("shape", "dtype", "layout", "device")):
        return math.inf
    first, second = _dense(first), _dense(second)
    if not _is_inexact(first):
        return 0.0 if first.equal(second) else math.inf
    if math.isfinite(quick := float(torch.dist(first, second))):
        return quick
    alike = (first == second) | (first.isnan() & second.isnan()) | (first.isfinite() & second.isfinite())
    return float(torch.dist(_finite_part(first), _finite_part(second))) if alike.all() else math.inf


def _as_torch(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value.copy())
    return value.item() if isinstance(value, np.number) else value


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _dense(tensor: Tensor) -> Tensor:
    return tensor.to_dense() if tensor.is_sparse else tensor


def _finite_part(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64)).nan_to_num(0, 0, 0)
