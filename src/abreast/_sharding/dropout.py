"""Each replica draws the dropout masks for its own rows, from one seed that the caller has drawn for the call."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._torch.rng import gpu_generator_preserved, seed_torch
from .calls import Call, tensors_in
from .functions import traits_of
from .masks import CHEAPER_FORMS

if TYPE_CHECKING:
    from .tracker import Tracker

RECURRENT_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_MIXING_ROUNDS = 24
"""SFC64 drops this many numbers, so that states which differ in a few bits give unrelated streams."""


def reseed(generator: np.random.Generator, seed: int, rank: int) -> np.random.Generator:
    """Give a generator of SFC64's bits a stream that no other seed or rank has. That is quicker than making one."""
    words = seed, rank, seed, 1
    generator.bit_generator.state = {
        "bit_generator": "SFC64",
        "state": {"state": words},
        "has_uint32": 0,
        "uinteger": 0,
    }
    generator.bit_generator.random_raw(_MIXING_ROUNDS)
    return generator


def with_own_masks(tracker: "Tracker", func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function so that it draws masks which no other replica gets, in a cheaper form if it has one.

    The forms give different masks. So the choice must not depend on what differs when a checkpoint recomputes the call,
    such as the grad mode.
    """
    form = CHEAPER_FORMS.get(func)
    if form is not None and (result := form(tracker.mask_generator, *args, **kwargs)) is not None:
        return result
    if tracker.rank:
        seed_masks(tracker.rank, tracker.seed, tensors_in([None, *args, *kwargs.values()])[0].device)
    return func(*args, **kwargs)


def seed_masks(rank: int, seed: int, device: torch.device) -> None:
    """Seed a worker's generator for torch's own dropout. The caller's is the user's, and is only ever drawn from."""
    if rank:
        seed_torch(seed + rank, device)


def without_drawing(call: Call, device: torch.device) -> tuple[Call, AbstractContextManager[None]]:
    """Return the call and the context for a dry run, which happens only once for each plan and must not show in draws.

    Setting the CPU's generator back would make another thread's draws repeat. So there it drops every element.
    """
    if not uses_dropout(name := traits_of(call.func).name, call):
        return call, nullcontext()
    if name in RECURRENT_LAYERS:  # Their dropout would use up cuDNN's own state.
        return call._replace(args=[0.0 if type(value) is float else value for value in call.args]), nullcontext()
    if device.type not in ("cpu", "meta"):
        return call, gpu_generator_preserved(device)
    position, keyword = (1, "p") if "dropout" in name else (4, "dropout_p")
    if keyword in call.kwargs:
        return call._replace(kwargs=call.kwargs | {keyword: 1.0}), nullcontext()
    return call._replace(args=[*call.args[:position], 1.0, *call.args[position + 1 :]]), nullcontext()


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
