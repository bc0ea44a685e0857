"""The global random generators of torch, NumPy and `random`: their states, and seeds for workers.

Only the caller's generators are the user's. A worker's are seeded from those whenever it is to draw for its own rows,
so the user's seeding, saving and restoring governs all replicas, and abreast has no random state of its own.
"""

import pickle
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from .devices import gpus

_CPU = torch.device("cpu")
_DRAWS: tuple[Callable[[], float], ...] = (
    lambda: torch.rand((), dtype=torch.float64, device="cpu").item(),
    np.random.random,
    random.random,
)

Seeds: TypeAlias = tuple[int, int, int]
"""One number each for torch, NumPy and `random`."""


def _generator_of(device: torch.device) -> torch.Generator:
    gpus.init()
    generator: torch.Generator = gpus.default_generators[device.index]
    return generator


class RngState(NamedTuple):
    """The states of a process's global generators at one moment."""

    cpu: torch.Tensor
    gpu: torch.Tensor | None
    numpy: Any
    python: tuple[Any, ...]

    @classmethod
    def capture(cls, device: torch.device = _CPU) -> "RngState":
        gpu = None if device.type == "cpu" else _generator_of(device).get_state()
        return cls(torch.get_rng_state(), gpu, np.random.get_state(legacy=False), random.getstate())

    def restore(self, device: torch.device = _CPU) -> None:
        torch.set_rng_state(self.cpu)
        if self.gpu is not None:
            _generator_of(device).set_state(self.gpu)
        np.random.set_state(self.numpy)
        random.setstate(self.python)

    def digests(self) -> Seeds:
        """Return a hash of each generator's state, which can seed others without drawing a number."""
        states = [self.cpu] if self.gpu is None else [self.cpu, self.gpu]
        of_torch = zlib.crc32(b"".join(state.numpy().tobytes() for state in states))
        return of_torch, zlib.crc32(pickle.dumps(self.numpy)), hash(self.python[1])


@contextmanager
def preserved(device: torch.device = _CPU) -> Iterator[None]:
    """Restore the global generators on leaving this context."""
    states = RngState.capture(device)
    try:
        yield
    finally:
        states.restore(device)


@contextmanager
def gpu_generator_preserved(device: torch.device) -> Iterator[None]:
    """Restore one GPU's generator on leaving this context."""
    state = (generator := _generator_of(device)).get_state()
    try:
        yield
    finally:
        generator.set_state(state)


def next_seed() -> int:
    """Draw a seed from torch's default generator."""
    return int(torch.randint(1 << 62, (), device="cpu"))


def seed_torch(seed: int, device: torch.device) -> None:
    """In a worker, seed the generator of one device."""
    (torch.default_generator if device.type == "cpu" else _generator_of(device)).manual_seed(seed)


def seed_all(seeds: Seeds, rank: int, device: torch.device) -> None:
    """In a worker, seed every global generator so that no other rank draws the same."""
    of_torch, of_numpy, of_python = (hash((seed, rank)) % 2**63 for seed in seeds)
    for own in {_CPU, device}:
        seed_torch(of_torch, own)
    np.random.seed(of_numpy % 2**32)
    random.seed(of_python)


def used_since(seeds: Seeds, rank: int, device: torch.device) -> tuple[bool, ...]:
    """In a worker, tell which generators have been drawn from since `seed_all`."""
    has_gpu_drawn = device.type != "cpu" and _generator_of(device).get_offset() > 0
    next_numbers = [draw() for draw in _DRAWS]
    seed_all(seeds, rank, _CPU)
    of_torch, *others = (draw() != number for draw, number in zip(_DRAWS, next_numbers, strict=True))
    return of_torch or has_gpu_drawn, *others


def advance(used: Sequence[bool]) -> None:
    """In the caller, move on the generators whose seeds a worker has used, so that its next ones differ."""
    for draw, was_used in zip(_DRAWS, used, strict=True):
        if was_used:
            draw()
