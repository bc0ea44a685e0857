"""BatchNorm gets the whole batch's statistics here, from torch's own kernels and one collective in each direction.

The statistics pass through the host, unless the replicas have collectives on their GPUs (`gpu_batch_norm.py`).
This code runs between large kernels, on cold caches, where every small operation costs ten microseconds. So it is
written to have few of them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._errors import too_few_values
from .._system.caches import remembering
from .._torch.modes import without_function_modes
from .._torch.operators import batch_norm_backward
from . import gpu_batch_norm
from .collectives import Communicator

_FULL_PRECISION = (torch.float32, torch.float64)

_FEWEST_SUMMED = 1 << 13
"""With fewer values, one call of a slower kernel beats several of quicker ones."""
_MOST_CANCELLATION = 16
"""A variance taken from the mean of the squares is trusted while the subtraction costs it at most four bits."""


class _BatchStatistics(NamedTuple):
    """The whole batch's statistics for one run of a layer, in the dtype in which the kernels compute.

    The communicator and the tag are for the all-reduce in the backward pass.
    """

    communicator: Communicator
    tag: str
    values: int
    """The number of values in each channel."""
    mean: Tensor
    variance: Tensor
    eps: float

    def normalize(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if x.dtype not in _FULL_PRECISION:  # The kernel wants all its vectors in one dtype.
            weight, bias = (None if tensor is None else tensor.float() for tensor in (weight, bias))
        return _affine(x, self.mean, self.variance, weight, bias, self.eps)

    def gradients(self, dy: Tensor, x: Tensor, weight: Tensor | None, of_x: bool) -> tuple[Tensor | None, ...]:
        """Return the gradients of `x` (if `of_x`), the weight and the bias, from fused kernels and without a graph."""
        inverse_std = (self.variance + self.eps).rsqrt_()
        d_weight, d_bias = _products_and_sums(dy, x, self.mean, inverse_std)
        if not of_x:
            return None, d_weight, d_bias

        own = np.array((d_weight.numpy(force=True), d_bias.numpy(force=True)))
        means = self.communicator.all_reduce_array(f"{self.tag} backward", own) / -self.values
        # dx = scale * (dy - mean(dy * normal) * normal - mean(dy)), where normal = (x - mean) * inverse_std
        scale = inverse_std if weight is None else inverse_std * weight
        means *= scale.numpy(force=True)
        dx = _affine(x, self.mean, self.variance, _like(scale, means[0]), _like(scale, means[1]), self.eps)
        return dx.addcmul_(dy, _per_channel(scale, x)), d_weight, d_bias


_Statistics = _BatchStatistics | gpu_batch_norm.Statistics


def batch_norm(
    communicator: Communicator,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    may_lack_rows: bool = True,
) -> Tensor:
    """Return this share's rows of what `F.batch_norm` gives for the whole batch in training."""
    tag = communicator.next_tag("BatchNorm")
    output: Tensor
    if communicator.is_on_device(x):
        estimates = running_mean, running_var
        stats = gpu_batch_norm.statistics(communicator, tag, x.detach(), estimates, momentum, eps, may_lack_rows)
        output = _Normalize.apply(x, weight, bias, stats)  # type: ignore[no-untyped-call]
        return output
    values, mean, variance = _statistics(communicator, tag, x.detach())
    # Through `.data`, since torch's kernel bumps no version either, and an earlier graph may hold the estimates.
    if running_mean is not None:
        running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
    if running_var is not None:
        running_var.data.mul_(1 - momentum).add_(variance, alpha=momentum * values / (values - 1))
    output = _Normalize.apply(x, weight, bias, _BatchStatistics(communicator, tag, values, mean, variance, eps))  # type: ignore[no-untyped-call]
    return output


