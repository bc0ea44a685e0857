"""Each replica draws the dropout masks for its own rows, while its generator stays in step with the others'."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch.devices import GPU
from .._torch.gpu_generator import leap, seeded_apart
from .._torch.private import active_functorch_transform
from .calls import Call
from .masks import CHEAPER_FORMS

RECURRENT_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")

_MIXING_ROUNDS = 24
"""SFC64 drops this many numbers, so that states which differ in a few bits give unrelated streams."""


def _next_seed() -> int:
    """Draw from the default generator. Every replica does so once for each call that may draw masks."""
    return int(torch.randint(1 << 62, (), device="cpu"))


class _OwnSeeder:
    """This `MaskSeeder` leaves the default generator's state in place, and so need not save and restore it."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._bits = np.random.SFC64(0)
        self._numpy, self._torch = np.random.Generator(self._bits), torch.Generator("cpu")

    def numpy_generator(self) -> np.random.Generator:
        words = (seed := _next_seed()), self._rank, seed, 1
        state: Any = {"bit_generator": "SFC64", "state": {"state": words}, "has_uint32": 0, "uinteger": 0}
        self._bits.state = state
        self._bits.random_raw(_MIXING_ROUNDS)
        return self._numpy

    def torch_generator(self) -> torch.Generator:
        return self._torch.manual_seed(_next_seed() + self._rank)


@lru_cache(maxsize=64)
def _seeder(rank: int, thread: int) -> _OwnSeeder:
    """Keep a seeder for each thread, since making one takes longer than a small mask does."""
    return _OwnSeeder(rank)


def call_with_own_masks(rank: int, call: Call, parts: Sequence[Tensor]) -> Any:
    """Call the function on `parts` as under `own_masks`, in a cheaper form if it has one.

    The forms give different masks. So the choice must not depend on what differs when a checkpoint recomputes the call,
    such as the grad mode, saved-tensor hooks or a mode that is on around the checkpoint.
    """
    args, kwargs = call.arguments(parts)
    form = None if active_functorch_transform() else CHEAPER_FORMS.get(call.func)
    if form is not None and (result := form(_seeder(rank, threading.get_ident()), *args, **kwargs)) is not None:
        return result
    with own_masks(rank, parts[0].device):
        return call.func(*args, **kwargs)


@contextmanager
def own_masks(rank: int, device: torch.device, advance: bool = True) -> Iterator[None]:
    """Make the default generator give numbers that no other replica gets, and then resume in step with all of them.

    The seed is drawn from the CPU's generator. So seeding it repeats the masks, and so does restoring its state,
    which activation checkpointing relies on. Without `advance`, the generator is left just as it was.
    """
    seed = _next_seed() if advance else 0
    if device.type == GPU:
        if advance:
            leap(device)
        with seeded_apart(device, seed + rank):
            yield
        return
    generator = torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed + rank)
    try:
        yield
    finally:
        generator.set_state(state)


def uses_dropout(name: str, call: Call) -> bool:
    """Tell whether a call may draw dropout masks."""
    if name in RECURRENT_LAYERS:
        return any(type(value) is float and value > 0 for value in call.args)
    if name == "scaled_dot_product_attention":
        return bool(call.args[4] if len(call.args) > 4 else call.kwargs.get("dropout_p"))
    return "dropout" in name and bool(call.args[2] if len(call.args) > 2 else call.kwargs.get("train", True))
