"""A call that involves rows, and that a rule covers, becomes an instruction for all replicas, and gives proxies.

The first call of a kind goes through the tracker. Most later ones take a shortcut, which is where a step spends its
time outside kernels.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._errors import is_from_users_code, is_out_of_memory
from .._program.instructions import STASH, Conform, Layout
from .._program.replica import Outcome, value_of
from .._sharding.calls import AS_THEY_ARE, UNUSUAL, Call, describe, map_result, tensors_in
from .._sharding.context import Division
from .._sharding.functions import traits_of
from .._sharding.placement import Placement
from .._sharding.tensor import Spec
from .._sharding.tracker import bytes_of_plan
from .._torch.autograd import saved_tensor_hooks
from .._torch.modes import without_dispatch_modes, without_function_modes
from .._torch.phases import phase
from .._torch.rng import next_seed
from .._torch.swapping import hidden_from_shape_profiler
from .._torch.tensors import is_view
from .escapes import Escapes
from .inputs import Origin
from .proxies import HANDLES, Handle, become
from .routes import Recorded, Recording, Route, route_for
from .segments import Ticket
from .team import Register
from .weights import Weights
from .whole_calls import WholeCalls

_MOST_HELD_BYTES = 64 << 20


class SplitCalls(WholeCalls):
    """The calls that the replicas run, each on its own rows."""

    def __init__(self, weights: Weights, division: Division, escapes: Escapes) -> None:
        super().__init__(weights, division)
        self.escapes = escapes
        self.other_rows: dict[int, Callable[[], None]] = {}
        """The functions that divide the arguments along another axis instead, by its size."""
        self.has_drawn = False
        self._context = division.digest
        self._is_mixed = self.team.launcher.devices[-1].type != self.team.launcher.model_device.type

    @abstractmethod
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Run any call of the user's."""

    def divide(self, division: Division) -> None:
        """Go on under another division of the batch among the same replicas."""
        self.division, self._context, self.team.configured_for = division, division.digest, None

    def spec_of(self, key: int) -> Spec | None:
        """Return how the tensor with this `id` is sharded, or is to be when it is used."""
        known = HANDLES.get(key) or self.inputs.hints.get(key)
        return None if known is None else known.spec

    def split(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a call on the replicas' shares, or return `NotImplemented` if it has to run whole."""
        key = [func, self._context, *kwargs]
        tensors: list[Tensor] = []
        for value in (*args, *kwargs.values()) if kwargs else args:  # `describe` would do, but these are quicker here.
            if (handle := HANDLES.get(id(value))) is not None and handle.owner is self:
                key.append(handle.spec)
                tensors.append(value)
            elif type(value) in AS_THEY_ARE:
                key.append(value)
            elif (weight := self.weights.at_hand.get(id(value))) is not None and id(value) not in self.inputs.hints:
                key.append(weight.signature)
                tensors.append(value)
            else:
                describe((value,), key, tensors, self._key_for)
        if (route := self.team.routes.get(tuple(key))) is None:
            return self._split_anew(Call(func, args, kwargs, tensors), key)
        if route.is_identity:
            return tensors[0]
        if route.template is None:
            return self._hint(route, func(*args, **kwargs), tensors[0]) if route.view_placements else NotImplemented
        self.configure(route.heeds_rarer_settings)
        if self.is_intercepted:
            return NotImplemented
        if self.has_dispatch_mode:
            with without_dispatch_modes():
                return self._by_plan(route, Call(func, args, kwargs, tensors))
        if route.shortcut is not None and self.recording is None:
            return self._by_shortcut(route, func, args, kwargs, tensors)
        if route.likely_rows in self.other_rows:
            self.other_rows[route.likely_rows]()
            return self.split(func, args, kwargs)
        return self._by_plan(route, Call(func, args, kwargs, tensors))

    def _key_for(self, tensor: Tensor) -> object:
        """Return what stands for a tensor in the key of a route, or `None` if its metadata does."""
        if (handle := HANDLES.get(key := id(tensor))) is not None:
            return handle.spec if handle.owner is self else UNUSUAL
        if (hint := self.inputs.hints.get(key)) is not None:
            return (hint.spec,)
        if (weight := self.weights.at_hand.get(key)) is not None:
            return weight.signature
        return None if self.inputs.can_load(tensor) else UNUSUAL

    def _split_anew(self, call: Call, key: list[Any]) -> Any:
        traits, specs = traits_of(call.func), [self.spec_of(id(it)) for it in call.tensors]
        assert traits.rule is not None
        if not (any(specs) or traits.rule.for_replicated):
            return NotImplemented
        self.configure()
        if self.is_intercepted:
            return NotImplemented
        sizes = call.tensors[1:] if traits.rule.kind == "view" else []
        if sizes and all(not it.ndim and it.dtype in (torch.int32, torch.int64) for it in sizes):
            return self.split(call.func, *call.arguments([call.tensors[0], *map(int, self.copies(sizes))]))
        with self.team.replica.tracker, without_dispatch_modes() if self.has_dispatch_mode else nullcontext():
            route = route_for(self.team, traits, call, specs, key)
        self.team.routes.put(tuple(key), route, bytes_of_plan(key, route.step))
        return self.split(*call[:3])

    def _hint(self, route: Route, result: Any, parent: Tensor) -> Any:
        """Note where the views of an ordinary tensor that has rows have theirs, and return them."""
        results = tensors_in(result)
        self.configure()
        if not self.is_intercepted:
            if not route.view_specs:
                route.view_specs = [
                    Spec.of(it.shape, it.stride(), it, at)
                    for it, at in zip(results, route.view_placements, strict=True)
                ]
            origin = None if route.view_template is None else Origin(parent, route.view_template)
            for position, (view, spec) in enumerate(zip(results, route.view_specs, strict=True)):
                if view is not parent:
                    self.inputs.set_hint(view, spec, origin, position)
        return result

    def _by_shortcut(
        self, route: Route, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        team, template, has_grad, seed = self.team, route.shortcut, is_grad_enabled(), 0
        assert template is not None
        if (linked := self._before_edit(tensors[0]) if route.edits else ()) is None:
            return NotImplemented
        loaded, numbers = [], []
        parts: list[Tensor] = []
        for tensor in tensors:
            operand: Any = HANDLES.get(id(tensor))
            if operand is None:
                operand = self.inputs.register(tensor, route.placements[len(parts)], self.segment if has_grad else None)
                loaded.append(operand)  # Or a copy that is only for this call would be freed before it.
            elif operand.token is not None and has_grad and operand.segment is not self.segment.inputs:
                self._enter(operand)
            numbers.append(operand.number)
            parts.append(operand.local)
        if route.draws:
            team.replica.tracker.seed = seed = next_seed()
            self.has_drawn = True
        if route.may_fail_elsewhere:
            team.note_place()
        if route.exchanges:
            self.work.function, team.replica.communicator.count = traits_of(func).name, 0
        try:
            number, local = team.call((route.number, numbers, seed), route.work, template, parts)
        except Exception as error:
            if not self._may_be_ours(error):
                raise
            failure = [error]
        else:
            self.work.divided += route.operations
            if route.has_idle_replicas:
                self.segment.has_idle_replicas = True
            result: Any = tensors[0]
            if type(spec := template.spec) is Spec:
                result = self.proxy_for(handle := Handle(self, number, local, spec, has_grad and local.requires_grad))
                if route.is_view:
                    handle.descend_from(HANDLES[id(tensors[0])], route.view_call(False), 0, route.is_detached)
            elif spec is not None:
                result = self._views(route, HANDLES[id(result)], number, local)
            else:
                self.after_edit(HANDLES[id(result)], linked)
            if self.saving is not None:
                self.hand_in_stash(number, route.has_idle_replicas)
            if loaded and not route.edits:
                self._seal_if_it_holds_much()
            return result
        return self._after_failure(route, Call(func, args, kwargs, tensors), failure)

    def _views(self, route: Route, parent: Handle, first: int, locals_: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the proxies for the results of a call like `chunk`."""
        view, proxies = route.view_call(has_many=True), []
        for position, (local, spec) in enumerate(zip(locals_, view.template.spec, strict=True)):
            handle = Handle(self, first + position, local, spec, view.has_grad and local.requires_grad)
            proxies.append(self.proxy_for(handle))
            handle.descend_from(parent, view, position, False)
        return tuple(proxies)

    def _before_edit(self, proxy: Tensor) -> list[Handle] | None:
        """Return those whose history an edit of a proxy is to change, or `None` if autograd may have to object."""
        target = HANDLES[id(proxy)]
        is_fragile = target.is_fragile
        if target.parent is not None or target.family:
            is_fragile = any(it.is_fragile for it in target.relatives())
        return None if is_fragile and (is_grad_enabled() or target.root.has_history) else self.before_edit(target)

    def _by_plan(self, route: Route, call: Call) -> Any:
        team, tensors, traits, template = self.team, call.tensors, traits_of(call.func), route.template
        assert template is not None
        if route.copies_target:
            if not self.temporaries.is_alone(tensors[0]):
                return NotImplemented
            self.before_whole_edit(tensors[0])
            with hidden_from_shape_profiler():  # The target itself is about to be replaced.
                tensors = [tensors[0].view_as(tensors[0]), *tensors[1:]]
        if (linked := self._before_edit(tensors[0]) if route.edits else ()) is None:
            return NotImplemented

        operands, divided = self.operands(tensors, route.placements), self.work.divided
        self.work.function, team.replica.tracker.has_idle_replicas = traits.name, False
        self.has_drawn |= route.draws
        try:
            with phase("compute"), self.drawing() if route.draws else nullcontext():
                instruction = template.number, [it.number for it in operands], next_seed() if route.draws else 0
                first, outcome = team.call_by_plan(instruction, route.work)
            registers = [team.claim(first + position) for position in range(len(outcome.results))]
            if route.raises_at_once:
                team.meet_after_call()
        except Exception as error:
            if not self._may_be_ours(error):
                raise
            failure = [error]
        else:
            route.has_idle_replicas |= team.replica.tracker.has_idle_replicas
            self.segment.has_idle_replicas |= route.has_idle_replicas
            if self.saving is not None:  # There must be a ticket just if there is one when the call comes again.
                is_view = (traits.rule is not None and traits.rule.kind == "view") or not template.value.may_save
                self.hand_in_stash(first, route.has_idle_replicas and not (is_view or _is_identity(call, outcome)))
            route.note_operations(self.work.divided - divided)
            if outcome.result is NotImplemented:
                return NotImplemented
            if route.edits:
                self.after_edit(HANDLES[id(tensors[0])], linked)
            if (result := self._results(route, call, operands, registers, outcome)) is not NotImplemented:
                route.adopt_shortcut(call)
                if self.recording is not None:
                    recorded = Recorded(route, call.tensors, result, self.work.divided - divided)
                    self._record(self.recording, recorded, outcome.is_local)
            return result
        return self._after_failure(route, call, failure)

    def _record(self, recording: Recording, call: Recorded, is_local: bool) -> None:
        specs, ranks = filter(None, map(self.spec_of, map(id, call.tensors))), self.team.replica.tracker.ranks
        are_all_busy = all(
            it.placement.axis is not None and all(map(it.placement.partition.count, ranks)) for it in specs
        )
        recording.are_local &= is_local and are_all_busy and not (self._is_mixed or call.route.raises_at_once)
        recording.has_edits |= call.route.edits
        recording.calls.append(call)

    def run_program(
        self, program: Register, tensors: list[Tensor], placements: list[Placement | None], draws: bool, operations: int
    ) -> list[Tensor] | Exception:
        """Have the replicas run a compiled program on their parts of some tensors.

        Return its results, or else its error if the plain model might have another, or none.
        """
        team, operands = self.team, self.operands(tensors, placements)
        self.has_drawn |= draws
        team.note_place()
        try:
            instruction = program.number, [it.number for it in operands], next_seed() if draws else 0
            first, locals_ = team.call(instruction, math.inf, program.value, [it.local for it in operands])
        except Exception as error:
            if not self._may_be_ours(error):
                raise
            return error
        self.work.divided += operations
        results = enumerate(zip(locals_, program.value.spec, strict=True), first)
        proxies = [self.proxy_for(Handle(self, at, local, spec, local.requires_grad)) for at, (local, spec) in results]
        self.hand_in_stash(first, self.division.first_rank > 0)
        return proxies

    def _may_be_ours(self, error: Exception) -> bool:
        """Tell whether a call that has failed on shares could do otherwise on the whole batch."""
        is_lost = self.error is not None or not self.team.pool.close.alive
        return not (
            is_lost or is_out_of_memory(error) or (not self.team.has_failed_elsewhere and is_from_users_code(error))
        )

    def _after_failure(self, route: Route, call: Call, failure: list[Exception]) -> Any:
        """Let the whole batch decide. It raises the plain model's error, or shows that the call was sound."""
        is_workers = self.team.has_failed_elsewhere and not route.raises_at_once
        try:
            if not traits_of(call.func).edits:
                return self.run_whole(*call[:3])
            with torch.no_grad():  # Some replicas may have made the edit, so it cannot be made again.
                call.on([it.clone() for it in self.copies(call.tensors)])
        except Exception as error:
            if not (is_workers and type(error) is type(failure[0])):  # That one names the replica.
                raise
            raise failure[0] from None
        else:
            raise failure[0]
        finally:
            failure.clear()  # Or it and the frames in its traceback would hold each other.

    def _results(
        self, route: Route, call: Call, operands: list[Register], registers: list[Register], outcome: Outcome
    ) -> Any:
        """Return what the user's code is to get for the result of a call that has taken no shortcut."""
        given = dict(zip(map(id, outcome.operands), call.tensors, strict=True))
        if route.copies_target:
            del given[id(outcome.operands[0])]
        new = {id(it): (at, it) for at, it in enumerate(outcome.results) if id(it) not in given}
        if route.is_view is None and not self._learn_aliasing(
            route, call, operands, [it for _, it in new.values()], outcome
        ):
            return NotImplemented
        made = self.take_results([registers[at] for at, _ in new.values()], conforms=not route.is_view)
        if route.is_view:
            view = route.view_call(has_many=not isinstance(outcome.result, Tensor))
            for proxy, (position, _) in zip(made, new.values(), strict=True):
                HANDLES[id(proxy)].descend_from(HANDLES[id(call.tensors[0])], view, position, route.is_detached)
        if route.copies_target:
            self.inputs.hints.pop(id(call.tensors[0]), None)
            with without_function_modes():
                become(call.tensors[0], made[0])
            made[0] = call.tensors[0]
        given.update(zip(new, made, strict=True))
        return map_result(lambda it: given[id(it)], outcome.result)

    def _learn_aliasing(
        self, route: Route, call: Call, operands: list[Register], new: list[Tensor], outcome: Outcome
    ) -> bool:
        """Find out from a call's first run whether its results are views. Return whether such a call can be split."""
        storages = [it.value[0].untyped_storage() for it in operands]
        views = [it for it in new if any(value_of(it)[0].untyped_storage() is storage for storage in storages)]
        is_of_one_proxy = len(operands) == 1 and id(call.tensors[0]) in HANDLES
        if views and not (is_of_one_proxy and len(views) == len(new)):
            route.template = None
            return False
        route.is_view = bool(views)
        route.is_detached = traits_of(call.func).name in ("detach", "data")
        route.is_identity = _is_identity(call, outcome)
        return True

    def take_results(self, registers: Sequence[Register], conforms: bool = True) -> list[Tensor]:
        """Return a proxy for each sharded result of an instruction, and an ordinary tensor for each replicated one."""
        tensors, replicated, has_grad = [], [], is_grad_enabled()
        for register in registers:
            local, spec = register.value
            if self._is_mixed and conforms:
                layout = Layout(local.dtype, *((tuple(spec.shape), spec.strides) if spec else ((), ())))
                self.team.run(Conform(register.number, layout), lambda *_: None)
            if spec is not None:
                tensors.append(self.proxy(register, has_grad and local.requires_grad)[0])
                continue
            tensors.append(local.detach() if local.requires_grad or is_view(local) else local)
            if local.requires_grad:
                replicated.append((register, tensors[-1]))
        if replicated:
            self.seal(replicated)
        self._seal_if_it_holds_much()
        return tensors

    def _seal_if_it_holds_much(self) -> None:
        """An open segment keeps its inputs alive, and a long loop may make a new one in each turn."""
        if self.segment.held_bytes > _MOST_HELD_BYTES:
            self.seal()

    def hand_in_stash(self, first: int, may_be_filled_elsewhere: bool) -> None:
        """Give a running checkpoint a ticket for what an instruction has saved, as if that were one tensor.

        So the checkpoint's second run stops where the plain model's does. The ticket is redeemed for that run's stash.
        That run stops by raising here, so the instruction's results must have been claimed, or workers would keep them.
        """
        if first + STASH not in self.team.replica.registers:
            return
        stash = self.team.claim(first + STASH)
        if stash.value.layouts or (may_be_filled_elsewhere and is_grad_enabled()):
            (pack, unpack), ticket = saved_tensor_hooks(), torch.empty(0, device="cpu")
            vars(ticket)["stash"] = stash
            if (packed := pack(ticket)) is not ticket:
                self.segment.tickets.append(Ticket(stash, unpack, packed))


def _is_identity(call: Call, outcome: Outcome) -> bool:
    """Tell whether a call has only returned its operand, as dropout does in evaluation."""
    is_operand = len(outcome.operands) == 1 and outcome.result is outcome.operands[0]
    return is_operand and not (traits_of(call.func).edits or call.kwargs.get("requires_grad"))
