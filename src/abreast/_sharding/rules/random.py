"""For random functions, each replica draws what the plain model draws and keeps its part. Only dropout differs."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..registry import Labels, Operand, handler, labels
from ..tensor import Sharded
from .common import broadcast, leading

if TYPE_CHECKING:
    from ..tracker import Tracker


@labels("dropout alpha_dropout", in_place=True)
def dropout(input: Operand, p: float, train: bool) -> Labels:
    return Labels({input: broadcast(input)}, draws=train and 0 < p < 1)


@labels("feature_dropout feature_alpha_dropout", in_place=True)
def feature_dropout(input: Operand, p: float, train: bool) -> Labels:
    return Labels({input: leading(input, 2)}, draws=train and 0 < p < 1)


@handler(
    "rand_like randn_like randint_like normal_ uniform_ bernoulli_ exponential_ random_ cauchy_ geometric_ log_normal_"
)
def draw(tracker: "Tracker", func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Draw the whole tensor and keep this replica's part. Only the input's shape is read, so nothing is gathered."""
    if type(input) is not Sharded or any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
        return NotImplemented
    spec = input.spec
    blank = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device)
    drawn = func(blank, *args, **kwargs)
    part = spec.placement.part(drawn.detach(), tracker.rank)
    if drawn is blank:
        input.local.copy_(part.reshape(input.local.shape))
        return input
    result = Sharded.around(part.clone(), spec.shape, spec.placement, drawn.stride())
    result.local.requires_grad_(drawn.requires_grad)
    return result
