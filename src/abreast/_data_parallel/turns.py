"""Deciding which replicas may run at the same time.

Replicas that draw from one random generator at once get their numbers in an order that no seed repeats. Worse, a
checkpointed layer saves the generator's state and expects the next numbers to be its own, so its gradient would be
that of another dropout mask. Such replicas take turns. Those on one device always share its generator. Whether those
on different devices share the host's is learned from the first call, which takes turns too.
"""

import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from .._errors import users_stack_level
from .._torch.private import is_in_backward
from .._torch.rng import RngState
from .replicating import original_of


@dataclass
class _Habits:
    draws_on_host: bool | None = None
    """`None` before the first call."""
    waits_for_others: bool = False
    """As a synchronized BatchNorm does. Then turns would never end."""


_habits: weakref.WeakKeyDictionary[nn.Module, dict[bool, _Habits]] = weakref.WeakKeyDictionary()


class Turns:
    """The order of one call's replicas. Make it right before they run, and call `review` right after."""

    def __init__(self, first: object, devices: Sequence[torch.device]) -> None:
        self._habits = habits = _Habits(draws_on_host=False)
        if isinstance(first, nn.Module):
            self._habits = habits = _habits.setdefault(original_of(first), {}).setdefault(first.training, _Habits())

        keys: Sequence[object] = devices
        if habits.waits_for_others:
            keys = range(len(devices))
        elif habits.draws_on_host is not False:
            keys = [None] * len(devices)
        self.lanes = [[rank for rank, key in enumerate(keys) if key == lane] for lane in dict.fromkeys(keys)]
        """The replicas in one lane take turns."""

        self._host = RngState.capture()
        self._repeated = _Generators(device for device in set(devices) if devices.count(device) > 1)

    def review(self, waited_for_each_other: bool) -> None:
        habits = self._habits
        habits.waits_for_others |= waited_for_each_other
        drew_on_host = RngState.capture() != self._host
        habits.draws_on_host = habits.draws_on_host or drew_on_host
        if habits.waits_for_others and (drew_on_host or self._repeated.have_moved()):
            _warn_of_a_race("They wait for each other, and so cannot take turns. Draw on distinct GPUs instead.")
        elif len(self.lanes) > 1 and drew_on_host:
            _warn_of_a_race("From now on they take turns.")


@contextmanager
def watching_for_unrestored_draws(devices: Sequence[torch.device]) -> Iterator[None]:
    """A call during a backward pass is a checkpoint's, which has restored only its own device's generator."""
    unrestored = _Generators(set(devices).difference(devices[:1]) if is_in_backward() else ())
    yield
    if unrestored.have_moved():
        warnings.warn(
            "DataParallel is inside an activation checkpoint, which does not restore the random generators of the "
            "other devices, so the gradient is that of other random numbers. Checkpoint inside the module instead.",
            RuntimeWarning,
            stacklevel=users_stack_level(),
        )


def _warn_of_a_race(remedy: str) -> None:
    warnings.warn(
        "Replicas drew from one random generator at the same time. So a seed does not repeat this call, and the "
        f"gradient is wrong if they drew inside an activation checkpoint. {remedy}",
        RuntimeWarning,
        stacklevel=users_stack_level(),
    )


class _Generators:
    """The state of some devices' own generators."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = [device for device in devices if hasattr(getattr(torch, device.type, None), "get_rng_state")]
        self._states = self._read()

    def _read(self) -> list[torch.Tensor]:
        return [torch.get_device_module(device).get_rng_state(device) for device in self._devices]

    def have_moved(self) -> bool:
        return not all(map(torch.equal, self._states, self._read()))
