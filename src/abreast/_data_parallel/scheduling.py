"""Decides which replicas may run at the same time.

Replicas that draw from one random generator at once get their numbers in an order that no seed repeats. Worse, a
checkpointed layer saves the generator's state and expects the next numbers to be its own, so its gradient would be that
of another dropout mask. Such replicas run one after another. Those on one device always share its generator. Whether
those on different devices share the host's is learned from the first call, which runs them serially too.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from .._batch.tree import flatten, is_container, unflatten
from .._errors import users_stack_level
from .._system.caches import BoundedCache
from .._system.lifetimes import WeakMap
from .._torch.autograd import (
    is_checkpointed,
    is_in_backward,
    next_sequence_number,
    nodes_behind,
    sequence_number,
    stay_in_callers_thread,
)
from .._torch.compilers import is_compiler_imported
from .._torch.modules import is_compiled
from .._torch.rng import RngState
from .gathering import tensors_in
from .replicating import original_of


@dataclass
class _Behaviour:
    """What earlier calls have shown about a module, in either training or evaluation mode."""

    draws_on_host: bool | None = None
    """True if it has drawn from one of the host's random generators, and `None` before the first call."""
    waits_for_others: bool = False
    """True if its replicas wait for each other, as in a synchronized BatchNorm, and would deadlock in one queue."""


_behaviours = WeakMap[nn.Module, dict[bool, _Behaviour]]()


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
        elif behaviour.draws_on_host is not False or _has_compiled_parts(first):
            keys = [None] * len(devices)
        self.queues = [[rank for rank, key in enumerate(keys) if key == queue] for queue in dict.fromkeys(keys)]
        """The ranks in each run queue. Those in one queue run one after another."""

        self._host = RngState.capture().digests()
        self._are_on_several, self._first_node = len(set(devices)) > 1, next_sequence_number()
        self._repeated = _RngStates(device for device in set(devices) if devices.count(device) > 1)

    def review(self, outputs: list[Any], waited_for_each_other: bool) -> list[Any]:
        """Record how the replicas behaved, and return outputs whose backward pass draws in turns if they did."""
        behaviour = self._behaviour
        behaviour.waits_for_others |= waited_for_each_other
        drew_on_host = RngState.capture().digests() != self._host
        behaviour.draws_on_host = behaviour.draws_on_host or drew_on_host
        if behaviour.waits_for_others and (drew_on_host or self._repeated.advanced()):
            _report_a_race(outputs, "They wait for each other, and so cannot take turns. Draw on distinct GPUs.")
        elif len(self.queues) > 1 and drew_on_host:
            _report_a_race(outputs, "From now on they take turns.")
        elif drew_on_host and self._are_on_several and torch.is_grad_enabled():
            return _differentiated_in_one_thread(outputs, self._first_node)
        return outputs


def _has_compiled_parts(module: object) -> bool:
    """The compiler can serve only one thread at a time."""
    return is_compiler_imported() and isinstance(module, nn.Module) and any(map(is_compiled, module.modules()))


def _nodes_of(outputs: list[Any]) -> Iterable[Any]:
    return nodes_behind([get_gradient_edge(it) for it in tensors_in(outputs) if it.requires_grad])


def _differentiated_in_one_thread(outputs: list[Any], first_node: int) -> list[Any]:
    """Autograd has a thread for each GPU, in which checkpoints would draw from the host's generator at the same time.

    A node decides in which thread the next ones run, so each output gets a further one.
    """
    leaves, tree_spec = flatten(outputs, is_container)
    viewed: list[Any] = unflatten([it.view_as(it) if getattr(it, "grad_fn", None) else it for it in leaves], tree_spec)
    own = range(first_node, next_sequence_number())
    for node in (it for it in _nodes_of(viewed) if sequence_number(it) in own):
        node.register_prehook(stay_in_callers_thread)
    return viewed


def _report_a_race(outputs: list[Any], remedy: str) -> None:
    race = "Replicas drew from one random generator at the same time"
    if any(map(is_checkpointed, _nodes_of(outputs))):
        raise RuntimeError(f"{race}, which their checkpoints could not repeat. {remedy} Repeat the call.")
    warnings.warn(f"{race}, so a seed does not repeat this call. {remedy}", RuntimeWarning, users_stack_level())


@contextmanager
def repeatable_by_a_checkpoint(devices: Sequence[torch.device]) -> Iterator[None]:
    """Let a checkpoint around a call, which restores only the first device's generator, repeat the draws on the others.

    The others' states are remembered by that of the first, which is therefore moved on if nothing else does so.
    """
    if not (others := set(devices).difference(devices[:1])) or not (first := _RngStates(devices[:1])).states:
        yield
        return
    key, outer = (devices[0], frozenset(others), first.states[devices[0]].numpy().tobytes()), _RngStates(others)
    earlier = _others_states.get(key) if is_in_backward() else None
    try:
        if earlier is not None:
            earlier.restore()
        yield
        if (earlier is not None or outer.advanced()) and not first.advanced():
            torch.rand((), device=devices[0])
    finally:
        if earlier is not None:
            outer.restore()
    if outer.advanced():
        _others_states.put(key, outer, 1024 * len(others))


class _RngStates:
    """The states of some devices' own generators at one moment."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        own = [device for device in devices if hasattr(getattr(torch, device.type, None), "get_rng_state")]
        self.states = {it: torch.get_device_module(it).get_rng_state(it) for it in own}

    def advanced(self) -> bool:
        return not all(map(torch.equal, self.states.values(), _RngStates(self.states).states.values()))

    def restore(self) -> None:
        for device, state in self.states.items():
            torch.get_device_module(device).set_rng_state(state, device)


_others_states = BoundedCache[Any, _RngStates](16 << 20)
