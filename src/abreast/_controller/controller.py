"""The controller is the torch function mode under which the user's code runs. It sees every torch call.

A call that involves rows, and that a rule covers, becomes an instruction for all replicas, and gives proxies. Any other
call runs in the caller alone, on ordinary tensors and with ordinary autograd. So whatever abreast has no rule for is
right by construction: its operands are made whole first, and the next layer shards its input again.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage, is_grad_enabled
from torch.nn import UninitializedBuffer, UninitializedParameter
from torch.overrides import TorchFunctionMode

from .._errors import is_from_users_code, is_out_of_memory
from .._program.instructions import STASH, Conform, EmptyStashes, Layout, Saving
from .._program.replica import Outcome, value_of
from .._sharding.calls import Call, describe, map_result, names_in, tensors_in
from .._sharding.functions import Traits, edited_by, traits_of
from .._sharding.shortcuts import BUILTINS
from .._sharding.tensor import Spec
from .._sharding.tracker import MOST_PLANS, Division
from .._sharding.work import operations
from .._torch.compilers import stance
from .._torch.private import (
    active_functorch_transform,
    are_function_subclasses_on,
    function_modes,
    has_one_owner,
    is_view,
    overloaded_arguments,
    saved_tensor_hooks,
    tensors_using,
    without_dispatch_modes,
    without_function_modes,
    without_top_function_mode,
)
from .._torch.rng import next_seed
from .._torch.swapping import are_operands_held, can_swap
from . import special
from .escapes import Escapes
from .inputs import Origin, is_plain
from .journal import Journal
from .proxies import HANDLES, become
from .routes import Route, route_for
from .segments import Ticket
from .team import Register
from .tensors import ShardedTensors, current
from .weights import Weights

_ONLY_READ = names_in(
    """
    item tolist __bool__ __int__ __float__ __index__ __complex__ __contains__ equal allclose is_nonzero nonzero argwhere
    _unique2 unique_dim unique_consecutive bincount histc multinomial bernoulli normal poisson quantile
    """
)
"""Functions without a rule that neither edit nor view their operands, so that a gathered copy serves them."""
_WRITE_UNANNOUNCED = ("batch_norm", "instance_norm", "moving_avg", "rrelu_with_noise")
_QUERIES: set[Any] = set()
"""The functions met so far that a proxy answers by itself, such as `dim`. They are most of all calls."""
_MOST_HELD_BYTES = 64 << 20
_CALL_MICROSECONDS, _OPERATIONS_A_MICROSECOND = 12, 4000


class Controller(ShardedTensors, TorchFunctionMode):
    """The function mode of one call of the model. The user's code in that call's backward passes runs under it too."""

    def __init__(self, weights: Weights, division: Division, escapes: Escapes) -> None:
        super().__init__(weights, division)
        self.escapes = escapes
        self.journal: Journal | None = None
        """While the call could still be started again, what that would have to undo."""
        self.other_rows: dict[int, Callable[[], None]] = {}
        """The functions that divide the arguments along another axis instead, by its size."""
        self.has_drawn = False
        self.context = hash(division[:3])
        self._opened: list[Callable[..., Any]] = []
        self._temporaries = weakref.WeakSet[UntypedStorage]()
        """The memory that calls in the caller have taken for their results."""
        self._is_mixed = self.team.launcher.devices[-1].type != self.team.launcher.model_device.type

    def divide(self, division: Division) -> None:
        """Go on under another division of the batch among the same replicas."""
        self.division, self.context, self.team.configured_for = division, hash(division[:3]), None

    @contextmanager
    def following(self) -> Iterator[None]:
        """Run the user's code under this controller. Compiled code cannot take proxies, so it runs eagerly."""
        with self.session(), stance("force_eager"), nullcontext() if self in function_modes() else self:
            current.controller = self
            with self.escapes.watching(self):
                yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let code run as it would without abreast. It must not be given a proxy."""
        before, current.controller = current.controller, None
        try:
            with without_top_function_mode() if function_modes()[-1:] == [self] else nullcontext():
                yield
        finally:
            current.controller = before

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        if func in _QUERIES or current.controller is not self:
            return func(*args, **kwargs)
        if types and types != (Tensor,):
            if any(issubclass(it, UninitializedParameter | UninitializedBuffer) for it in types):
                return func(*args, **kwargs)
            if (result := self._through_subclasses(func, types, args, kwargs)) is not NotImplemented:
                return result
        if func in BUILTINS and (builtin := BUILTINS[func](*args, **kwargs)):
            (func, args), kwargs = builtin, {}
        traits = traits_of(func)
        if traits.asks == "whole":
            _QUERIES.add(func)
            return func(*args, **kwargs)
        if (handle := special.HANDLERS.get(traits.full_name)) and (
            result := handle(self, func, args, kwargs)
        ) is not NotImplemented:
            return result
        if traits.body is not None and func not in self._opened:
            self._opened.append(func)  # If the body leads back to `func`, that inner call has no rule.
            try:
                with self:
                    return traits.body(*args, **kwargs)
            finally:
                self._opened.pop()
        result = self.split(func, args, kwargs) if traits.rule is not None else NotImplemented
        return self.run_whole(func, args, kwargs) if result is NotImplemented else result

    def _through_subclasses(self, func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Give tensor subclasses their turn first, so that the calls which they make come back here."""
        for operand in (
            overloaded_arguments(operands_of([*args, *kwargs.values()])) if are_function_subclasses_on() else ()
        ):
            if type(operand) is not Tensor:
                with self:
                    if (result := operand.__torch_function__(func, types, args, kwargs)) is not NotImplemented:
                        return result
        return NotImplemented

    def spec_of(self, key: int) -> Spec | None:
        """Return how the tensor with this `id` is sharded, or is to be when it is used."""
        known = HANDLES.get(key) or self.inputs.hints.get(key)
        return None if known is None else known.spec

    def _key_of(self, key: int) -> object:
        if (known := HANDLES.get(key) or self.inputs.hints.get(key)) is not None:
            return known.spec
        return None if (weight := self.weights.at_hand.get(key)) is None else weight.signature

    def split(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a call on the replicas' shares, or return `NotImplemented` if it has to run whole."""
        key: list[Any] = [func, self.context, *kwargs]
        call = Call(func, args, kwargs, tensors := list[Tensor]())
        describe([*args, *kwargs.values()] if kwargs else args, key, tensors, self._key_of)
        key.append(is_proxy := bool(tensors) and id(tensors[0]) in HANDLES)
        if (route := self.team.routes.get(tuple(key))) is None:
            return self._split_anew(call, key, is_proxy)
        if route.is_identity:
            return tensors[0]
        if route.template is None:
            return self._view_in_place(route, call) if route.view_placements else NotImplemented
        self.configure(route.heeds_rarer_settings)
        if self.is_intercepted:
            return NotImplemented
        if route.likely_rows in self.other_rows:
            self.other_rows[route.likely_rows]()
            return self.split(func, args, kwargs)
        if self.has_dispatch_mode:
            with without_dispatch_modes():
                return self._by_route(route, call)
        return self._by_route(route, call)

    def _split_anew(self, call: Call, key: list[Any], is_proxy: bool) -> Any:
        traits, specs = traits_of(call.func), [self.spec_of(id(it)) for it in call.tensors]
        assert traits.rule is not None
        if not (any(specs) or traits.rule.for_replicated):
            return NotImplemented
        if traits.rule.kind == "composite":
            with self:
                return traits.rule.function(call.func, *call.args, **call.kwargs)
        self.configure()
        if self.is_intercepted:
            return NotImplemented
        sizes = call.tensors[1:]
        if (
            traits.rule.kind == "view"
            and sizes
            and all(not it.ndim and it.dtype in (torch.int32, torch.int64) for it in sizes)
        ):
            args, kwargs = call.arguments([call.tensors[0], *map(int, self.copies(sizes))])
            return self.__torch_function__(call.func, (), args, kwargs)
        if len(self.team.routes) >= MOST_PLANS:
            self.team.routes.clear()
        with self.team.replica.tracker, without_dispatch_modes() if self.has_dispatch_mode else nullcontext():
            self.team.routes[tuple(key)] = route_for(self.team, traits, call, specs, is_proxy, key)
        return self.split(*call[:3])

    def _view_in_place(self, route: Route, call: Call) -> Any:
        """Take views of an ordinary tensor that has rows, and note where theirs are."""
        results = tensors_in(result := call.func(*call.args, **call.kwargs))
        self.configure()
        if not self.is_intercepted:
            if not route.view_specs:
                route.view_specs = [
                    Spec.of(it.shape, it.stride(), it, at)
                    for it, at in zip(results, route.view_placements, strict=True)
                ]
            origin = None if route.view_template is None else Origin(call.tensors[0], route.view_template)
            for position, (view, spec) in enumerate(zip(results, route.view_specs, strict=True)):
                if view is not call.tensors[0]:
                    self.inputs.set_hint(view, spec, origin, position)
        return result

    def _by_route(self, route: Route, call: Call) -> Any:
        team, tensors, traits, template = self.team, call.tensors, traits_of(call.func), route.template
        assert template is not None
        for key, tensor in zip(map(id, tensors), tensors, strict=True):
            if key not in self.weights.at_hand and not (
                HANDLES[key].owner is self if key in HANDLES else self.inputs.can_load(tensor)
            ):
                return NotImplemented
        target, linked = None, ()
        if route.copies_target:
            if not self._is_temporary(tensors[0]):
                return NotImplemented
            self.before_whole_edit(tensors[0])
            tensors = [tensors[0].view_as(tensors[0]), *tensors[1:]]  # The target itself is about to be replaced.
        elif traits.edits:
            target = HANDLES[id(tensors[0])]
            if any(it.is_fragile for it in target.relatives()) and (is_grad_enabled() or target.root.has_history):
                return NotImplemented
            linked = self.before_edit(target)  # type: ignore[assignment]

        operands = self.operands(tensors, route.placements)
        seed = 0
        if route.draws:
            seed, self.has_drawn = next_seed(), True
        self.work.function, divided, team.replica.tracker.has_idle_replicas = traits.name, self.work.divided, False
        try:
            first, outcome = team.call(template, [it.number for it in operands], seed, call, route.work)
            count = 1 if type(outcome) is tuple else len(outcome.results)
            registers = [team.claim(first + position) for position in range(count)]
            if route.raises_at_once:
                team.meet_after_call()
        except Exception as error:
            if not self._may_be_ours(error):
                raise
            failure = [error]
        else:
            route.has_idle_replicas |= team.replica.tracker.has_idle_replicas
            self.segment.has_idle_replicas |= route.has_idle_replicas
            if self.saving is Saving.IN_A_STASH:
                self.hand_in_stash(
                    first, route.has_idle_replicas and traits.rule is not None and traits.rule.kind != "view"
                )
            if type(outcome) is tuple:
                return self._single_result(route, call, registers[0], outcome[0])
            if template.value.shortcut is not None:
                route.work = _CALL_MICROSECONDS + (self.work.divided - divided) / _OPERATIONS_A_MICROSECOND
            if outcome.result is NotImplemented:
                return NotImplemented
            if target is not None:
                self.after_edit(target, linked)
            return self._results(route, call, operands, registers, outcome)
        return self._after_failure(route, call, failure)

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

    def _single_result(self, route: Route, call: Call, register: Register, local: Tensor) -> Tensor:
        has_grad = is_grad_enabled()
        proxy, handle = self.proxy(register, has_grad and local.requires_grad)
        if route.is_view:
            view = route.view_call(has_many=False)
            handle.descend_from(HANDLES[id(call.tensors[0])], view, 0, route.is_detached)
        elif self.segment.held_bytes > _MOST_HELD_BYTES:
            self.seal()
        return proxy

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
        is_first = outcome.result is outcome.operands[0] and len(operands) == 1
        route.is_identity = is_first and not (traits_of(call.func).edits or call.kwargs.get("requires_grad"))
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
        if replicated or self.segment.held_bytes > _MOST_HELD_BYTES:
            self.seal(replicated)
        return tensors

    def hand_in_stash(self, first: int, may_be_filled_elsewhere: bool) -> None:
        """Give the running checkpoint a ticket for what an instruction has saved, as if that were one tensor.

        So the checkpoint's second run stops where the plain model's does. The ticket is redeemed for that run's stash.
        """
        stash = self.team.claim(first + STASH)
        if stash.value.tensors or (may_be_filled_elsewhere and is_grad_enabled()):
            (pack, unpack), ticket = saved_tensor_hooks(), torch.empty(0, device="cpu")
            vars(ticket)["stash"] = stash
            if (packed := pack(ticket)) is not ticket:
                self.team.run(EmptyStashes([stash.number]))
                self.segment.tickets.append(Ticket(stash, lambda: unpack(packed).stash))

    def run_whole(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a call in the caller alone, on ordinary tensors."""
        traits = traits_of(func)
        call = Call(func, args, kwargs, operands_of([*args, *kwargs.values()]))
        self.work.function = traits.name
        if self.is_intercepted:
            self.work.function = f"the saved-tensor hooks or dispatch mode around {traits.name}"
        edited = edited_by(traits, call) if traits.edits or "out" in kwargs else ()
        if any(word in traits.name for word in _WRITE_UNANNOUNCED):
            edited = [it for it in call.tensors[1:] if not isinstance(it, torch.nn.Parameter) and id(it) not in HANDLES]
        if own := [it for it in call.tensors if id(it) in HANDLES and HANDLES[id(it)].owner is self]:
            is_pure = traits.name in _ONLY_READ or (traits.rule is not None and traits.rule.kind == "labels")
            if is_pure and not edited and (result := self._on_copies(traits, call)) is not NotImplemented:
                return result
            self.make_whole(own)
        for tensor in edited:
            self.before_whole_edit(tensor)
        result = func(*args, **kwargs)
        self._note_whole(traits, call, result)
        for tensor in edited:
            self.inputs.check_hint(tensor)
        return result

    def _on_copies(self, traits: Traits, call: Call) -> Any:
        describe([*call.args, *call.kwargs.values()], [], tensors := list[Tensor]())
        result = call.on(copies := self.copies(tensors))
        gathered = [copy.untyped_storage() for copy, it in zip(copies, tensors, strict=True) if copy is not it]
        if any(_storage_of(it) is storage for it in tensors_in(result) for storage in gathered):
            return NotImplemented
        self._note_whole(traits, call._replace(tensors=copies), result)
        return result

    def _note_whole(self, traits: Traits, call: Call, result: Any) -> None:
        with without_function_modes():
            if not active_functorch_transform():
                self.work.repeat(operations(traits.name, call, result), call.tensors, result)
                is_new = type(result) is Tensor and all(result is not it for it in call.tensors)
                if is_new and (storage := _storage_of(result)) is not None and tensors_using(storage) == 1:
                    self._temporaries.add(storage)

    def _is_temporary(self, tensor: Tensor) -> bool:
        """Tell whether a tensor may become a proxy: this call has made it, and nothing else can see its memory."""
        storage = tensor.untyped_storage()
        is_alone = (
            storage in self._temporaries
            and storage.resizable()
            and tensors_using(storage) == 1
            and has_one_owner(tensor)
            and can_swap(tensor)
            and not are_operands_held()
        )
        is_dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
        keeps_its_node = tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad or not is_grad_enabled())
        return is_alone and is_dense and not keeps_its_node

    def before_whole_edit(self, tensor: Tensor, is_exposed: bool = False) -> None:
        """Prepare for a change to an ordinary tensor's values or history. An exposed one may change at any time."""
        with without_function_modes():
            if (storage := _storage_of(tensor)) is None:
                return
            if id(storage) in self.segment.storages:  # The segment's edge must lead to what the tensor was.
                self.seal()
            self.inputs.before_edit(storage, is_exposed)
            if is_exposed:
                self._temporaries.discard(storage)
            if self.journal is not None and storage not in self._temporaries:
                self.journal.note_edit(storage, is_certain=not is_exposed)

    def before_unseen_code(self) -> None:
        """Prepare for code that may edit any ordinary tensor, or run a backward pass."""
        with without_function_modes():
            self.seal()
            self.inputs.forget()
            self.weights.before_any_edit()

    def serve_escaped(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.escapes.serve(self, func, args, kwargs)


def operands_of(values: Sequence[Any]) -> list[Tensor]:
    """Return the tensors among some arguments. A long list that starts with a number is taken for data."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple) and not (len(value) > 8 and isinstance(value[0], int | float)):
            tensors += operands_of(value)
        elif type(value) is slice:
            tensors += operands_of((value.start, value.stop, value.step))
    return tensors


def _storage_of(tensor: Tensor) -> UntypedStorage | None:
    try:
        return tensor.untyped_storage() if is_plain(tensor) else None
    except NotImplementedError:  # A transform has wrapped it.
        return None
