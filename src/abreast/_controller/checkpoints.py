"""Activation checkpointing that is not reentrant: its inputs stay sharded, and its second run is split too.

A checkpoint gets segments of its own. Each call in them hands it a ticket, and the replicas drop what that call has
saved (`SplitCalls.hand_in_stash`). Redeeming the first ticket makes torch run the function again, as usual.
"""

import traceback
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._sharding.placement import Placement
from .._system.interrupts import run_interruptibly
from .._torch.entry_points import StopRecomputation
from .._torch.tensors import version_of
from .controller import Controller
from .nodes import blank
from .proxies import HANDLES
from .sessions import current


class _Kept(NamedTuple):
    """A sharded input of a checkpoint."""

    proxy: Tensor
    version: int
    has_history: bool


def divert(surround: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Generator[None, None, None]:
    """Stand in for the generator that surrounds a checkpoint's first run."""
    controller: Controller | None = current.controller
    if controller is None or not torch.is_grad_enabled():
        yield from surround(function, args, kwargs)
        return
    with controller.paused():
        controller.seal()
        controller.note_not_local(has_edits=True)
        controller.other_rows = {}  # Both runs must be divided alike.
        if type(function) is partial:  # As transformers passes its layers' masks.
            function = partial(function.func, *_keep(controller, function.args), **_keep(controller, function.keywords))
        given = [(_keep(controller, it), controller.inputs.placement_of(it)) for it in args]
        given = [(None if type(it) is Tensor else it, placement) for it, placement in given]
        again = _SecondRun(controller, function, given, _keep(controller, kwargs)).run
        # torch keeps the ordinary tensors, and finds the devices whose generators it has to restore.
        for_torch = [
            torch.empty(0, device=it.device) if id(it) in HANDLES else it if isinstance(it, Tensor) else None
            for it in args
        ]
    del args, kwargs, given
    yield from surround(partial(run_interruptibly, again), tuple(for_torch), {})
    with controller.paused():
        controller.seal()


def _keep(controller: Controller, value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_keep(controller, it) for it in value])
    if type(value) is dict and any(id(it) in HANDLES or type(it) is tuple for it in value.values()):
        return {key: _keep(controller, it) for key, it in value.items()}
    if (handle := HANDLES.get(id(value))) is None:
        return value
    return _Kept(controller.duplicate(value, is_kept=True), version_of(handle.local), handle.has_history)


def _hand_out(controller: Controller, value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_hand_out(controller, it) for it in value])
    if type(value) is dict and any(type(it) in (_Kept, tuple) for it in value.values()):
        return {key: _hand_out(controller, it) for key, it in value.items()}
    if type(value) is not _Kept:
        return value
    proxy, version, has_history = value
    if version_of(HANDLES[id(proxy)].local) != version:
        raise RuntimeError("An input of a checkpoint has been modified by an inplace operation since its first run.")
    # No gradient flows through the second run's graph, so any place in the user's will do.
    return controller.duplicate(
        proxy, blank(proxy.shape, proxy.dtype, proxy.device).requires_grad_() if has_history else None
    )


class _SecondRun(NamedTuple):
    """A checkpointed function with what has been kept of its arguments. torch keeps the ordinary tensors."""

    controller: Controller
    function: Any
    args: list[tuple[Any, Placement | None]]
    kwargs: dict[str, Any]

    def run(self, *from_torch: Any) -> None:
        with self.controller.session():
            try:
                self._call(from_torch)
            except StopRecomputation as stop:
                traceback.clear_frames(stop.__traceback__)  # Or the proxies in them would be gathered.
                raise

    def _call(self, from_torch: Any) -> None:
        controller, function, args, hand_out = self.controller, self.function, [], partial(_hand_out, self.controller)
        with controller.paused():
            for (value, placement), tensor in zip(self.args, from_torch, strict=True):
                if tensor is not None and type(value) is not _Kept:
                    controller.inputs.hint(value := tensor, placement)
                args.append(hand_out(value))
            if type(function) is partial:
                function = partial(function.func, *hand_out(function.args), **hand_out(function.keywords))
            kwargs = hand_out(self.kwargs)
        with controller.following():
            function(*args, **kwargs)
