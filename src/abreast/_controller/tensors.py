"""The sharded tensors of one call: making their proxies, sealing their history, and making them whole."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._errors import WorkerError, is_out_of_memory, summarize
from .._program.instructions import Configure, Enter, KeepEdges, Saving, serial_of
from .._sharding.context import Division
from .._sharding.placement import Placement
from .._sharding.work import WorkCounter
from .._torch.autograd import backward_task, saved_tensor_hooks
from .._torch.devices import StreamChain, has_streams
from .._torch.entry_points import FIRST_RUNS_HOOKS
from .._torch.modes import (
    dispatch_modes,
    function_modes,
    is_transformed,
    volatile_settings,
    without_function_modes,
    without_top_function_mode,
)
from .._torch.settings import Settings
from .._torch.swapping import profiled
from . import large_outputs, nodes, outputs, proxies
from .backward import SealedSegment
from .inputs import Inputs, take_views
from .nodes import Output, passing_on
from .ports import Port
from .proxies import HANDLES, STAYING, Handle, Owner, new_proxy
from .routes import Recording
from .segments import Input, Segment, trace
from .team import Register
from .weights import Weights

CHECKPOINTING = "torch.utils.checkpoint"
_LEAST_RECORD = 4096


class _Following(threading.local):
    """Each thread has its own controller, or none."""

    controller: Any = None


current = _Following()
"""`current.controller` is the controller that is to see this thread's torch calls, if there is one."""


