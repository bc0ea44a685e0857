"""Noticing that a parallelized model's parts are trained while the model itself is never called."""

import warnings
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from .._errors import NotSplitWarning, users_stack_level
from .._private_torch import after_backward


def watch_for_bypass(model: nn.Module) -> Callable[[], None]:
    """Warn, once, if a gradient reaches one of the model's children before the returned function is called."""
    name, trained = type(model).__name__, dict[str, int]()

    def stop() -> None:
        while hooks:
            hooks.pop().remove()

    def warn() -> None:
        stop()
        child = max(trained, key=trained.__getitem__)
        warnings.warn(
            f"{name}.{child} is being trained, but {name} itself has not been called, so nothing is split. "
            f"Parallelize the module that your step calls: abreast.parallelize(model.{child}).",
            NotSplitWarning,
            stacklevel=users_stack_level(),
        )

    def note(child: str, size: int, _: Tensor) -> None:
        if not trained:
            after_backward(warn)  # By then it is known which is the largest of those in use.
        trained[child] = size

    hooks = []
    for child, module in _callable_children(model).items():
        if weights := [it for it in module.parameters() if it.requires_grad and not nn.parameter.is_lazy(it)]:
            hook = partial(note, child, sum(map(Tensor.numel, weights)))
            hooks.append(max(weights, key=Tensor.numel).register_post_accumulate_grad_hook(hook))
    return stop


def _callable_children(model: nn.Module) -> dict[str, nn.Module]:
    """By the expression that leads to each. A `ModuleList` has no `forward`, so its items stand in for it."""
    found = {}
    for name, child in model.named_children():
        if type(child).forward is not nn.Module.forward:
            found[name] = child
            continue
        for inner, module in _callable_children(child).items():
            found[f"{name}[{inner}]" if inner.isdigit() else f"{name}.{inner}"] = module
    return found
