"""A reduction over the sharded axis runs on each replica's rows first, and then over the replicas' results."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._torch.devices import GPU
from ..context import Context
from ..placement import Partition, Placement
from ..registry import Labels, Operand, handler, labels
from ..tensor import Sharded
from .common import all_but, broadcast, is_sharded_on
from .elementwise import elementwise

Across = Callable[[Context, Sharded, list[int]], Any]
"""A function that reduces a tensor over axes that include the sharded one, and keeps those axes."""


def _reduction(input: Operand, dim: Any, keepdim: bool, across: Across | None = None) -> Any:
    if isinstance(dim, bool) or not isinstance(keepdim, bool):
        return None
    axes = list(range(input.ndim)) if dim is None else input.axes(dim)
    if len(set(axes)) < len(axes) or (input.ndim and not axes):
        return None
    if not is_sharded_on(input, axes) or across is None or not input.numel:
        return Labels({input: all_but(input, axes, keepdim)})

    def reduce(context: Context, func: Any, input: Sharded, *args: Any, **kwargs: Any) -> Any:
        result = across(context, input, axes)
        if result is NotImplemented:
            return result
        context.work.divided += input.numel()
        return result if keepdim else result.squeeze(axes).clone()

    return reduce


def _total(context: Context, input: Sharded, axes: list[int], dtype: Any = None, divisor: int = 1) -> Tensor:
    local = input.local if dtype is None else input.local.to(dtype)
    is_inexact = local.is_floating_point() or local.is_complex()
    # In half precision, a share's sum may overflow or round where the whole batch's mean would not.
    wide = torch.promote_types(local.dtype, torch.float32) if is_inexact else None
    total = context.communicator.all_reduce("sum", local.sum(axes, keepdim=True, dtype=wide))
    total = total if divisor == 1 else total / divisor
    if local.device.type == GPU and torch.is_autocast_enabled(GPU) and divisor == 1 and dtype is None:
        return total  # Autocast sums in float32 there.
    return total.to(local.dtype) if is_inexact or dtype is not None else total


@labels("sum")
def sum_(input: Operand, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return _reduction(input, dim, keepdim, partial(_total, dtype=dtype))


@labels("mean")
def mean(input: Operand, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    def across(context: Context, input: Sharded, axes: list[int]) -> Tensor:
        return _total(context, input, axes, dtype or input.dtype, math.prod(input.shape[axis] for axis in axes))

    is_inexact = (dtype or input.dtype).is_floating_point or (dtype or input.dtype).is_complex
    return _reduction(input, dim, keepdim, across) if is_inexact else None


@labels("count_nonzero")
def count_nonzero(input: Operand, dim: Any = None) -> Any:
    return _reduction(input, dim, False, lambda context, input, axes: _total(context, input != 0, axes))  # type: ignore[arg-type]


def _in_two_stages(reduce: Callable[..., Tensor], context: Context, input: Sharded, axes: list[int]) -> Tensor:
    """Reduce this replica's rows, all-gather the replicas' results, and reduce those."""
    axis, partition = input.spec.placement
    assert axis is not None
    if partition.count(context.rank):
        own = reduce(input.local, axes)
    else:  # The reduction may have no identity, but a row of zeros gives the dtype and keeps the graph connected.
        own = reduce(input.local.sum(axis, keepdim=True, dtype=input.dtype), axes).narrow(axis, 0, 0)
    one_each = Partition.of_shares([min(partition.count(rank), 1) for rank in range(len(context.shares))])
    shape = (*own.shape[:axis], one_each.size, *own.shape[axis + 1 :])
    results = Sharded.around(own, shape, Placement(axis, one_each))
    return reduce(context.communicator.all_gather(results.local, results.spec), [axis])


def _extreme(reduce: Callable[..., Tensor], context: Context, input: Sharded, axes: list[int]) -> Any:
    if input.requires_grad and torch.is_grad_enabled():  # The gradient is shared evenly among all ties in the batch.
        return NotImplemented
    return _in_two_stages(partial(reduce, keepdim=True), context, input, axes)


def _register_extreme(reduce: Callable[..., Tensor], with_indices: str | None = None) -> None:
    @labels(reduce.__name__)
    def over_axes(input: Operand, dim: Any = None, keepdim: bool = False) -> Any:
        return _reduction(input, dim, keepdim, partial(_extreme, reduce))

    def over_one_axis_or_all(input: Operand, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if isinstance(dim, Operand) or other is not None:
            return elementwise(input, dim, other)
        return _reduction(input, dim, keepdim, partial(_extreme, reduce) if dim is None else None)

    if with_indices is not None:
        labels(with_indices)(over_one_axis_or_all)


_register_extreme(torch.amax, "max")
_register_extreme(torch.amin, "min")
_register_extreme(torch.any)
_register_extreme(torch.all)


@handler("_is_all_true _is_any_true")
def is_true(context: Context, func: Any, input: Tensor) -> Tensor:
    """Run the private forms of `all` and `any`, with which distributions check their arguments."""
    return input.all() if "all" in func.__name__ else input.any()


@labels("aminmax")
def aminmax(input: Operand, *, dim: Any = None, keepdim: bool = False) -> Any:
    def both(context: Context, func: Any, input: Sharded, **options: Any) -> Any:
        return torch.return_types.aminmax((input.amin(dim, keepdim), input.amax(dim, keepdim)))

    answer = _reduction(input, dim, keepdim, partial(_extreme, torch.amin))
    return answer if answer is None or isinstance(answer, Labels) else both


@labels("linalg_vector_norm")
def vector_norm(x: Operand, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    def norm(tensor: Tensor, axes: list[int]) -> Tensor:
        result: Tensor = torch.linalg.vector_norm(tensor, ord, axes, keepdim=True)
        return result

    # The norm of the shares' norms is the whole norm, but has no second derivative where a share's is zero.
    def across(context: Context, input: Sharded, axes: list[int]) -> Any:
        is_differentiated = input.requires_grad and torch.is_grad_enabled()
        return NotImplemented if is_differentiated else _in_two_stages(norm, context, input, axes)

    return _reduction(x, dim, keepdim, across if ord in (1, 2) and dtype is None else None)


@labels("linalg_norm norm")
def norm(input: Operand, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return _reduction(input, dim, keepdim)


@labels("var std var_mean std_mean")
def variance(
    input: Operand, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> Any:
    answer = _reduction(input, dim, keepdim, _total)
    if answer is None or isinstance(answer, Labels):
        return answer and answer._replace(takes_empty=False)  # It would warn that there are too few values.
    axes = list(range(input.ndim)) if dim is None else input.axes(dim)
    lost = correction if correction is not None else 1 if unbiased is None else int(unbiased)
    freedom = math.prod(input.shape[axis] for axis in axes) - lost

    def across(context: Context, func: Any, input: Sharded, *args: Any, **kwargs: Any) -> Any:
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        centre = wide.mean(axes, keepdim=True)
        dispersion = (wide - centre).square().sum(axes, keepdim=keepdim) / freedom
        if func.__name__.startswith("std"):  # torch gives a deviation of zero a gradient of zero.
            dispersion = torch.where(dispersion == 0, 1, dispersion).sqrt().masked_fill(dispersion == 0, 0)
        results = dispersion.to(input.dtype), (centre if keepdim else centre.squeeze(axes)).to(input.dtype, copy=True)
        return results if func.__name__.endswith("mean") else results[0]

    return across if input.dtype.is_floating_point and freedom > 0 else None


@labels("prod nansum nanmean logsumexp special_logsumexp argmax argmin median nanmedian")
def other_reduction(input: Operand, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return _reduction(input, dim, keepdim)


@labels("mode")
def mode(input: Operand, dim: int = -1, keepdim: bool = False) -> Any:
    return _reduction(input, dim, keepdim)


@labels("kthvalue")
def kthvalue(input: Operand, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return _reduction(input, dim, keepdim)


@labels("cosine_similarity")
def cosine_similarity(x1: Operand, x2: Operand, dim: int = 1, eps: float = 1e-8) -> Labels:
    widest = max(x1, x2, key=lambda operand: operand.ndim)
    own = all_but(widest, widest.axes(dim), are_kept=False)
    return Labels({operand: own[widest.ndim - operand.ndim :] for operand in (x1, x2)})


@labels("pairwise_distance")
def pairwise_distance(x1: Operand, x2: Operand, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Labels:
    return Labels({operand: broadcast(operand, 1, int(keepdim)) for operand in (x1, x2)})