class ShardedTensors(Owner, TorchFunctionMode):
    """The sharded tensors of one call of the model, and of the user's code in its backward passes."""

    def __init__(self, weights: Weights, division: Division) -> None:
        self.team, self.weights, self.division = weights.team, weights, division
        self.inputs = Inputs(self.team, weights)
        self.segment = Segment(has_idle_replicas=division.first_rank > 0)
        self.work = WorkCounter()
        self.error: BaseException | None = None
        """The error of a worker that was heard of only after the caller had gone on."""
        self.saving: Saving | None = None
        self.is_intercepted = False
        """Whether something of the user's is on that must see whole tensors, such as `vmap`."""
        self.has_dispatch_mode = False
        self.recording: Recording | None = None
        self.returned: Any = None
        """What the user's code is to get when the session ends. Large outputs in it may stay with the replicas."""
        self._device_type = (device := self.team.transport.device).type
        self._streams = StreamChain(device) if has_streams(device) else None
        self._settings: tuple[Any, ...] = ()
        self._made: list[weakref.ref[Handle]] = []
        """The handles that have been made or edited in the running session."""
        self._sealed, self._most_made = 0, _LEAST_RECORD
        self._depth = 0
        self._refreshed_for: int | None = None

    def note_not_local(self, has_edits: bool = False) -> None:
        """Take note of something that cannot be a part of a compiled program."""
        if (recording := self.recording) is not None:
            recording.are_local = False
            recording.has_edits |= has_edits

    def is_in_session_here(self) -> bool:
        return self._depth > 0 and self.team.is_in_session_here()

    @contextmanager
    def session(self, updates_weights: bool = True) -> Iterator[None]:
        """Have the replicas at hand. When the outermost session ends, every proxy that the user holds becomes whole."""
        team, before, current.controller = self.team, current.controller, None
        is_nested = team.is_in_session_here()
        try:
            with team.session(len(self.division.shares), self._note_loss):
                self._depth += 1
                try:
                    task = backward_task()
                    if self._depth == 1:
                        HANDLES.update({id(it.proxy()): it for it in self._living()})  # The large outputs.
                    if self._depth == 1 and updates_weights and (task != self._refreshed_for or task == -1):
                        with without_function_modes():
                            self.weights.refresh(is_for_backward=self._refreshed_for is not None)
                        self._refreshed_for = task
                    self.weights.take_out()
                    yield
                except BaseException as error:
                    if self._depth == 1:
                        self._end(error)
                    raise
                else:
                    if self._depth == 1:
                        self._end(None)
                finally:
                    self._depth -= 1
        finally:
            current.controller = before
            if is_nested:
                team.configured_for = None
                self.weights.take_out()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Within its session, have this controller see the calls."""
        before = current.controller
        try:
            with nullcontext() if self in function_modes() else self:
                current.controller = self
                yield
        finally:
            current.controller = before

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let code run as it would without abreast. It must not be given a proxy."""
        before, current.controller = current.controller, None
        try:
            with without_top_function_mode() if function_modes()[-1:] == [self] else nullcontext():
                yield
        finally:
            current.controller = before

    def _end(self, error: BaseException | None) -> None:
        is_interrupted = error is not None and not isinstance(error, Exception)
        try:
            self.team.pool.monitor.hurry(is_interrupted)
            if self.team.pool.close.alive and not (error is not None and is_out_of_memory(error)):
                self._make_outputs_whole()
        except BaseException as later:
            # A worker's error at an earlier line comes before the user's own. A worker's death does not.
            if error is None or not (is_interrupted or isinstance(later, WorkerError)):
                error = later
                raise
        else:
            # The user's code has caught it, at a line that was not to blame, and perhaps gone on with the lost rows.
            if self.error is not None and (error is None or isinstance(error, WorkerError)):
                raise self.error from None
        finally:
            self.team.pool.monitor.hurry(False)
            for handle in self._living():
                if id(handle.proxy()) in STAYING:
                    HANDLES.pop(id(handle.proxy()), None)
                else:
                    self._lose(handle, error)
            self.inputs.forget()
            self._made = [weakref.ref(it) for handle in self._living() for it in handle.relatives()]
            self._sealed, self._settings, self.returned = 0, (), None
            if not self._unsealed():
                self.segment = Segment(has_idle_replicas=self.division.first_rank > 0)
            self.error = error = None  # Or it and this frame would hold each other, and all that the call has made.

    def _make_outputs_whole(self) -> None:
        with without_function_modes():
            known = self.error
            try:
                self._hand_over_outputs()
                self.team.catch_up()
            except Exception:
                if self.error is not known and self.team.pool.close.alive:  # What came before that line is sound.
                    self._hand_over_outputs()
                raise

    def _hand_over_outputs(self) -> None:
        outputs.cut_off_lone_views(living := self._living())
        staying = large_outputs.leave_with_replicas(living, self.returned, self.team.transport.staying_bytes)
        held = [proxy for it in living if it not in staying and (proxy := it.proxy()) is not None]
        self.make_whole(held, are_outputs=True)
        # The gradient of a sealed view has to be gathered, so a mere view waits for the call that uses it.
        if not staying or not all(it.parent is not None for it in self._unsealed()):
            self.seal()

    def _note_loss(self, serial: int, error: BaseException) -> None:
        self.error = error
        self.inputs.forget()
        self.weights.forget_from(serial)
        for handle in filter(None, [reference() for reference in self._made]):
            if max(serial_of(handle.number), handle.root.edited_at) >= serial:
                handle.has_history = False
                self._lose(handle, error)

    def _lose(self, handle: Handle, error: BaseException | None) -> None:
        if (proxy := handle.proxy()) is not None:
            cause = f" ({summarize(error)})" if error is not None else ""
            proxies.lose(proxy, WorkerError(f"This tensor's rows were lost when the call that made it failed{cause}."))

    def _living(self) -> list[Handle]:
        handles = dict.fromkeys(filter(None, [reference() for reference in self._made]))
        return [it for it in handles if it.proxy() is not None and not it.is_kept]

    def configure(self, fully: bool = False) -> None:
        """Have the replicas follow the settings that this thread has now. Rarer ones are only compared `fully`."""
        team = self.team
        if self._streams is not None and self._streams.add_current():
            self.inputs.forget()  # A copy's memory belongs to the stream that made it.
        if (
            (settings := volatile_settings(self._device_type)) == self._settings
            and team.configured_for is self.work
            and not (fully and team.configuration and team.configuration.settings.are_outdated())
        ):
            return
        self._settings, modes = settings, dispatch_modes()
        self.saving = saving_under(hooks := saved_tensor_hooks())
        # Selective checkpointing only saves time, so it need not see the calls that are split.
        self.has_dispatch_mode = bool(modes)
        self.is_intercepted = (
            (hooks is not None and self.saving is None)
            or is_transformed()
            or any(type(it).__module__ != CHECKPOINTING for it in modes)
        )
        launcher = team.launcher
        wanted = Configure(
            self.division, Settings.capture(launcher.model_device.type, launcher.devices[-1].type), self.saving
        )
        if wanted != team.configuration:
            team.run(wanted)
        team.configuration, team.configured_for = wanted, self.work
        team.replica.tracker.work, team.replica.communicator.on_exchange = self.work, self.work.exchange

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


def saving_under(hooks: Any) -> Saving | None:
    """Return how the replicas are to honour these saved-tensor hooks, or `None` if there are none or the user's own."""
    if hooks is None:
        return None
    name = getattr(hooks[0], "__qualname__", "")
    if getattr(hooks[0], "__module__", None) == CHECKPOINTING:
        return Saving.NOWHERE if name.startswith(FIRST_RUNS_HOOKS) else Saving.IN_A_STASH
    return Saving.ON_THE_HOST if name.startswith("save_on_cpu.") else None
