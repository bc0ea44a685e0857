"""With `verify=False`, BatchNorm, torch's losses and padding still give the whole batch's results."""

import inspect
from collections.abc import Callable, Collection, Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from .._sharding import batch_norm
from .._sharding.calls import Call, operands_of
from .._sharding.collectives import Communicator
from .._sharding.functions import edited_by, traits_of
from .._sharding.rules.losses import mean_over_targets
from .._torch.modes import without_function_modes
from .._torch.operators import PACK_PADDED, PAD_PACKED, PAD_SEQUENCE

_BATCH_NORM = ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps", "cudnn_enabled")

_FILL_GRADIENTS = (Tensor.backward, torch.autograd.backward)


class NeedsTracking(Exception):
    """With `verify=False`, `forward` is about to do what must be done once, and not by every replica."""


class WholeBatchLayers(TorchFunctionMode):
    """A mode that diverts the few torch functions that look at the whole batch to forms that combine the shares.

    Losses that divide by a multiple of the rows are not among them, since the shares' means can be averaged afterwards.
    """

    def __init__(self, communicator: Communicator, parameters: Collection[Tensor] = ()) -> None:
        """Any change to one of the `parameters` raises `NeedsTracking` before it is made."""
        super().__init__()
        self._communicator, self._parameters = communicator, parameters

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Collection[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if self._parameters and (kwargs or (traits := traits_of(func)).edits or traits.name == "data="):
            self._refuse_edits(func, args, kwargs or {})
        divert = _DIVERSIONS.get(func)
        if divert is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        return divert(self, func, *args, **(kwargs or {}))

    @cached_property
    def _storages(self) -> set[UntypedStorage]:
        return {it.untyped_storage() for it in self._parameters}

    def _refuse_edits(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        traits, edited = traits_of(func), list[Tensor]()
        if func in _FILL_GRADIENTS:
            raise NeedsTracking("with verify=False, forward runs a backward pass")
        if traits.name == "data=" or kwargs.get("max_norm") is not None:
            edited = [args[0 if traits.name == "data=" else 1]]
        elif traits.edits or "out" in kwargs:
            edited = edited_by(traits, Call(func, args, kwargs, operands_of(kwargs)))
        if any(it.layout == torch.strided and it.untyped_storage() in self._storages for it in edited):
            raise NeedsTracking("with verify=False, forward edits a parameter in place")

    # torch passes a Python function's arguments on in one fixed form, whichever way the user wrote them.

    def _batch_norm(self, func: Any, x: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any) -> Any:
        if not options["training"] or options["eps"] <= 0:  # The second is torch's to refuse.
            return func(x, mean, variance, **options)
        weight, bias, momentum, eps = options["weight"], options["bias"], options["momentum"], options["eps"]
        return batch_norm.batch_norm(self._communicator, x, weight, bias, mean, variance, momentum, eps)

    def _bare_batch_norm(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(_BATCH_NORM, args, strict=False)) | kwargs
        if not named["training"]:
            return func(*args, **kwargs)
        return batch_norm.batch_norm(
            self._communicator, *(named[name] for name in (*_BATCH_NORM[:5], "momentum", "eps"))
        )

    def _loss(self, func: Any, scores: Tensor, target: Tensor, **options: Any) -> Any:
        is_modern = options["size_average"] is None and options["reduce"] is None
        if not is_modern or options["reduction"] != "mean" or target.is_floating_point():
            return func(scores, target, **options)
        terms = func(scores, target, **options | {"reduction": "none"})
        return mean_over_targets(self._communicator, terms, target, options["weight"], options["ignore_index"])

    def _pack_padded(self, func: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
        # A caller without a GPU has no way to keep one argument off a replica's, and torch wants this one here.
        return func(x, lengths.cpu(), batch_first)

    def _longest(self, length: int) -> int:
        return int(self._communicator.all_gather_array(self._communicator.next_tag("padding"), np.array(length)).max())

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
    F.batch_norm: WholeBatchLayers._batch_norm,
    torch.batch_norm: WholeBatchLayers._bare_batch_norm,
    F.cross_entropy: WholeBatchLayers._loss,
    F.nll_loss: WholeBatchLayers._loss,
    PACK_PADDED: WholeBatchLayers._pack_padded,
    PAD_PACKED: WholeBatchLayers._pad_packed,
    PAD_SEQUENCE: WholeBatchLayers._pad_sequence,
    torch.autograd.backward: WholeBatchLayers._backward,
}


FUSED_LAYERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
"""In inference these take a fused path, which any function mode makes them leave. At padding it gives other values."""


def has_fused_path(module: nn.Module) -> bool:
    return any(inspect.getattr_static(type(module), "forward") is layer.forward for layer in FUSED_LAYERS)


def keep_fused(modules: Iterable[nn.Module]) -> None:
    """Keep a worker's copies of those layers on their fused path."""
    for module in filter(has_fused_path, modules):
        if not module.training:
            vars(module)["forward"] = partial(without_modes, module.forward)


def without_modes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with without_function_modes():
        return function(*args, **kwargs)
