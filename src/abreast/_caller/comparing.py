"""Telling a real difference between two results from rounding."""

import math
from itertools import starmap, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._batch.tree import Branch, occurrences

TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-9}
"""How far results may differ, relative to their size, when computed at each precision."""


def size(value: Any) -> float:
    """The Euclidean norm of the finite numbers in a value."""
    if isinstance(value, list | tuple):
        return math.hypot(*(size(leaf) for leaf in occurrences(value) if not isinstance(leaf, Branch)))
    value = _as_torch(value)
    if isinstance(value, float):
        return abs(value) if math.isfinite(value) else 0.0
    if not isinstance(value, Tensor) or not _is_inexact(value):
        return 0.0
    value = _dense(value)
    norm = float(torch.linalg.vector_norm(value))
    return norm if math.isfinite(norm) else float(torch.linalg.vector_norm(_finite_part(value)))


def distance(first: Any, second: Any) -> float:
    """The size of the difference. Infinite if they differ in kind, or in anything that is not subject to rounding."""
    if isinstance(first, list | tuple) and not isinstance(first, Branch):
        return math.hypot(*starmap(distance, zip_longest(occurrences(first), occurrences(second), fillvalue=...)))
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and first.dtype.kind not in "biufc":
        return 0.0 if np.array_equal(first, second) else math.inf
    first, second = _as_torch(first), _as_torch(second)
    if isinstance(first, float) and isinstance(second, float):
        first, second = torch.tensor([first, second], dtype=torch.float64)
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


def has_nan(value: Any) -> bool:
    value = _as_torch(value)
    return (
        bool(_dense(value).sum().isnan()) if isinstance(value, Tensor) else isinstance(value, float) and value != value
    )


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
