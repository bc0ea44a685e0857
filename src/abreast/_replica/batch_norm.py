"""BatchNorm with the statistics of the whole batch, from torch's own kernels and one exchange in each direction.

The arithmetic on a number per channel is NumPy's, in float64. It runs between large kernels, on cold caches, where
every small torch operation costs ten microseconds.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._errors import CannotSplit
from .pool import Pool

_BACKWARD_KERNEL = torch.ops.aten.native_batch_norm_backward.default
_FULL_PRECISION = (torch.float32, torch.float64)

Channels = NDArray[np.float64]


class _Step(NamedTuple):
    """One run of a layer. The statistics are the whole batch's."""

    pool: Pool
    tag: str
    values: int
    mean: Channels
    variance: Channels
    eps: float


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
    gathered = pool.gather(tag, _own_statistics(x.detach()))
    counts, means, variances = gathered[:, 0, 0], gathered[:, 1], gathered[:, 2]
    values = int(sum(counts.tolist()))
    if values < 2:
        raise CannotSplit("BatchNorm got fewer than two values for each channel", "Use a larger batch.", passing=True)
    fractions = counts / values
    mean = fractions @ means
    # Around the common mean, not from sums of squares, which cancel when the mean is large.
    variance = fractions @ (variances + np.square(means - mean))

    _update_estimate(running_mean, mean, momentum)
    _update_estimate(running_var, variance * (values / (values - 1)), momentum)
    output: Tensor = _Normalize.apply(x, weight, bias, _Step(pool, tag, values, mean, variance, eps))  # type: ignore[no-untyped-call]
    return output


def _own_statistics(x: Tensor) -> Channels:
    """This share's count, mean and variance for each channel."""
    channels = x.shape[1]
    statistics = np.zeros((3, channels))
    statistics[0] = count = x.numel() // channels
    if not count:
        return statistics
    if x.dtype in _FULL_PRECISION and x.stride(1) > 1:
        # With the channels first, torch's kernel for this is not vectorized, and takes thrice as long as these three.
        mean = x.mean([0, *range(2, x.ndim)], keepdim=True)
        centred = x - mean
        squares, remainder = _products_and_sums(centred, centred, *_tensors(x, np.zeros(channels), np.ones(channels)))
        shift = remainder.numpy() / count
        statistics[1] = mean.numpy().ravel() + shift
        statistics[2] = np.maximum(squares.numpy() / count - shift * shift, 0)
    else:
        # It answers in the dtype of the running estimates, so half precision needs a pair to throw away.
        spare = _tensors(x, statistics[1], statistics[2])
        mean, variance = torch.batch_norm_update_stats(x, spare[0], spare[1], 0.0)
        statistics[1], statistics[2] = mean.numpy(), variance.numpy()
    return statistics


def _update_estimate(estimate: Tensor | None, current: Channels, momentum: float) -> None:
    # Neither way bumps its version. torch's kernel does not either, and an earlier graph may hold it.
    if estimate is None:
        return
    if estimate.dtype in _FULL_PRECISION:
        values = estimate.numpy()
        values[:] = values * (1 - momentum) + current * momentum
    else:
        estimate.data.copy_(estimate.double().lerp_(torch.from_numpy(current), momentum))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, step: _Step) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.step = step
        if x.dtype not in _FULL_PRECISION:  # The kernel wants all its vectors in one dtype.
            weight, bias = (None if tensor is None else tensor.float() for tensor in (weight, bias))
        mean, variance = _tensors(x, step.mean, step.variance)
        return _affine(x, mean, variance, weight, bias, step.eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of weight and bias are this share's alone, like those of any other parameter."""
        x, weight = ctx.saved_tensors
        of_x, of_weight, of_bias, _ = ctx.needs_input_grad
        dx: Tensor | None
        if torch.is_grad_enabled():
            dx, d_weight, d_bias = _differentiable_gradients(ctx.step, dy, x, weight)
        else:
            dx, d_weight, d_bias = _gradients(ctx.step, dy, x, weight, of_x)
        return dx if of_x else None, d_weight if of_weight else None, d_bias if of_bias else None, None


def _gradients(
    step: _Step, dy: Tensor, x: Tensor, weight: Tensor | None, of_x: bool
) -> tuple[Tensor | None, Tensor, Tensor]:
    inverse_std = 1 / np.sqrt(step.variance + step.eps)
    mean, inverse = _tensors(x, step.mean, inverse_std)
    d_weight, d_bias = _products_and_sums(dy, x, mean, inverse)
    if not of_x:
        return None, d_weight, d_bias

    gathered = step.pool.gather(f"{step.tag} backward", np.array((d_weight.numpy(), d_bias.numpy()), np.float64))
    # dx = scale * (dy - mean(dy * normal) * normal - mean(dy)), where normal = (x - mean) * inverse_std
    scale = inverse_std if weight is None else inverse_std * _array(weight)
    terms = gathered.sum(0) * (scale / -step.values)
    variance, of_normal, constant, of_dy = _tensors(x, step.variance, terms[0], terms[1], scale)
    dx = _affine(x, mean, variance, of_normal, constant, step.eps)
    return dx.addcmul_(dy, _per_channel(of_dy, x)), d_weight, d_bias


def _differentiable_gradients(
    step: _Step, dy: Tensor, x: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The same in elementary operations, with the statistics computed again so that they depend on `x`."""
    axes = [0, *range(2, x.ndim)]

    def whole_mean(values: Tensor) -> Tensor:
        return step.pool.sum(f"{step.tag} gradient", values.sum(axes, keepdim=True)) / step.values

    if x.dtype not in _FULL_PRECISION:
        x, dy = x.float(), dy.float()
    centred = x - whole_mean(x)
    inverse_std = torch.rsqrt(whole_mean(centred.square()) + step.eps)
    normal = centred * inverse_std
    scale = inverse_std if weight is None else inverse_std * _per_channel(weight, x)
    return scale * (dy - whole_mean(dy) - normal * whole_mean(dy * normal)), (dy * normal).sum(axes), dy.sum(axes)


def _affine(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` for each channel, in one pass."""
    if not x.numel():
        return torch.empty_like(x)
    return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]


def _products_and_sums(dy: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of `dy * (x - mean) * scale` and of `dy` for each channel, in one pass."""
    if not x.numel():
        return torch.zeros_like(mean), torch.zeros_like(mean)
    # The weight, here `scale` again, enters only into the first result, which is not asked for.
    _, products, sums = _BACKWARD_KERNEL(dy, x, scale, None, None, mean, scale, True, 0.0, (False, True, True))
    return products, sums


def _tensors(x: Tensor, *vectors: Channels) -> tuple[Tensor, ...]:
    """In the dtype in which the kernels compute for `x`."""
    dtype = np.float64 if x.dtype == torch.float64 else np.float32
    return tuple([torch.from_numpy(vector.astype(dtype)) for vector in vectors])


def _array(vector: Tensor) -> NDArray[Any]:
    return (vector if vector.dtype in _FULL_PRECISION else vector.float()).numpy(force=True)


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.ndim - 2))
