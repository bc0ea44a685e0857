"""A piece is a run of a compiled graph's nodes that the replicas execute as one program, with one instruction."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .._program.instructions import DefineProgram, Layout, ProgramCall, ProgramResult
from .._sharding.calls import describe, map_result, operands_of, tensors_in
from .._sharding.placement import Placement
from .._sharding.tensor import Spec
from .._system.lifetimes import WeakMap
from .._torch.backends import Backend
from .proxies import HANDLES, Handle
from .routes import Recorded, Route
from .sessions import current
from .split_calls import SplitCalls
from .team import Register

_PLAIN_CLASSES = (Tensor, torch.nn.Parameter)


class UsersBackend(NamedTuple):
    """The backend that the user has given to `torch.compile`."""

    function: Backend
    pickled: bytes


class _Operand(NamedTuple):
    """A tensor from outside a piece, as the replicas are to have it."""

    node: fx.Node
    placement: Placement | None


class _Result(NamedTuple):
    """One result of a call within a piece."""

    call: int
    position: int


_Slot = _Operand | _Result


class _DraftedCall(NamedTuple):
    """A call within a piece."""

    route: Route
    operands: list[_Slot]
    specs: list[Spec]
    """The specs of the call's results. An edit in place has none."""
    has_many: bool
    operations: int


def key_of(controller: SplitCalls, values: Sequence[Any]) -> list[Any]:
    """Return all about some values that the routes of calls on them depend on. Dynamo itself watches the weights."""
    key: list[Any] = []
    for value in values:
        if (handle := HANDLES.get(id(value))) is not None:
            key.append(handle.spec if handle.owner is controller else object())
        elif (hint := controller.inputs.hints.get(id(value))) is not None:
            key.append((hint.spec,))
        elif type(value) is torch.nn.Parameter:
            key.append(None)
        else:
            describe((value,), key, [])
    return key


class Draft:
    """A piece to which further nodes can be added. Each has just been run, and its calls have been recorded."""

    def __init__(self) -> None:
        self.nodes: dict[fx.Node, Any] = {}
        """Each node's value, with slots in the place of its tensors."""
        self.inputs: dict[fx.Node, list[Any]] = {}
        """The nodes from outside whose values it uses, each with its key."""
        self.calls: list[_DraftedCall] = []
        self.with_history: set[_Result] = set()
        self._slots = WeakMap[Handle, _Result]()

    def add(
        self, node: fx.Node, inputs: dict[fx.Node, tuple[Any, list[Any]]], calls: list[Recorded], value: Any
    ) -> bool:
        """Add a node if the replicas can run it by themselves. `inputs` has the values and keys of its arguments."""
        outside = {id(it): name for name, (it, _) in inputs.items() if name not in self.nodes}
        count, results = len(self.calls), tensors_in(value)
        is_plain = all(type(it) in _PLAIN_CLASSES for it in operands_of(value, [it for it, _ in inputs.values()]))
        if not (
            is_plain
            and results
            and all(self._add_call(it, outside) for it in calls)
            and all(map(self._slot_of, results))
        ):
            del self.calls[count:]
            return False
        self.nodes[node] = map_result(self._slot_of, value)
        self.inputs |= {name: key for name, (_, key) in inputs.items() if name not in self.nodes.keys() | self.inputs}
        return True

    def _slot_of(self, tensor: Tensor) -> _Result | None:
        return self._slots.get(HANDLES[id(tensor)]) if id(tensor) in HANDLES else None

    def _add_call(self, call: Recorded, outside: dict[int, fx.Node]) -> bool:
        route, tensors, result, operations = call
        operands: list[_Slot] = []
        for tensor, placement in zip(tensors, route.placements, strict=True):
            if (slot := self._slot_of(tensor)) is None and id(tensor) not in outside:
                return False
            operands.append(slot or _Operand(outside[id(tensor)], placement))
        # A view of a tensor from outside stays there. A checkpoint's second run may find an ordinary one in its place.
        takes_view = route.shortcut is not None and not route.shortcut.may_save
        if (route.edits or takes_view) and type(operands[0]) is _Operand:
            return False
        handles = [] if route.edits else [HANDLES[id(it)] for it in tensors_in(result)]
        for position, handle in enumerate(handles):
            self._slots[handle] = _Result(len(self.calls), position)
        self.calls.append(_DraftedCall(route, operands, [it.spec for it in handles], type(result) is tuple, operations))
        changed = HANDLES[id(tensors[0])].relatives() if route.edits else handles
        self.with_history |= {self._slots[it] for it in changed if it.has_history and it in self._slots}
        return True

    def root_of(self, slot: _Slot) -> _Slot:
        """Return the slot that owns the memory of another."""
        while type(slot) is _Result and self.calls[slot.call].route.is_view:
            slot = self.calls[slot.call].operands[0]
        return slot


