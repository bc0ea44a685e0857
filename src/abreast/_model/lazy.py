"""This module gives lazy modules their shapes before a model's first call, so that this call can be split too."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from .._batch.tree import map_tensors
from .._errors import tolerating
from .._integrations.torch_geometric import is_lazy_layer
from .._torch.private import is_waiting_for_shapes, materialize
from .._torch.rng import preserved
from .copying import private_copy


class _AllDone(Exception):
    """The last lazy module has been initialized, so the rest of the copy's forward pass can be skipped."""


def is_lazy(module: nn.Module) -> bool:
    """Tell whether a module has yet to learn its parameters' shapes from an input."""
    return is_waiting_for_shapes(module) or is_lazy_layer(module)


def _initialize(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if is_lazy_layer(module):
        module.initialize_parameters(module, args)
    else:
        materialize(module, args, kwargs)


def initialize_lazy_modules(
    model: nn.Module, device: torch.device, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Initialize the model's lazy modules by running the batch through a copy of it.

    Each is initialized from its copy's input, with the same random numbers. Whatever goes wrong here, other than a
    lack of memory, will go wrong again in the call itself, which then runs whole and reports it.
    """
    with tolerating(Exception), torch.inference_mode(False), torch.no_grad():
        twin = private_copy(model)
        pairs = zip(twin.modules(), model.modules(), strict=True)
        waiting = {copied: module for copied, module in pairs if is_lazy(module)}

        def initialize(copied: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if copied in waiting:
                with preserved(device) if len(waiting) > 1 else nullcontext():
                    _initialize(waiting.pop(copied), args, kwargs)
                if not waiting:
                    raise _AllDone

        for copied in waiting:
            copied.register_forward_pre_hook(initialize, prepend=True, with_kwargs=True)
        args, kwargs = map_tensors(torch.clone, (args, kwargs))
        getattr(twin, method)(*args, **kwargs)
