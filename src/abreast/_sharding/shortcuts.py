"""Shortcuts let a replica run the commonest calls with little more than a look-up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .calls import Call
from .tensor import Spec


@dataclass(slots=True)
class Shortcut:
    """A shortcut runs a kind of call that needs no resharding, returns one sharded tensor and has no other effect."""

    spec: Spec
    view: Callable[[Tensor], Tensor] | None = None
    """For a view, what to apply to the local tensor. Any other function is itself called on the local tensors."""
    operations: int = 0
    local_strides: tuple[int, ...] = ()
    wrap: Callable[[Call, Tensor], Tensor] | None = None
    """Wraps a local result that does not have those strides or the dtype of `spec`, as may happen under autocast."""


BuiltinCall = tuple[Callable[..., Any], tuple[Any, ...]] | None


def _relu(input: Tensor, inplace: bool) -> BuiltinCall:
    return torch.relu_ if inplace else torch.relu, (input,)


def _layer_norm(input: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> BuiltinCall:
    return torch.layer_norm, (input, normalized_shape, weight, bias, eps)


def _dropout(input: Tensor, p: float, training: bool, inplace: bool) -> BuiltinCall:
    return None if inplace or not 0 <= p <= 1 else (torch.dropout, (input, p, training))


def _softmax(input: Tensor, dim: int | None, _stacklevel: int, dtype: torch.dtype | None) -> BuiltinCall:
    return None if dim is None else (torch.softmax, (input, dim, dtype))


BUILTINS: dict[Callable[..., Any], Callable[..., BuiltinCall]] = {
    F.relu: _relu,
    F.layer_norm: _layer_norm,
    F.dropout: _dropout,
    F.softmax: _softmax,
}
"""The one builtin call that each of the commonest Python functions comes down to, so its body need not be tracked."""