def _statistics(communicator: Communicator, tag: str, x: Tensor) -> tuple[int, Tensor, Tensor]:
    """Return the whole batch's number of values, mean and variance for each channel, from those of the shares."""
    zeros, ones = _zeros_and_ones(x.shape[1], x.dtype, x.device)
    own = np.zeros((3, x.shape[1]))
    if x.numel():
        own[0] = x.numel() // x.shape[1]
        if x.numel() < _FEWEST_SUMMED and x.dtype in _FULL_PRECISION:
            own[1], own[2] = [it.numpy(force=True) for it in torch.batch_norm_update_stats(x, None, None, 0.0)]
        elif not _fill_quickly(own, x, zeros, ones):
            # It answers in the dtype of the running estimates, so half precision needs a pair to throw away.
            own[1:] = torch.stack(torch.batch_norm_update_stats(x, zeros.clone(), ones.clone(), 0.0)).numpy(force=True)
    counts, means, variances = communicator.all_gather_array(tag, own).swapaxes(0, 1)
    values = int(counts[:, 0].sum())
    if values < 2:
        raise too_few_values()
    fractions = counts[:, 0] / values
    mean = fractions @ means
    variance = fractions @ (variances + np.square(means - mean))
    return values, _like(zeros, mean), _like(zeros, variance)


def _like(example: Tensor, vector: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(vector if example.dtype is torch.float64 else vector.astype(np.float32, copy=False))
    return tensor if example.is_cpu else tensor.to(example.device, non_blocking=True)


def _fill_quickly(own: NDArray[Any], x: Tensor, zeros: Tensor, ones: Tensor) -> bool:
    """Fill in a share's mean and variance from its sums and sums of squares, and tell whether that was precise enough.

    With the channels first, this is six times as fast as torch's kernel for the statistics.
    """
    # Only with the channels first does the CPU's kernel add up in double precision, as the subtraction below needs.
    if x.stride(1) == 1 or not (x.is_cpu and x.is_contiguous()):
        return False
    squares, sums = _products_and_sums(x, x, zeros, ones)
    own[1], own[2] = sums.numpy(), squares.numpy()
    own[1:] /= own[0, 0]
    squared_mean = own[1] * own[1]
    own[2] -= squared_mean
    return bool((squared_mean <= _MOST_CANCELLATION * own[2]).all())


class _Normalize(torch.autograd.Function):
    """An autograd function that normalizes a share, and its backward pass all-reduces the sums that `dx` needs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: _Statistics) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stats = stats
        return stats.normalize(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients. Those of weight and bias are this share's alone, as for any other parameter."""
        x, weight = ctx.saved_tensors  # Which may run a checkpoint again, and so needs the function mode.
        of_x, of_weight, of_bias, _ = ctx.needs_input_grad
        dx: Tensor | None
        if torch.is_grad_enabled():
            dx, d_weight, d_bias = _differentiable_gradients(ctx.stats, dy, x, weight)
        else:
            with without_function_modes():
                dx, d_weight, d_bias = ctx.stats.gradients(dy, x, weight, of_x)
        return dx if of_x else None, d_weight if of_weight else None, d_bias if of_bias else None, None


def _differentiable_gradients(
    stats: _Statistics, dy: Tensor, x: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients from elementary operations, with the statistics recomputed so that they depend on `x`."""
    axes = [0, *range(2, x.ndim)]

    def whole_mean(values: Tensor) -> Tensor:
        return stats.communicator.all_reduce(f"{stats.tag} gradient", values.sum(axes, keepdim=True)) / stats.values

    if x.dtype not in _FULL_PRECISION:
        x, dy = x.float(), dy.float()
    centred = x - whole_mean(x)
    inverse_std = torch.rsqrt(whole_mean(centred.square()) + stats.eps)
    normal = centred * inverse_std
    scale = inverse_std if weight is None else inverse_std * _per_channel(weight, x)
    return scale * (dy - whole_mean(dy) - normal * whole_mean(dy * normal)), (dy * normal).sum(axes), dy.sum(axes)


def _affine(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias` for each channel, in one pass."""
    if not x.numel():
        return torch.empty_like(x)
    return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]


def _products_and_sums(dy: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sums of `dy * (x - mean) * scale` and of `dy` for each channel, in one pass."""
    if not x.numel():
        return torch.zeros_like(mean), torch.zeros_like(mean)
    # The weight, here `scale` again, enters only into the first result, which is not asked for.
    _, products, sums = batch_norm_backward(dy, x, scale, None, None, mean, scale, True, 0.0, (False, True, True))
    return products, sums


@remembering(256)
def _zeros_and_ones(channels: int, of_input: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(of_input, torch.float32)
    return torch.zeros(channels, dtype=dtype, device=device), torch.ones(channels, dtype=dtype, device=device)


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.ndim - 2))
