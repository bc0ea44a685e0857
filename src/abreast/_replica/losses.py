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
    """The whole batch's mean loss, in every replica. Nothing but the exchange makes the host wait for a GPU."""
    # Not by "sum", which may overflow in half precision, nor by "mean", which a share without targets lacks.
    each = loss(scores, target, **options | {"reduction": "none"})
    counts = target != options["ignore_index"]
    if options["weight"] is not None:
        counts = options["weight"][target.long() * counts] * counts
    own = torch.stack([each.sum(dtype=torch.float64), counts.sum(dtype=torch.float64)])
    total, divisor = pool.sum("loss", own).unbind()
    return (total / divisor.detach()).to(each.dtype)
