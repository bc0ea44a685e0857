"""Some functions take a tensor only for its dtype, device or shape, and so need none of its rows."""

from typing import Any

import torch
from torch import Tensor

from ..calls import operands_of
from ..context import Context
from ..registry import composite, handler
from ..tensor import Sharded, local_of


@handler("new new_empty new_zeros new_ones new_full new_tensor new_empty_strided")
def new(context: Context, func: Any, other: Tensor, *args: Any, **kwargs: Any) -> Any:
    if Sharded in map(type, operands_of(args, kwargs)):
        return NotImplemented
    return func(local_of(other), *args, **kwargs)


@composite("type_as")
def type_as(func: Any, input: Tensor, other: Tensor) -> Tensor:
    return input.to(other.device, other.dtype)


@composite("expand_as view_as reshape_as")
def shaped_as(func: Any, input: Tensor, other: Tensor) -> Any:
    return getattr(input, func.__name__.removesuffix("_as"))(other.shape)


@composite("broadcast_tensors")
def broadcast_tensors(func: Any, tensors: list[Tensor]) -> Any:
    sizes = [[1] * (max(it.ndim for it in tensors) - tensor.ndim) + [*tensor.shape] for tensor in tensors]
    shape = torch.Size(next((size for size in column if size != 1), 1) for column in zip(*sizes, strict=True))
    return tuple([tensor if tensor.shape == shape else tensor.expand(shape) for tensor in tensors])
