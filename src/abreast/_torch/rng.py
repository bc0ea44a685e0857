"""This module captures, restores and seeds the random generators of torch, NumPy and `random`.

In a tracked call, every replica starts from the caller's states, and so draws what the plain model draws. Code that
sees only its own share needs other numbers in each replica. Its seeds follow from those states too, so the user's
seeding, saving and restoring governs all replicas, and abreast has no random state of its own. A GPU's generator counts
as part of torch's.
"""

import ctypes
import pickle
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from .devices import GPU, gpus

Seeds = tuple[int, ...]
"""There is one seed each for torch, NumPy and `random`."""

_CPU = torch.device("cpu")
_MT19937_BYTES = 625 * 4
_numpy_generator: Callable[[], Any] = np.random.get_bit_generator  # type: ignore[attr-defined]
_DRAWS: tuple[Callable[[], float], ...] = (
    lambda: torch.rand((), dtype=torch.float64, device="cpu").item(),
    np.random.random,
    random.random,
)


class RngState(NamedTuple):
    """This holds the states of a process's global generators at one moment."""

    cpu: bytes
    gpu: bytes | None
    numpy: dict[str, Any]
    python: tuple[Any, ...]

    @classmethod
    def capture(cls, device: torch.device = _CPU) -> "RngState":
        gpu = next(map(state_of, _gpu_generators(device)), None)
        return cls(state_of(torch.default_generator), gpu, _numpy_state(), random.getstate())

    def restore(self, device: torch.device = _CPU) -> None:
        """Set this process's generators to these states, which may come from another process, with another device."""
        set_state_of(torch.default_generator, self.cpu)
        for generator in _gpu_generators(device):
            if self.gpu is None:
                generator.manual_seed(zlib.crc32(self.cpu))
            else:
                set_state_of(generator, self.gpu)
        _set_numpy_state(self.numpy)
        random.setstate(self.python)

    def seeds(self, ranks: Iterable[int]) -> list[Seeds]:
        """Derive different seeds for each rank from these states, without drawing a number."""
        digests = (
            zlib.crc32(self.cpu + (self.gpu or b"")),
            zlib.crc32(repr(self.numpy).encode()),
            hash(self.python[1]),
        )
        return [tuple([hash((digest, rank)) for digest in digests]) for rank in ranks]


def _gpu_generators(device: torch.device) -> list[torch.Generator]:
    if device.type != GPU:
        return []
    gpus.init()
    return [gpus.default_generators[device.index]]


def _numpy_state() -> dict[str, Any]:
    state = np.random.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":  # As bytes, it can be compared, and set without a loop over its words.
        return {**state, "state": ctypes.string_at(_numpy_generator().ctypes.state_address, _MT19937_BYTES)}
    return {"bit_generator": state["bit_generator"], "state": pickle.dumps(state)}


def _set_numpy_state(state: dict[str, Any]) -> None:
    if type(_numpy_generator()).__name__ != state["bit_generator"]:
        np.random.set_bit_generator(getattr(np.random, state["bit_generator"])())  # type: ignore[attr-defined]
    if state["bit_generator"] != "MT19937":
        np.random.set_state(pickle.loads(state["state"]))
        return
    if state["has_gauss"]:  # Normal numbers are made in pairs, and only `set_state` can put the spare one back.
        np.random.set_state({**state, "state": {"key": [1] * 624, "pos": 0}})
    else:
        np.random.seed(0)
    ctypes.memmove(_numpy_generator().ctypes.state_address, state["state"], _MT19937_BYTES)


def is_generator(obj: object) -> bool:
    is_seedable = isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom)
    return is_seedable or isinstance(obj, torch.Generator | np.random.RandomState | np.random.BitGenerator)


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.BitGenerator):
        return pickle.dumps(generator.state)
    return pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else generator.get_state(False))


def set_state_of(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = pickle.loads(state)
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(pickle.loads(state))


@contextmanager
def preserved(device: torch.device = _CPU) -> Iterator[RngState]:
    """Restore the global generators on leaving this context. Yields their states on entering it."""
    states = RngState.capture(device)
    try:
        yield states
    finally:
        states.restore(device)


def reseed(seeds: Seeds, device: torch.device) -> None:
    """Seed the global generators, including that of `device`."""
    for generator in (torch.default_generator, *_gpu_generators(device)):
        generator.manual_seed(seeds[0] % 2**63)
    np.random.seed(seeds[1] % 2**32)
    random.seed(seeds[2])


def used_since_reseed(seeds: Seeds, device: torch.device) -> tuple[bool, ...]:
    """Tell which generators have been drawn from since `reseed(seeds)`, and leave them on numbers not drawn before."""
    next_numbers = [draw() for draw in _DRAWS]
    reseed(seeds, _CPU)
    used = [draw() != number for draw, number in zip(_DRAWS, next_numbers, strict=True)]
    used[0] |= any(generator.get_offset() for generator in _gpu_generators(device))
    if any(used):
        reseed(tuple([int(number * 2**53) for number in next_numbers]), _CPU)
    return tuple(used)


def advance(used: Iterable[bool]) -> None:
    """Move on the generators that a share's own code used, so that its next seeds differ."""
    for draw, was_used in zip(_DRAWS, used, strict=True):
        if was_used:
            draw()
