"""On GPUs, BatchNorm gets the whole batch's statistics from `SyncBatchNorm`'s kernels, and the host never waits."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import too_few_values
from .collectives import Communicator

_LAYOUTS = torch.contiguous_format, torch.channels_last, torch.channels_last_3d


class Statistics(NamedTuple):
    """The whole batch's statistics for one run of a layer. The tag is that of their all-gather."""

    communicator: Communicator
    tag: str
    counts: Tensor
    """The number of values in each channel of each share."""
    mean: Tensor
    inverse_std: Tensor
    eps: float

    @property
    def values(self) -> Tensor:
        return self.counts.sum()

    def normalize(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if not x.numel():
            return torch.empty_like(x)
        weight, bias = (None if it is None else it.to(self.mean.dtype).contiguous() for it in (weight, bias))
        return torch.batch_norm_elemt(_dense(x), weight, bias, self.mean, self.inverse_std, self.eps)

    def gradients(self, dy: Tensor, x: Tensor, weight: Tensor | None, of_x: bool) -> tuple[Tensor | None, ...]:
        """Return the gradients of `x` (if `of_x`), the weight and the bias, without a graph."""
        mean, inverse_std = self.mean, self.inverse_std
        weight = torch.ones_like(mean) if weight is None else weight.to(mean.dtype).contiguous()
        if x.numel():
            x, dy = _dense(x), _dense(dy)
            *sums, d_weight, d_bias = torch.batch_norm_backward_reduce(
                dy, x, mean, inverse_std, weight, True, True, True
            )
        else:
            *sums, d_weight, d_bias = mean.new_zeros(4, len(mean))
        if not of_x:
            return None, d_weight, d_bias
        of_dy, of_products = self.communicator.all_reduce_on_device(f"{self.tag} backward", torch.cat(sums)).chunk(2)
        if not x.numel():
            return torch.empty_like(x), d_weight, d_bias
        counts = self.counts.to(torch.int32)
        dx = torch.batch_norm_backward_elemt(dy, x, mean, inverse_std, weight, of_dy, of_products, counts)
        return dx, d_weight, d_bias


def statistics(
    communicator: Communicator,
    tag: str,
    x: Tensor,
    estimates: tuple[Tensor | None, Tensor | None],
    momentum: float,
    eps: float,
    may_lack_rows: bool,
) -> Statistics:
    """All-gather the shares' statistics, combine them, and move the running mean and variance towards the result."""
    channels, dtype = x.shape[1], torch.promote_types(x.dtype, torch.float32)
    count = x.new_full((1,), x.numel() // channels, dtype=dtype)
    own = torch.batch_norm_stats(_dense(x), eps) if x.numel() else (count.new_ones(2 * channels),)
    table = communicator.all_gather_on_device(tag, torch.cat([*own, count]))
    if may_lack_rows:  # The kernel divides by the counts so far, so the first must not be zero.
        table = table.index_select(0, table[:, -1].argsort(stable=True, descending=True))
    means, inverse_stds, counts = table.split([channels, channels, 1], 1)
    counts = counts.flatten().contiguous()
    # Only a replica with next to no values has to wait for this answer, and if it is yes, then all are such.
    if may_lack_rows and x.numel() < 2 * channels and counts.sum() < 2:
        raise too_few_values()

    # The kernel takes the counts in the dtype of the estimates, and half precision cannot hold them.
    wide = [count.new_ones(channels) if it is None else it.to(dtype).contiguous() for it in estimates]
    mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
        x, means, inverse_stds, wide[0], wide[1], momentum, eps, counts
    )
    for estimate, updated in zip(estimates, wide, strict=True):
        if estimate is not None and estimate is not updated:
            estimate.data.copy_(updated)  # Like torch's kernel, this bumps no version.
    return Statistics(communicator, tag, counts, mean, inverse_std, eps)


def _dense(tensor: Tensor) -> Tensor:
    return tensor if any(tensor.is_contiguous(memory_format=it) for it in _LAYOUTS) else tensor.contiguous()
