"""Each replica draws the dropout masks for its own rows, from one seed that the caller has drawn for the call."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch.rng import seed_torch
from .calls import Call
from .masks import CHEAPER_FORMS

RECURRENT_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_MIXING_ROUNDS = 24
"""SFC64 drops this many numbers, so that states which differ in a few bits give unrelated streams."""


class _OwnSeeder:
    """A `MaskSeeder` with generators of its own."""

    def __init__(self, rank: int) -> None:
        self.seed = 0
        self._rank = rank
        self._bits = np.random.SFC64(0)
        self._numpy, self._torch = np.random.Generator(self._bits), torch.Generator("cpu")

    def numpy_generator(self) -> np.random.Generator:
        words = self.seed, self._rank, self.seed, 1
        state: Any = {"bit_generator": "SFC64", "state": {"state": words}, "has_uint32": 0, "uinteger": 0}
        self._bits.state = state
        self._bits.random_raw(_MIXING_ROUNDS)
        return self._numpy

    def torch_generator(self) -> torch.Generator:
        return self._torch.manual_seed(self.seed + self._rank)


@lru_cache(maxsize=64)
def _seeder(rank: int, thread: int) -> _OwnSeeder:
    """Keep a seeder for each thread, since making one takes longer than a small mask does."""
    return _OwnSeeder(rank)


def call_with_own_masks(rank: int, seed: int, call: Call, parts: Sequence[Tensor]) -> Any:
    """Call the function on `parts` so that it draws masks which no other replica gets, in a cheaper form if it has one.

    The forms give different masks. So the choice must not depend on what differs when a checkpoint recomputes the call,
    such as the grad mode.
    """
    args, kwargs = call.arguments(parts)
    if (form := CHEAPER_FORMS.get(call.func)) is not None:
        seeder = _seeder(rank, threading.get_ident())
        seeder.seed = seed
        if (result := form(seeder, *args, **kwargs)) is not None:
            return result
    seed_masks(rank, seed, parts[0].device)
    return call.func(*args, **kwargs)


def seed_masks(rank: int, seed: int, device: torch.device) -> None:
    """Seed a worker's generator for torch's own dropout. The caller's is the user's, and is only ever drawn from."""
    if rank:
        seed_torch(seed + rank, device)


@contextmanager
def without_drawing(device: torch.device) -> Iterator[None]:
    """Surround a dry run of dropout. It happens only once for each plan, so it must not show in later draws."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield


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
