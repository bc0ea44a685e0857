"""This module moves a GPU's default generator without making cuDNN start its dropout anew, unless that is due.

cuDNN's recurrent layers keep a dropout state of their own. They build it from the default generator at their first
call after that has been seeded or set, which is slow and makes the host wait. We call such a seeding a *restart*. It is
due only where the masks have to repeat: after the user has seeded or rewound the generator, and in a checkpoint.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .devices import GPU, gpus
from .private_settings import may_be_checkpointed

_LEAP = (1 << 24) + 4
"""This is far more than a kernel usually adds to the offset, which has to be a multiple of four."""


class Position(NamedTuple):
    """A position is the whole state of a GPU's generator. Drawing raises the offset."""

    seed: int
    offset: int

    def follows(self, earlier: "Position | None") -> bool:
        """Tell whether drawing alone can have led here from `earlier`."""
        return earlier is not None and self.seed == earlier.seed and self.offset >= earlier.offset


def _generator(device: torch.device) -> torch.Generator:
    gpus.init()
    generator: torch.Generator = gpus.default_generators[device.index]
    return generator


def position_of(device: torch.device) -> Position | None:
    """Return the position of a device's default generator, or `None` if the device is no GPU."""
    if device.type != GPU:
        return None
    generator = _generator(device)
    return Position(generator.initial_seed(), generator.get_offset())


def move(device: torch.device, position: Position, restarts: bool) -> None:
    # The graph-safe state is a second generator with the same position, of whose seeding cuDNN takes no notice.
    generator = _generator(device) if restarts else _generator(device).graphsafe_get_state()
    generator.manual_seed(position.seed)
    generator.set_offset(position.offset)


def restart(device: torch.device) -> None:
    """Make cuDNN's next masks follow from the generator's position alone. On the CPU, do nothing."""
    if (position := position_of(device)) is not None:
        move(device, position, restarts=True)


def leap(device: torch.device) -> None:
    """Move the generator on after numbers were drawn from another seed, so that a later rewind shows.

    The leap is so long that the rewind still shows if the user draws some numbers after it.
    """
    if (position := position_of(device)) is not None:
        move(device, Position(position.seed, position.offset + _LEAP), restarts=False)


@contextmanager
def seeded_apart(device: torch.device, seed: int) -> Iterator[None]:
    """Have a GPU draw from `seed`, and then return to its position. On the CPU, do nothing."""
    if (position := position_of(device)) is None:
        yield
        return
    move(device, Position(seed, 0), restarts=may_be_checkpointed())
    try:
        yield
    finally:
        move(device, position, restarts=False)


@contextmanager
def in_unison(device: torch.device) -> Iterator[None]:
    """Have cuDNN draw the same masks in all replicas, and afterwards different ones again."""
    restart(device)
    try:
        yield
    finally:
        restart(device)
