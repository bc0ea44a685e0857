"""This module decides which replicas may run at the same time.

Replicas that draw from one random generator at once get their numbers in an order that no seed repeats. Worse, a
checkpointed layer saves the generator's state and expects the next numbers to be its own, so its gradient would be that
of another dropout mask. Such replicas run one after another. Those on one device always share its generator. Whether
those on different devices share the host's is learned from the first call, which runs them serially too.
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
class _Behaviour:
    """This record holds what earlier calls have shown about a module, in either training or evaluation mode."""

    draws_on_host: bool | None = None
    """True if it has drawn from one of the host's random generators, and `None` before the first call."""
    waits_for_others: bool = False
    """True if its replicas wait for each other, as in a synchronized BatchNorm, and would deadlock in one queue."""


_behaviours: weakref.WeakKeyDictionary[nn.Module, dict[bool, _Behaviour]] = weakref.WeakKeyDictionary()


class Schedule:
    """A schedule puts one call's replicas into run queues. Make it right before they run, and `review` it after."""

    def __init__(self, first: object, devices: Sequence[torch.device]) -> None:
        behaviour = _Behaviour(draws_on_host=False)
        if isinstance(first, nn.Module):
            behaviour = _behaviours.setdefault(original_of(first), {}).setdefault(first.training, _Behaviour())
        self._behaviour = behaviour

        keys: Sequence[object] = devices
        if behaviour.waits_for_others:
            keys = range(len(devices))
        elif behaviour.draws_on_host is not False:
            keys = [None] * len(devices)
        self.queues = [[rank for rank, key in enumerate(keys) if key == queue] for queue in dict.fromkeys(keys)]
        """The ranks in each run queue. Those in one queue run one after another."""

        self._host = RngState.capture().digests()
        self._repeated = _DeviceRngStates(device for device in set(devices) if devices.count(device) > 1)

    def review(self, waited_for_each_other: bool) -> None:
        """Record how the replicas behaved, and warn if they drew from one generator at the same time."""
        behaviour = self._behaviour
        behaviour.waits_for_others |= waited_for_each_other
        drew_on_host = RngState.capture().digests() != self._host
        behaviour.draws_on_host = behaviour.draws_on_host or drew_on_host
        if behaviour.waits_for_others and (drew_on_host or self._repeated.have_advanced()):
            _warn_of_a_race("They wait for each other, and so cannot take turns. Draw on distinct GPUs instead.")
        elif len(self.queues) > 1 and drew_on_host:
            _warn_of_a_race("From now on they take turns.")


@contextmanager
def watching_for_unrestored_draws(devices: Sequence[torch.device]) -> Iterator[None]:
    """Warn if a call inside a backward pass draws random numbers on any device but the first.

    Such a call is a checkpoint's recomputation, which has restored only its own device's generator.
    """
    unrestored = _DeviceRngStates(set(devices).difference(devices[:1]) if is_in_backward() else ())
    yield
    if unrestored.have_advanced():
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


class _DeviceRngStates:
    """This class saves the states of some devices' own generators, to tell later whether they were drawn from."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = [device for device in devices if hasattr(getattr(torch, device.type, None), "get_rng_state")]
        self._states = self._read()

    def _read(self) -> list[torch.Tensor]:
        return [torch.get_device_module(device).get_rng_state(device) for device in self._devices]

    def have_advanced(self) -> bool:
        return not all(map(torch.equal, self._states, self._read()))
