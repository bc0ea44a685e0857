"""Shortcuts let a replica run the commonest calls with little more than a look-up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch.operators import SILU, is_cudnn_enabled
from .calls import Call, Form
from .tensor import Spec


@dataclass(slots=True)
class Shortcut:
    """A shortcut runs a kind of call that needs no resharding, and that returns only sharded tensors."""

    spec: Spec | tuple[Spec, ...] | None
    """The spec of the result, or of each. It is `None` if the call edits its first operand, and returns that."""
    view: Form | None = None
    """For a view, the call to make on the local tensor. Any other function is itself called on the local tensors."""
    operations: int = 0
    local_strides: tuple[int, ...] | None = None
    """The strides of a local result that needs no more than `spec`."""
    wrap: Callable[[Call, Tensor], Tensor] | None = None
    """Wraps a local result that does not have those strides or the dtype of `spec`, as may happen under autocast."""
    instead: Callable[..., Tensor] | None = None
    """What to call in the function's place, with the context and the function before its arguments."""
    exchanges: bool = False
    """Whether the replicas wait for each other in it."""


BuiltinCall = tuple[Callable[..., Any], tuple[Any, ...]] | None


def _relu(input: Tensor, inplace: bool) -> BuiltinCall:
    return torch.relu_ if inplace else torch.relu, (input,)


def _layer_norm(input: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> BuiltinCall:
    return torch.layer_norm, (input, normalized_shape, weight, bias, eps)


def _dropout(input: Tensor, p: float, training: bool, inplace: bool) -> BuiltinCall:
    return None if inplace or not 0 <= p <= 1 else (torch.dropout, (input, p, training))


def _silu(input: Tensor, inplace: bool) -> BuiltinCall:
    return None if inplace else (SILU, (input,))


def _batch_norm(
    input: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> BuiltinCall:
    if len(shape := input.shape) < 2 or shape.numel() <= shape[1] or eps <= 0:  # Those are torch's to refuse.
        return None
    return torch.batch_norm, (input, weight, bias, mean, variance, training, momentum, eps, is_cudnn_enabled())


def _softmax(input: Tensor, dim: int | None, _stacklevel: int, dtype: torch.dtype | None) -> BuiltinCall:
    return None if dim is None else (torch.softmax, (input, dim, dtype))


BUILTINS: dict[Callable[..., Any], Callable[..., BuiltinCall]] = {
    F.relu: _relu,
    F.layer_norm: _layer_norm,
    F.dropout: _dropout,
    F.silu: _silu,
    F.batch_norm: _batch_norm,
    F.softmax: _softmax,
}
"""The one builtin call that each of the commonest Python functions comes down to, so its body need not be tracked."""
