"""The global random generators of torch, NumPy and `random`: their states, and seeds for workers.

Only the caller's generators are the user's. A worker's are seeded from those whenever it is to draw for its own rows,
so the user's seeding, saving and restoring governs all replicas, and abreast has no random state of its own.
All threads share them, so only a `Rewind` ever sets them back.
"""

import pickle
import random
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from .._system.other_threads import OtherThreads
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

    def digests(self) -> Seeds:
        """Return a hash of each generator's state, which can seed others without drawing a number."""
        states = [self.cpu] if self.gpu is None else [self.cpu, self.gpu]
        of_torch = zlib.crc32(b"".join(state.numpy().tobytes() for state in states))
        return of_torch, zlib.crc32(pickle.dumps(self.numpy)), hash(self.python[1])


class Rewind:
    """A function that sets the global generators back to where they were when it was made. So does leaving its context.

    It leaves them alone if another thread has run since. Nothing tells who has drawn, and that thread's numbers must
    not come again.
    """

    def __init__(self, device: torch.device = _CPU) -> None:
        self.other_threads, self._device, self._state = OtherThreads(), device, RngState.capture(device)

    def __call__(self) -> bool:
        """Return whether the generators are as they were."""
        state = self._state
        if RngState.capture(self._device).digests() == state.digests():
            return True
        if self.other_threads.have_run():
            return False
        random.setstate(state.python)
        np.random.set_state(state.numpy)
        torch.set_rng_state(state.cpu)
        if state.gpu is not None:
            _generator_of(self._device).set_state(state.gpu)
        return True

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.has_succeeded = self()


def restart_cudnn_dropout(device: torch.device) -> None:
    """Have cuDNN's recurrent layers derive their own dropout state from a GPU's generator anew, without moving that."""
    if device.type != "cpu":
        _generator_of(device).set_state(_generator_of(device).get_state())


def private_draws() -> AbstractContextManager[Any]:
    """Return a context in which this thread's operators leave the global generators alone. For discarded results."""
    return _private_draws_mode()()  # type: ignore[no-any-return]


@cache
def _private_draws_mode() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class PrivateDraws(TorchDispatchMode):
        """A mode that gives each operator which draws a generator of its own, or else turns its dropout off."""

        supports_higher_order_operators = True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
                return func(*args, **kwargs or {})
            names, packet = [it.name for it in func._schema.arguments], func.overloadpacket
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            if any(it.name == "generator" for name in packet for it in getattr(packet, name)._schema.arguments):
                device = next((it.device for it in args if isinstance(it, torch.Tensor)), _CPU)
                return packet(*args, **kwargs or {}, generator=torch.Generator(given.get("device") or device))
            off = {"dropout_p": 0.0, "dropout": 0.0, "train": False}
            return func(*[off.get(name, it) for name, it in zip(names, args, strict=False)], **kwargs or {})

    return PrivateDraws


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
