"""Diverting the torch functions that look at the whole batch to their pooled forms."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from .._errors import users_line
from .._private_torch import PACK_PADDED, PAD_PACKED, PAD_SEQUENCE, without_function_modes
from . import batch_norm, losses
from .pool import Pool

_BATCH_NORM = ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps", "cudnn_enabled")


class Pooling(TorchFunctionMode):
    """Costs a few microseconds for every torch function, so it is on only for models that need it.

    It leaves alone the calls on the `exempt` lines, which run once for each row. If given `lines`, it counts there
    how often each line has called.
    """

    def __init__(self, pool: Pool, exempt: frozenset[str], lines: Counter[str] | None = None) -> None:
        super().__init__()
        self._pool = pool
        self._exempt = exempt
        self._lines = lines

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Collection[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        divert = _DIVERSIONS.get(func)
        if divert is None or self._is_exempt():
            return func(*args, **kwargs) if kwargs else func(*args)
        return divert(self, func, *args, **(kwargs or {}))

    def _is_exempt(self) -> bool:
        if self._lines is not None:
            self._lines[users_line()] += 1
        return bool(self._exempt) and users_line() in self._exempt

    # torch passes a Python function's arguments on in one fixed form, whichever way the user wrote them.

    def _batch_norm(self, func: Any, x: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any) -> Any:
        if not options["training"] or options["eps"] <= 0:  # The second is torch's to refuse.
            return func(x, mean, variance, **options)
        weight, bias, momentum, eps = options["weight"], options["bias"], options["momentum"], options["eps"]
        return batch_norm.batch_norm(self._pool, x, weight, bias, mean, variance, momentum, eps)

    def _bare_batch_norm(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(_BATCH_NORM, args, strict=False)) | kwargs
        if not named["training"]:
            return func(*args, **kwargs)
        return batch_norm.batch_norm(self._pool, *(named[name] for name in (*_BATCH_NORM[:5], "momentum", "eps")))

    def _loss(self, func: Any, scores: Tensor, target: Tensor, **options: Any) -> Any:
        if not losses.takes_mean_over_targets(target, options):
            return func(scores, target, **options)
        return losses.mean_over_targets(self._pool, func, scores, target, options)

    def _pack_padded(self, func: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
        # A caller without a GPU has no way to keep one argument off a replica's, and torch wants this one here.
        return func(x, lengths.cpu(), batch_first)

    def _longest(self, length: int) -> int:
        return int(self._pool.gather(self._pool.next_tag("padding"), np.array(length)).max())

    def _pad_packed(self, func: Any, data: Tensor, sizes: Tensor, batch_first: bool, value: float, length: int) -> Any:
        return func(data, sizes, batch_first, value, self._longest(length))

    def _pad_sequence(self, func: Any, rows: Iterable[Tensor], batch_first: bool, *options: Any) -> Any:
        rows = list(rows)
        own = max(map(len, rows))
        if (length := self._longest(own)) == own:
            return func(rows, batch_first, *options)
        padded = func([*rows, rows[0].new_zeros(length, *rows[0].shape[1:])], batch_first, *options)
        return padded.narrow(0 if batch_first else 1, 0, len(rows)).contiguous()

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
    torch.batch_norm: Pooling._bare_batch_norm,
    F.cross_entropy: Pooling._loss,
    F.nll_loss: Pooling._loss,
    PACK_PADDED: Pooling._pack_padded,
    PAD_PACKED: Pooling._pad_packed,
    PAD_SEQUENCE: Pooling._pad_sequence,
    torch.autograd.backward: Pooling._backward,
}


def keep_fast_paths(modules: Iterable[Any]) -> None:
    """Under any mode `TransformerEncoder` would leave its eval path, which gives other values for the padding."""
    for module in modules:
        if isinstance(module, nn.TransformerEncoder) and inspect.ismethod(module.forward):
            vars(module)["forward"] = partial(_unseen_in_eval, module, module.forward)


def _unseen_in_eval(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if module.training:
        return forward(*args, **kwargs)
    with without_function_modes():
        return forward(*args, **kwargs)