class Piece:
    """A function that takes the values of a draft's inputs, and returns those of its nodes that others need.

    The program returns only tensors that own their memory. Views of them are taken anew, to get their handles.
    """

    def __init__(
        self, draft: Draft, module: fx.GraphModule, sizes: dict[fx.Node, Any], differentiated: set[fx.Node]
    ) -> None:
        """Only the `differentiated` nodes can get a gradient. A backend would give the others' weights zeros."""
        self.inputs = [*draft.inputs]
        self.outputs = [it for it in draft.nodes if any(user not in draft.nodes for user in it.users)]
        self._module, self._sizes, self._nodes, self._calls = module, sizes, draft.nodes, draft.calls
        self._key = [part for key in draft.inputs.values() for part in key]
        wanted = [slot for node in self.outputs for slot in _slots_in(draft.nodes[node])]
        self._results = [it for it in dict.fromkeys(map(draft.root_of, wanted)) if type(it) is _Result]
        reached = [slot for node in self.outputs if node in differentiated for slot in _slots_in(draft.nodes[node])]
        self._with_history = draft.with_history.intersection(map(draft.root_of, reached))
        self._operands = [*dict.fromkeys(it for call in draft.calls for it in call.operands if type(it) is _Operand)]
        self._positions = [self.inputs.index(it.node) for it in self._operands]
        self._placements = [it.placement for it in self._operands]
        self._draws = any(it.route.draws for it in draft.calls)
        self._operations = sum(it.operations for it in draft.calls)
        self._program: Register

    @property
    def computes(self) -> bool:
        """Whether the piece does more than to take views."""
        return bool(self._results)

    def define(self, controller: SplitCalls, backend: UsersBackend, is_dynamic: bool) -> None:
        """Give the replicas the program."""
        slots: list[_Slot] = [*self._operands]
        slots += [_Result(index, at) for index, call in enumerate(self._calls) for at in range(len(call.specs))]
        numbers = {slot: number for number, slot in enumerate(slots)}
        calls = [
            ProgramCall(
                it.route.template.number,  # type: ignore[union-attr]
                tuple(numbers[slot] for slot in it.operands),
                None if it.specs and not it.has_many else len(it.specs),
            )
            for it in self._calls
        ]
        specs = {it: self._calls[it.call].specs[it.position] for it in self._results}
        results = [
            ProgramResult(
                numbers[slot], slot in self._with_history, Layout(it.dtype, tuple(it.shape), it.strides), it.placement
            )
            for slot, it in specs.items()
        ]
        definition, team = DefineProgram(calls, results, backend.pickled, self._draws, is_dynamic), controller.team
        first, _ = team.run(definition, lambda first, it: team.replica.define_program(first, it, backend.function))
        self._program, self._context = team.claim(first), controller.division.digest

    def __call__(self, *values: Any) -> Sequence[Any]:
        controller: SplitCalls = current.controller
        tensors, results = [values[at] for at in self._positions], None
        with controller.paused():
            controller.configure(fully=True)
            is_foreseen = controller.division.digest == self._context and key_of(controller, values) == self._key
            is_watched = controller.is_intercepted or controller.has_dispatch_mode
            if is_foreseen and not is_watched and not (self._draws and controller.is_rehearsing):
                results = controller.run_program(
                    self._program, tensors, self._placements, self._draws, self._operations
                )
        if isinstance(results, list):
            known: dict[_Slot, Tensor] = dict(zip([*self._results, *self._operands], [*results, *tensors], strict=True))
            return [_filled(self._nodes[it], partial(self._tensor_of, known)) for it in self.outputs]
        try:
            outputs = self._node_by_node(values)  # After a failure, this raises the plain model's error, if it has one.
            if results is not None:
                raise results
        finally:
            results = None  # Or the error and this frame would hold each other.
        return outputs

    def _tensor_of(self, known: dict[_Slot, Tensor], slot: _Slot) -> Tensor:
        if slot not in known:
            assert type(slot) is _Result
            route, (parent,), *_ = self._calls[slot.call]
            assert route.shortcut is not None
            args, kwargs = route.shortcut.arguments([self._tensor_of(known, parent)])
            views = tensors_in(route.shortcut.func(*args, **kwargs))
            known.update({_Result(slot.call, at): it for at, it in enumerate(views)})
        return known[slot]

    def _node_by_node(self, values: Sequence[Any]) -> list[Any]:
        interpreter = fx.Interpreter(self._module, garbage_collect_values=False)
        interpreter.env = env = self._sizes | dict(zip(self.inputs, values, strict=True))
        for node in self._nodes:
            env[node] = interpreter.run_node(node)
        return [env[node] for node in self.outputs]


def _filled(value: Any, tensor_of: Any) -> Any:
    if type(value) is _Result:
        return tensor_of(value)
    return type(value)([_filled(it, tensor_of) for it in value]) if isinstance(value, list | tuple) else value


def _slots_in(value: Any) -> list[_Result]:
    slots: list[_Result] = []
    _filled(value, slots.append)
    return slots
