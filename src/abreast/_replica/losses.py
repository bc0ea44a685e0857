"""Mean losses whose divisor is not the number of rows: the number of targets not ignored, or their class weights.

torch's other losses divide by a multiple of the rows, so the shares' means need only be averaged afterwards.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .pool import Pool


def takes_mean_over_targets(target: Tensor, options: dict[str, Any]) -> bool:
    """Whether a call of `F.cross_entropy` or `F.nll_loss` is one for `mean_over_targets`."""
    is_modern = options["size_average"] is None and options["reduce"] is None
    return is_modern and options["reduction"] == "mean" and not target.is_floating_point()


def mean_over_targets(
    pool: Pool, loss: Callable[..., Tensor], scores: Tensor, target: Tensor, options: dict[str, Any]
) -> Tensor:
    """The whole batch's mean loss, in every replica."""
    counted = target != options["ignore_index"]
    divisor = float(counted.sum() if options["weight"] is None else options["weight"][target[counted].long()].sum())
    # By way of the mean, since a sum may overflow in half precision. A share without targets has no mean.
    local = loss(scores, target, **options | {"reduction": "mean" if divisor else "sum"})
    total = local.double() * (divisor or 1)
    total, divisors = pool.sum("loss", torch.stack([total, total.new_tensor(divisor)])).unbind()
    return (total / divisors.detach()).to(local.dtype)
