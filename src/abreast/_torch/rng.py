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
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from .gpu_generator import Position, leap, move, position_of, seeded_apart

_CPU = torch.device("cpu")
_MT19937_BYTES = 625 * 4
_numpy_generator: Callable[[], Any] = np.random.get_bit_generator  # type: ignore[attr-defined]
_DRAWS: tuple[Callable[[], float], ...] = (
    lambda: torch.rand((), dtype=torch.float64, device="cpu").item(),
    np.random.random,
    random.random,
)
_awaited: dict[torch.device, Position] = {}
"""In a worker that is given seeds, the earliest position that the caller's GPU can have next without a rewind."""


class Seeds(NamedTuple):
    """These are the seeds for one share's own draws."""

    numbers: tuple[int, ...]
    """There is one each for torch, NumPy and `random`."""
    origin: Position | None = None
    """The position of the caller's GPU from which they were derived."""


class RngState(NamedTuple):
    """This holds the states of a process's global generators at one moment."""

    cpu: bytes
    gpu: Position | None
    numpy: dict[str, Any]
    python: tuple[Any, ...]

    @classmethod
    def capture(cls, device: torch.device = _CPU) -> "RngState":
        return cls(state_of(torch.default_generator), position_of(device), _numpy_state(), random.getstate())

    def restore(self, device: torch.device = _CPU) -> None:
        """Set this process's generators to these states, which may come from another process, with another device."""
        if (own := position_of(device)) is None:
            set_state_of(torch.default_generator, self.cpu)
            _stand_in_for(self.gpu)
        elif self.gpu is None:
            _stand_in_for(own)  # As the caller has done since, so that only the user's own moves make a difference.
            has_moved = state_of(torch.default_generator) != self.cpu
            set_state_of(torch.default_generator, self.cpu)
            move(device, Position(zlib.crc32(self.cpu), 0), restarts=has_moved)
        else:
            set_state_of(torch.default_generator, self.cpu)
            move(device, self.gpu, restarts=not self.gpu.follows(own))
        _set_numpy_state(self.numpy)
        random.setstate(self.python)

    def seeds(self, ranks: Iterable[int]) -> list[Seeds]:
        """Derive different seeds for each rank from these states, without drawing a number."""
        digests = (
            zlib.crc32(self.cpu + (repr(self.gpu).encode() if self.gpu else b"")),
            zlib.crc32(repr(self.numpy).encode()),
            hash(self.python[1]),
        )
        return [Seeds(tuple([hash((digest, rank)) for digest in digests]), self.gpu) for rank in ranks]


def _stand_in_for(gpu: Position | None) -> None:
    """Move the CPU's generator on if a GPU has drawn, since a caller without one seeds its replicas' GPUs from that."""
    if gpu is not None and gpu.offset:
        _DRAWS[0]()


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
    _seed_host(seeds.numbers)
    if position_of(device) is not None:
        origin, awaited = seeds.origin, _awaited.pop(device, None)
        move(device, Position(seeds.numbers[0] % 2**63, 0), restarts=origin is None or not origin.follows(awaited))


def _seed_host(numbers: Sequence[int]) -> None:
    torch.default_generator.manual_seed(numbers[0] % 2**63)
    np.random.seed(numbers[1] % 2**32)
    random.seed(numbers[2])


def used_since_reseed(seeds: Seeds, device: torch.device) -> tuple[bool, ...]:
    """Tell which generators have been drawn from since `reseed(seeds)`, and leave them on numbers not drawn before."""
    used = _used_since(seeds.numbers, device)
    if seeds.origin is not None:  # If torch's was used, the caller will `advance`.
        _awaited[device] = Position(seeds.origin.seed, seeds.origin.offset + used[0])
    return used


def _used_since(numbers: Sequence[int], device: torch.device) -> tuple[bool, ...]:
    next_numbers = [draw() for draw in _DRAWS]
    _seed_host(numbers)
    used = [draw() != number for draw, number in zip(_DRAWS, next_numbers, strict=True)]
    used[0] |= (gpu := position_of(device)) is not None and gpu.offset > 0
    if any(used):
        _seed_host([int(number * 2**53) for number in next_numbers])
    return tuple(used)


def call_with_own_seeds(call: Callable[[], Any], rank: int, device: torch.device) -> tuple[Any, tuple[bool, ...]]:
    """Make a call with seeds that no other rank gets, and then restore the generators. Also tell which it has used."""
    with preserved(device) as states:
        ((numbers, _),) = states.seeds([rank])
        _seed_host(numbers)
        with seeded_apart(device, numbers[0] % 2**63):
            return call(), _used_since(numbers, device)


def advance(used: Sequence[bool], device: torch.device) -> None:
    """Move on the generators that a share's own code used, so that its next seeds differ."""
    for draw, was_used in zip(_DRAWS, used, strict=True):
        if was_used:
            draw()
    if used[0]:
        leap(device)
