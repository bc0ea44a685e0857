"""BatchNorm with the statistics of the whole batch, from torch's own kernels and one exchange in each direction."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._errors import CannotSplit
from .pool import Pool


class _Moments(NamedTuple):
    """Per channel, over all replicas."""

    values: int
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]


def batch_norm(
    pool: Pool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """What `F.batch_norm` in training would give for this share's rows of the whole batch."""
    tag = pool.next_tag("BatchNorm", weight if running_mean is None else running_mean)
    moments = _moments(pool, tag, x.detach())
    if moments.values < 2:
        raise CannotSplit("BatchNorm got fewer than two values for each channel", "Use a larger batch.", passing=True)
    unbiased = moments.variance * (moments.values / (moments.values - 1))
    for running, current in ((running_mean, moments.mean), (running_var, unbiased)):
        if running is not None:
            # Through `.data`, since torch's kernel bumps no version either, and an earlier graph may hold these.
            running.data.lerp_(torch.from_numpy(current).to(running.dtype), momentum)
    output: Tensor = _Normalize.apply(x, weight, bias, moments, eps, pool, tag)
    return output


def _precision(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _moments(pool: Pool, tag: Hashable, x: Tensor) -> _Moments:
    local = np.zeros((3, x.shape[1]))
    if x.numel():
        # The kernel answers in the dtype of the running estimates, so half precision needs a pair to throw away.
        spare = (None, None) if x.dtype == _precision(x) else torch.zeros(2, x.shape[1], dtype=torch.float32).unbind()
        mean, variance = torch.batch_norm_update_stats(x, spare[0], spare[1], 0.0)
        local[0], local[1], local[2] = x.numel() // x.shape[1], mean.numpy(), variance.numpy()
    counts, means, variances = pool.gather(tag, local).swapaxes(0, 1)
    values = int(counts[:, 0].sum())
    fractions = counts[:, 0] / max(values, 1)
    mean = fractions @ means
    # Around the common mean, not from sums of squares, which cancel when the mean is large.
    return _Moments(values, mean, fractions @ (variances + (means - mean) ** 2))


def _affine(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` for each channel, in one pass."""
    if not x.numel():
        return torch.empty_like(x)
    weight, bias = (None if tensor is None else tensor.to(mean.dtype) for tensor in (weight, bias))
    return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        moments: _Moments,
        eps: float,
        pool: Pool,
        tag: Hashable,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.moments, ctx.eps, ctx.pool, ctx.tag = moments, eps, pool, tag
        mean, variance = _tensors(x, moments.mean, moments.variance)
        return _affine(x, mean, variance, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of weight and bias are this share's alone, like those of any other parameter."""
        compute = _differentiable_gradients if torch.is_grad_enabled() else _gradients
        gradients = compute(ctx, dy, *ctx.saved_tensors)
        wanted = [
            gradient if needed else None for gradient, needed in zip(gradients, ctx.needs_input_grad, strict=False)
        ]
        return *wanted, None, None, None, None


def _tensors(x: Tensor, *arrays: NDArray[np.float64]) -> tuple[Tensor, ...]:
    return torch.from_numpy(np.array(arrays)).to(_precision(x)).unbind()


def _gradients(ctx: Any, dy: Tensor, x: Tensor, weight: Tensor | None) -> tuple[Tensor | None, Tensor, Tensor]:
    moments: _Moments = ctx.moments
    inverse_std = (moments.variance + ctx.eps) ** -0.5
    mean, inverse, ones = _tensors(x, moments.mean, inverse_std, np.ones_like(inverse_std))
    if x.numel():
        _, d_weight, d_bias = torch.ops.aten.native_batch_norm_backward.default(
            dy, x, ones, None, None, mean, inverse, True, ctx.eps, (False, True, True)
        )
    else:
        d_weight, d_bias = torch.zeros_like(mean), torch.zeros_like(mean)
    if not ctx.needs_input_grad[0]:
        return None, d_weight, d_bias

    local = np.array((d_weight.numpy(), d_bias.numpy()), np.float64)
    mean_dy_normal, mean_dy = ctx.pool.gather((ctx.tag, "backward"), local).sum(0) / moments.values
    # dx = scale * (dy - mean(dy) - normal * mean(dy * normal)), where normal = (x - mean) * inverse_std
    scale = inverse_std if weight is None else inverse_std * weight.detach().double().numpy()
    of_dy, of_x, constant = _tensors(x, scale, -scale * inverse_std * mean_dy_normal, -scale * mean_dy)
    dx = _affine(x, mean, ones, of_x, constant, 0.0)
    return dx.addcmul_(dy, _per_channel(of_dy, x)), d_weight, d_bias


def _differentiable_gradients(ctx: Any, dy: Tensor, x: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The same in elementary operations, with the statistics computed again so that they depend on `x`."""
    axes = [0, *range(2, x.ndim)]

    def whole_mean(values: Tensor) -> Tensor:
        total: Tensor = ctx.pool.sum("BatchNorm's gradient", values.sum(axes, keepdim=True))
        return total / int(ctx.moments.values)

    x, dy = x.to(_precision(x)), dy.to(_precision(x))
    centred = x - whole_mean(x)
    inverse_std = torch.rsqrt(whole_mean(centred.square()) + ctx.eps)
    normal = centred * inverse_std
    scale = inverse_std if weight is None else inverse_std * _per_channel(weight, x)
    return scale * (dy - whole_mean(dy) - normal * whole_mean(dy * normal)), (dy * normal).sum(axes), dy.sum(axes)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))
