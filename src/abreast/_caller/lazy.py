"""Giving lazy modules their shapes before a model's first call, so that this call can be split too."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn

from .._batch.tree import map_tensors
from .._mirror.copying import private_copy
from .._private_torch import is_waiting_for_shapes, materialize


class _AllDone(Exception):
    pass


def give_shapes(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A copy runs the batch, and each lazy module is initialized from its copy's input, with the same random numbers.

    Whatever goes wrong here will go wrong again in the call itself, which then runs whole and reports it.
    """
    with suppress(Exception), torch.inference_mode(False), torch.no_grad():
        twin = private_copy(model)
        pairs = zip(twin.modules(), model.modules(), strict=True)
        waiting = {copied: module for copied, module in pairs if is_waiting_for_shapes(module)}

        def initialize(copied: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if copied in waiting:
                with torch.random.fork_rng([], enabled=len(waiting) > 1):
                    materialize(waiting.pop(copied), args, kwargs)
                if not waiting:
                    raise _AllDone

        for copied in waiting:
            copied.register_forward_pre_hook(initialize, prepend=True, with_kwargs=True)
        args, kwargs = map_tensors(torch.clone, (args, kwargs))
        twin.forward(*args, **kwargs)
