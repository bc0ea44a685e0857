"""Diverting the torch functions that look at the whole batch to their pooled forms."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from . import batch_norm, losses
from .pool import Pool


class Pooling(TorchFunctionMode):
    """Costs a few microseconds for every torch function, so it is on only for models that need it."""

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Collection[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        divert = _DIVERSIONS.get(func)
        if divert is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        return divert(self, func, *args, **(kwargs or {}))

    # torch passes a Python function's arguments on in one fixed form, whichever way the user wrote them.

    def _batch_norm(self, func: Any, x: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any) -> Any:
        if not options["training"] or options["eps"] <= 0:  # The second is torch's to refuse.
            return func(x, mean, variance, **options)
        weight, bias, momentum, eps = options["weight"], options["bias"], options["momentum"], options["eps"]
        return batch_norm.batch_norm(self._pool, x, weight, bias, mean, variance, momentum, eps)

    def _loss(self, func: Any, scores: Tensor, target: Tensor, **options: Any) -> Any:
        if not losses.takes_mean_over_targets(target, options):
            return func(scores, target, **options)
        return losses.mean_over_targets(self._pool, func, scores, target, options)

    def _backward(self, func: Any, roots: tuple[Any, ...], **options: Any) -> Any:
        # A mode is off while it handles a function, and this one may run checkpointed layers again. Given edges
        # instead of tensors, it does not come back here, so the mode can be on.
        edges = [get_gradient_edge(root) if isinstance(root, Tensor) else root for root in roots]
        if options["inputs"]:
            return func(roots, **options)
        with self:
            return func(edges, **options)


_DIVERSIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.batch_norm: Pooling._batch_norm,
    F.cross_entropy: Pooling._loss,
    F.nll_loss: Pooling._loss,
    torch.autograd.backward: Pooling._backward,
}
