"""The sharded tensors of one call: making their proxies, sealing their history, and making them whole."""

import weakref
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from .._program.instructions import Enter, KeepEdges
from .._sharding.context import Division
from .._sharding.placement import Placement
from .._sharding.work import WorkCounter
from .._torch.modes import (
    without_function_modes,
)
from .._torch.swapping import profiled
from . import nodes, outputs
from .backward import SealedSegment
from .inputs import Inputs, take_views
from .nodes import Output, passing_on
from .ports import Port
from .proxies import HANDLES, Handle, Owner, new_proxy
from .routes import Recording
from .segments import Input, Segment, trace
from .team import Register
from .weights import Weights

_LEAST_RECORD = 4096


class ShardedTensors(Owner):
    """The sharded tensors of one call of the model, and of the user's code in its backward passes."""

    def __init__(self, weights: Weights, division: Division) -> None:
        self.team, self.weights, self.division = weights.team, weights, division
        self.inputs = Inputs(self.team, weights)
        self.segment = Segment(has_idle_replicas=division.first_rank > 0)
        self.work = WorkCounter()
        self.recording: Recording | None = None
        self._made: list[weakref.ref[Handle]] = []
        """The handles that have been made or edited in the running session."""
        self._sealed, self._most_made = 0, _LEAST_RECORD

    @abstractmethod
    def session(self, updates_weights: bool = True) -> AbstractContextManager[None]:
        """Have the replicas at hand, as the segments that are sealed here need to in a backward pass."""

    @abstractmethod
    def configure(self, fully: bool = False) -> None:
        """Have the replicas follow the settings that this thread has now."""

    def note_not_local(self, has_edits: bool = False) -> None:
        """Take note of something that cannot be a part of a compiled program."""
        if (recording := self.recording) is not None:
            recording.are_local = False
            recording.has_edits |= has_edits

    def _living(self) -> list[Handle]:
        handles = dict.fromkeys(filter(None, [reference() for reference in self._made]))
        return [it for it in handles if it.proxy() is not None and not it.is_kept]

    def proxy(self, register: Register, has_history: bool) -> tuple[Tensor, Handle]:
        """Return a new proxy for the sharded tensor in a register, and its handle."""
        local, spec = register.value
        handle = Handle(self, register.number, local, spec, has_history)
        handle.move_to(register)
        return self.proxy_for(handle), handle

    def proxy_for(self, handle: Handle) -> Tensor:
        """Return the proxy of a new handle."""
        self._made.append(weakref.ref(handle))
        if len(self._made) > self._most_made:
            earlier = [it for it in self._made[: self._sealed] if it() is not None]
            later = [it for it in self._made[self._sealed :] if it() is not None]
            self._made, self._sealed = earlier + later, len(earlier)
            self._most_made = max(_LEAST_RECORD, 2 * len(self._made))
        return new_proxy(handle)

    def kept_proxy(self, number: int) -> Tensor:
        """Return a proxy that only abreast is to hold, for the result in a register."""
        register = self.team.claim(number)
        proxy, handle = self.proxy(register, register.value[0].requires_grad)
        handle.is_kept = True
        return proxy

    def duplicate(self, proxy: Tensor, token: Tensor | None = None, is_kept: bool = False) -> Tensor:
        """Return another proxy on the same memory, whose place in the user's graph is that of `token`."""
        twin, handle = self.proxy(HANDLES[id(proxy)].register, token is not None)
        handle.token, handle.is_kept = token, is_kept
        return twin

    def release(self, proxy: Tensor) -> Tensor:
        """Hand the user's code a proxy that only abreast has held."""
        if (handle := HANDLES.get(id(proxy))) is not None:
            handle.is_kept = False
            self._made.append(weakref.ref(handle))
        return proxy

    def operands(self, tensors: Sequence[Tensor], placements: Sequence[Placement | None]) -> list[Register]:
        """Return the registers in which the replicas have any tensors. Ordinary ones get these placements."""
        segment, registers = self.segment if torch.is_grad_enabled() else None, []
        for tensor, placement in zip(tensors, placements, strict=True):
            if (handle := HANDLES.get(id(tensor))) is None:
                registers.append(self.inputs.register(tensor, placement, segment))
                continue
            if handle.token is not None and segment is not None and handle.segment is not segment.inputs:
                self._enter(handle)
            registers.append(handle.register)
        return registers

    def _enter(self, handle: Handle) -> None:
        """Make a tensor from a sealed segment an input of the open one."""
        handle.move_to(self.team.keep(Enter(handle.register.number)))
        handle.segment, edge = self.segment.inputs, self.team.claim(handle.number + 1)
        self.segment.add(Input(edge, handle.token, handle.spec.placement, handle.port))

    def before_edit(self, handle: Handle) -> list[Handle]:
        """Prepare for an edit of a proxy in place. Return those whose history it changes: its base and all views."""
        if not torch.is_grad_enabled():
            return []
        while handle.follows_parent:
            handle = handle.parent  # type: ignore[assignment]
        linked = {handle: None}
        for relative in handle.relatives() if handle.family or handle.parent else ():
            if relative.follows_parent and relative.parent in linked:
                linked[relative] = None
        if any(it.token is not None for it in linked):  # Sealing has cut them apart on the tapes.
            if handle.segment is not self.segment.inputs:
                self._enter(handle)
            self._view_anew([*linked][1:])
        return [*linked]

    def _view_anew(self, views: Sequence[Handle]) -> None:
        results: dict[tuple[int, Handle | None], list[Register]] = {}
        for handle in views:
            view, parent = handle.view, handle.parent
            assert view is not None
            assert parent is not None
            if (key := (id(view), parent)) not in results:
                results[key] = take_views(self.team, view.register, parent.register)
            handle.move_to(results[key][handle.position])
            handle.segment = self.segment.inputs

    def after_edit(self, handle: Handle, linked: Sequence[Handle]) -> None:
        handle.root.edited_at = self.team.serial
        for member in linked:
            if not member.has_history and member.local.requires_grad and (proxy := member.proxy()) is not None:
                with without_function_modes():
                    proxy.requires_grad_()
            member.token, member.port, member.has_history = None, None, member.local.requires_grad
            self._made.append(weakref.ref(member))

    def seal(self, replicated: Sequence[tuple[Register, Tensor]] = (), are_terms: bool = False) -> None:
        """End the open segment, and give every tensor from it that is alive its place in the user's graph.

        `replicated` has the registers of replicated results, each with the ordinary tensor that is to stand for it.
        """
        outputs.cut_off_lone_views(self._unsealed())
        handles, segment, self._sealed = self._unsealed(), self.segment, len(self._made)
        self.segment = Segment(has_idle_replicas=self.division.first_rank > 0)
        if not (handles or replicated):
            return
        registers = [it.register for it in handles] + [register for register, _ in replicated]
        first, _ = self.team.run(KeepEdges([it.number for it in registers]))
        positions, views = {handle: index for index, handle in enumerate(handles)}, outputs.Views()
        for handle in handles:
            is_view = handle.follows_parent and handle.parent is not None and handle.parent.has_history
            handle.port, handle.segment = Port(handle.spec.placement, is_view), None
        ports: list[Any] = [it.port for it in handles] + [Port(None) for _ in replicated]
        ends = [
            Output(self.team.claim(at), it, are_terms and it.placement is None) for at, it in enumerate(ports, first)
        ]
        dependents = trace(segment, [it.edge.value.edge for it in ends], [it.is_view for it in ports])
        makers = [outputs.token_maker(it, views) for it in handles] + [(lambda it=it: it) for _, it in replicated]
        view_of = [positions.get(it.parent) if it.port.is_view else None for it in handles] + [None] * len(replicated)  # type: ignore[arg-type, union-attr]
        sealed = SealedSegment(self, segment, ends)
        with without_function_modes(), profiled(False):
            sealed.groups = nodes.attach(sealed, segment, dependents, ends, makers, view_of)
        segment.inputs.clear()

    def _unsealed(self) -> list[Handle]:
        handles = dict.fromkeys(filter(None, [reference() for reference in self._made[self._sealed :]]))
        return [it for it in handles if it.has_history and it.token is None]

    def _seal_if_needed(self, handles: Sequence[Handle]) -> None:
        if any(it.has_history and it.token is None for it in handles):
            self.seal()

    def tokens(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        """Return what has each proxy's place in the user's graph, if it has a history."""
        self._seal_if_needed(handles := [HANDLES[id(it)] for it in tensors])
        return [it.token for it in handles]

    def copies(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the tensors with a whole copy in the place of each proxy. Gradients flow back from the copies."""
        self.note_not_local()
        sharded = list({id(it): it for it in tensors if id(it) in HANDLES}.values())
        if not sharded:
            return [*tensors]
        tokens = self.tokens(sharded) if torch.is_grad_enabled() else [None] * len(sharded)
        wholes = {}
        for proxy, token, whole in zip(
            sharded, tokens, outputs.gather(self.team, [HANDLES[id(it)] for it in sharded]), strict=True
        ):
            self.work.gather(whole)
            wholes[id(proxy)] = whole if token is None else passing_on(token, whole)
        return [wholes.get(id(it), it) for it in tensors]

    def make_whole(self, tensors: Sequence[Tensor], are_outputs: bool = False) -> None:
        """Turn the proxies among some tensors into ordinary ones, together with all that share their memory."""
        self.note_not_local()
        if not (handles := [HANDLES[id(it)] for it in tensors if id(it) in HANDLES]):
            return
        with without_function_modes():
            if are_outputs:
                outputs.cut_off_lone_views(handles)
            self._seal_if_needed(relatives := [it for root in {it.root for it in handles} for it in root.relatives()])
            # A segment holds its inputs' tokens, which are about to be spent.
            if any(it.segment is self.segment.inputs for it in relatives):
                self.seal()
            roots = list(dict.fromkeys(it.root for it in handles))  # Sealing may have cut off a view.
            for tensor, handle in outputs.make_whole(self.team, roots, are_outputs):
                self.inputs.hint(tensor, handle.spec.placement)
                if not are_outputs:
                    self.work.gather(tensor)

    def make_all_whole(self) -> None:
        """Leave no proxy in the user's hands, and no history unsealed."""
        held = [proxy for handle in self._living() if (proxy := handle.proxy()) is not None]
        self.make_whole(held)
        self.seal()
