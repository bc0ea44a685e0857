"""This module protects the gradient hooks on the inputs of an autograd node that stands for a whole model."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor

from .private import gradient_hooks


def spare_hooks_from_none(tensor: Tensor) -> None:
    """Keep a tensor's hooks from being called with `None`.

    The plain model's graph would not reach an unused tensor at all. Ours does, and gives it `None` as its gradient.
    """
    spare_from_none(gradient_hooks(tensor))


def spare_from_none(hooks: dict[int, Any]) -> None:
    """Wrap each hook in a table, in place, so that it is skipped when the gradient is `None`."""
    for key, hook in hooks.items():
        if getattr(hook, "func", None) is not _unless_none:
            hooks[key] = update_wrapper(partial(_unless_none, hook), hook, assigned=())


def _unless_none(hook: Callable[[Tensor], Any], gradient: Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)
