"""The random streams of torch, NumPy and `random`.

Replica 0 draws from the caller's own. On every call, each of a worker's is seeded from the state of the same stream
in the caller. So the user's seeding, saving and restoring of any one of them governs it in all replicas, and abreast
has no random state of its own. A GPU's generator counts as part of torch's stream.
"""

import ctypes
import pickle
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

Seeds = tuple[int, ...]
"""For torch, NumPy and `random`."""

_CPU = torch.device("cpu")
_MT19937_BYTES = 625 * 4
_numpy_generator: Callable[[], Any] = np.random.get_bit_generator  # type: ignore[attr-defined]
_DRAWS: tuple[Callable[[], float], ...] = (
    lambda: torch.rand((), dtype=torch.float64).item(),
    np.random.random,
    random.random,
)


class Streams:
    """The state of this process's streams at one moment."""

    def __init__(self, device: torch.device = _CPU) -> None:
        self._torch = torch.get_rng_state()
        self._gpus = [(generator, generator.get_state()) for generator in _gpu_generators(device)]
        self._numpy = _numpy_state()
        self._python = random.getstate()

    def seeds(self, ranks: Iterable[int]) -> list[Seeds]:
        digests = zlib.crc32(self._torch.numpy().data), zlib.crc32(self._numpy), hash(self._python[1])
        of_gpus = [zlib.crc32(state.numpy().data) for _, state in self._gpus]
        return [(hash((digests[0], it, *of_gpus)), hash((digests[1], it)), hash((digests[2], it))) for it in ranks]

    def have_moved(self) -> bool:
        now = Streams()
        return not (self._torch.equal(now._torch) and (self._numpy, self._python) == (now._numpy, now._python))

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        for own, state in self._gpus:
            own.set_state(state)
        random.setstate(self._python)
        generator = _numpy_generator()
        if type(generator) is np.random.MT19937:
            ctypes.memmove(generator.ctypes.state_address, self._numpy, _MT19937_BYTES)
        else:
            generator.state = pickle.loads(self._numpy)


def _gpu_generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return []
    torch.cuda.init()
    return [torch.cuda.default_generators[device.index]]


def _numpy_state() -> bytes:
    generator = _numpy_generator()
    if type(generator) is np.random.MT19937:
        # `get_state` copies word by word, and would take longer than all else in a small call.
        return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    return pickle.dumps(generator.state)


@contextmanager
def preserved(device: torch.device = _CPU) -> Iterator[None]:
    """Leave the streams as they were, even after a `restart`, which also drops NumPy's spare normal number."""
    streams, numpy = Streams(device), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        streams.restore()
        np.random.set_state(numpy)


def restart(seeds: Seeds, device: torch.device) -> None:
    for generator in (torch.default_generator, *_gpu_generators(device)):
        generator.manual_seed(seeds[0] % 2**63)
    np.random.seed(seeds[1] % 2**32)
    random.seed(seeds[2])


def used_since_restart(seeds: Seeds, device: torch.device) -> tuple[bool, ...]:
    """Which streams have been drawn from since `restart(seeds)`. Leaves them on numbers not drawn before."""
    next_numbers = [draw() for draw in _DRAWS]
    restart(seeds, _CPU)
    used = [draw() != number for draw, number in zip(_DRAWS, next_numbers, strict=True)]
    used[0] |= any(generator.get_offset() for generator in _gpu_generators(device))
    if any(used):
        restart(tuple([int(number * 2**53) for number in next_numbers]), _CPU)
    return tuple(used)


def advance(used: Iterable[bool]) -> None:
    """Move on the streams that a worker used, so that its next seed differs even if replica 0 drew nothing."""
    for draw, was_used in zip(_DRAWS, used, strict=True):
        if was_used:
            draw()
