"""These forms of BatchNorm and of reductions give the whole batch's results on plain shares, and can be compiled."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._sharding.collectives import current_communicator
from .._sharding.rules.losses import target_weights
from .._torch.compilers import never_compile, show_cross_entropy_to_modes
from .._torch.private import without_function_modes

_LOSSES_OVER_TARGETS = ("cross_entropy", "nll_loss")
_LOSSES_OF_DISTANCE = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_LOSSES = (*_LOSSES_OVER_TARGETS, *_LOSSES_OF_DISTANCE, "binary_cross_entropy", "binary_cross_entropy_with_logits")
_TOTALS = ("mean", "sum")
_PARAMETERS = {
    function: {name: it.default for name, it in inspect.signature(getattr(F, function)).parameters.items()}
    for function in ("batch_norm", *_LOSSES)
}


@cache
def _define_operator() -> None:
    """To the compiler, an all-reduce is an operator. It may reorder them, so each has a number that must match."""

    @torch.library.custom_op("abreast::all_reduce", mutates_args=())
    def all_reduce(tensor: Tensor, number: int) -> Tensor:
        communicator = current_communicator()
        assert communicator is not None
        with without_function_modes():
            if communicator.is_on_device(tensor):
                flat = communicator.all_reduce_on_device(
                    f"compiled {number}", tensor.flatten().to(torch.float64, copy=True)
                )
                return flat.to(tensor.dtype).view(tensor.shape)
            total = communicator.all_reduce_array(f"compiled {number}", tensor.double().numpy(force=True))
            return torch.tensor(total, dtype=tensor.dtype, device=tensor.device)

    all_reduce.register_fake(lambda tensor, number: tensor.new_empty(tensor.shape))
    all_reduce.register_autograd(
        lambda ctx, gradient: (all_reduce(gradient, -ctx.number), None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "number", inputs[1]),
    )


def _by_name(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = _PARAMETERS[func.__name__]
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def is_diverted(func: Any, args: Any, kwargs: dict[str, Any], is_tracked: bool = True) -> bool:
    """Tell whether `CompiledLayers` takes a call to be over the whole batch."""
    name = getattr(func, "__name__", "")
    if name not in _PARAMETERS:
        is_total = is_tracked and name in _TOTALS and len(args) == 1 and not kwargs
        return is_total and args[0].ndim > 0 and not args[0].is_complex()
    if func.__module__ != "torch.nn.functional":  # Builtins have these names too.
        return False
    named = _by_name(func, args, kwargs)
    if name == "batch_norm":
        return bool(named["training"])
    is_modern = named.get("size_average") is None and named.get("reduce") is None
    if not is_tracked:  # The caller then joins the shares' means and sums.
        return is_modern and _has_classes(func, named) and named["reduction"] == "mean"
    is_weighted = name in _LOSSES_OF_DISTANCE and named.get("weight") is not None
    return is_modern and not is_weighted and named["reduction"] in _TOTALS


def _has_classes(func: Any, named: dict[str, Any]) -> bool:
    return func.__name__ in _LOSSES_OVER_TARGETS and not named["target"].is_floating_point()


class CompiledLayers(TorchFunctionMode):
    """The compiler traces this mode along with the model, so the diverted forms become part of the graph."""

    def __init__(self, is_tracked: bool) -> None:
        super().__init__()
        _define_operator()
        show_cross_entropy_to_modes()
        self._is_tracked = is_tracked
        self._count = 0
        self.diversions = 0

    @partial(never_compile, nor_its_callees=True)
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_diverted(func, args, kwargs, self._is_tracked):
            return func(*args, **kwargs)
        self.diversions += 1
        if func.__name__ in _TOTALS:
            return self._total(args[0], None, func.__name__ == "mean")
        named = _by_name(func, args, kwargs)
        if func.__name__ == "batch_norm":
            return self._batch_norm(named.pop("input"), **named)
        terms, counts = func(**{**named, "reduction": "none"}), None
        if _has_classes(func, named):
            counts = target_weights(named["target"], named["weight"], named["ignore_index"])
        return self._total(terms, counts, named["reduction"] == "mean")

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        self._count += 1
        total: Tensor = torch.ops.abreast.all_reduce(tensor, self._count)
        return total

    def _total(self, terms: Tensor, counts: Tensor | None, is_mean: bool) -> Tensor:
        own = terms.sum(dtype=torch.float64)
        count = torch.full_like(own, terms.numel()) if counts is None else counts.sum(dtype=torch.float64)
        both = self._all_reduce(torch.stack([own, count]))
        total = both[0] / both[1].detach() if is_mean else both[0]
        return total.to(terms.dtype if terms.is_floating_point() else torch.int64)

    def _batch_norm(self, x: Tensor, running_mean: Any, running_var: Any, **options: Any) -> Tensor:
        axes, shape = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        own_variance, own_mean = (it.double() for it in torch.var_mean(wide, axes, correction=0))
        own_count = torch.full_like(own_mean, x.numel() // x.shape[1])
        count, total = self._all_reduce(torch.stack([own_count, own_count * own_mean])).unbind()
        mean = total / count.detach()
        variance = self._all_reduce(own_count * (own_variance + (own_mean - mean).square())) / count.detach()
        with torch.no_grad():
            for estimate, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
                if estimate is not None:
                    estimate.copy_(estimate + options["momentum"] * (new - estimate))
        scale = torch.rsqrt(variance + options["eps"]).to(wide.dtype)
        scale = scale if options["weight"] is None else scale * options["weight"]
        output = (wide - mean.to(wide.dtype).view(shape)) * scale.view(shape)
        return (output if options["bias"] is None else output + options["bias"].view(shape)).to(x.dtype)
