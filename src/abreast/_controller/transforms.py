"""A transform such as `vmap` wraps its tensors where no function mode sees it, so it is given whole ones."""

from collections.abc import Callable
from typing import Any

from .._torch.private import with_saved_tensor_hooks_allowed
from .tensors import current


def enter_transform(enter: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function of torch's that begins a transform, or forward-mode AD."""
    if (controller := current.controller) is not None:
        with controller.paused(), with_saved_tensor_hooks_allowed():
            controller.configure()
            if not controller.is_intercepted:
                controller.work.function = "a transform such as vmap or forward-mode AD"
                controller.make_all_whole()  # The transformed function may close over any of them.
                controller.before_unseen_code()
    return enter(*args, **kwargs)
