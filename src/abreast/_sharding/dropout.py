"""Each replica draws the dropout masks for its own rows, from one seed that the caller has drawn for the call."""

from collections.abc import Callable
from typing import Any

import torch

from .._torch.devices import GPU
from .._torch.rng import seed_torch
from .calls import Call, operands_of
from .context import Context
from .functions import traits_of
from .masks import CHEAPER_FORMS

RECURRENT_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def with_own_masks(context: Context, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function so that it draws masks which no other replica gets, in a cheaper form if it has one.

    The forms give different masks. So the choice must not depend on what differs when a checkpoint recomputes the call,
    such as the grad mode.
    """
    form = CHEAPER_FORMS.get(func)
    if form is not None and (result := form(context.mask_generator, *args, **kwargs)) is not None:
        return result
    if context.rank:
        seed_masks(context.rank, context.seed, operands_of(args, kwargs)[0].device)
    return func(*args, **kwargs)


def seed_masks(rank: int, seed: int, device: torch.device) -> None:
    """Seed a worker's generator for torch's own dropout. The caller's is the user's, and is only ever drawn from."""
    if rank:
        seed_torch(seed + rank, device)


def without_drawing(call: Call, device: torch.device) -> Call:
    """Return a call that draws nothing, and whose results are laid out like this one's.

    It drops every element where a probability of zero would return the operand, or choose another kernel.
    """
    if not uses_dropout(name := traits_of(call.func).name, call):
        return call
    if name in RECURRENT_LAYERS:
        return call._replace(args=[0.0 if type(value) is float else value for value in call.args])
    position, keyword, p = (1, "p", 1.0) if "dropout" in name else (4, "dropout_p", float(device.type != GPU))
    if keyword in call.kwargs:
        return call._replace(kwargs=call.kwargs | {keyword: p})
    return call._replace(args=[*call.args[:position], p, *call.args[position + 1 :]])


def uses_dropout(name: str, call: Call) -> bool:
    """Tell whether a call draws dropout masks."""

    def argument(position: int, keyword: str) -> Any:
        return call.args[position] if len(call.args) > position else call.kwargs.get(keyword, 0)

    if name in RECURRENT_LAYERS:
        layers = 5 if isinstance(argument(3, "params"), list | tuple) else 4  # A packed sequence has its sizes second.
        return bool(
            argument(layers, "num_layers") > 1 and argument(layers + 1, "dropout") and argument(layers + 2, "train")
        )
    if name == "scaled_dot_product_attention":
        return bool(argument(4, "dropout_p"))
    return "dropout" in name and bool(argument(2, "train") and 0 < argument(1, "p") < 1)
