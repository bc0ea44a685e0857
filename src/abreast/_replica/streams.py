"""The random streams of torch, NumPy and `random`.

Replica 0 draws from the caller's own. A worker's are seeded on every call from the state of the caller's, so the
user's seeding, saving and restoring of those governs all replicas, and abreast has no random state of its own.
"""

import ctypes
import pickle
import random
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

_MT19937_BYTES = 625 * 4
_numpy_generator: Callable[[], Any] = np.random.get_bit_generator  # type: ignore[attr-defined]


class Streams:
    """The state of this process's streams at one moment."""

    def __init__(self) -> None:
        self._torch = torch.get_rng_state()
        self._python = random.getstate()
        self._numpy = _numpy_state()

    def seeds(self, replicas: int) -> list[int]:
        """A different seed for each replica, determined by the state."""
        digest = zlib.crc32(self._numpy, zlib.crc32(self._torch.numpy().data)), hash(self._python[1])
        return [hash((*digest, rank)) for rank in range(replicas)]

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        random.setstate(self._python)
        generator = _numpy_generator()
        if type(generator) is np.random.MT19937:
            ctypes.memmove(generator.ctypes.state_address, self._numpy, _MT19937_BYTES)
        else:
            generator.state = pickle.loads(self._numpy)


def _numpy_state() -> bytes:
    generator = _numpy_generator()
    if type(generator) is np.random.MT19937:
        # `get_state` copies word by word, and would take longer than all else in a small call.
        return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    return pickle.dumps(generator.state)


def _draw_torch() -> float:
    return torch.rand((), dtype=torch.float64).item()


_DRAWS: tuple[Callable[[], float], ...] = (_draw_torch, np.random.random, random.random)


def restart(seed: int) -> None:
    # Different numbers, since the three are one algorithm and could otherwise repeat each other.
    torch.default_generator.manual_seed(seed % 2**63)
    np.random.seed((seed >> 16) % 2**32)
    random.seed(seed)


def used_since_restart(seed: int) -> tuple[bool, ...]:
    """Which streams have been drawn from since `restart(seed)`. Leaves them on numbers not drawn before."""
    next_numbers = [draw() for draw in _DRAWS]
    restart(seed)
    used = tuple([draw() != number for draw, number in zip(_DRAWS, next_numbers, strict=True)])
    if any(used):
        restart(hash(tuple(next_numbers)))
    return used


def advance(used: Iterable[bool]) -> None:
    """Move on the streams that a worker used, so that its next seed differs even if replica 0 drew nothing."""
    for draw, was_used in zip(_DRAWS, used, strict=True):
        if was_used:
            draw()
