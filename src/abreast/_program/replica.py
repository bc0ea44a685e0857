"""A replica is the interpreter of the caller's instructions. The caller has one too, and runs each as it sends it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import increment_version, save_on_cpu

from .._sharding.calls import tensors_in
from .._sharding.collectives import Communicator
from .._sharding.functions import traits_of
from .._sharding.placement import in_layout
from .._sharding.tensor import Sharded, Spec
from .._sharding.tracker import Tracker
from .._torch.backends import Backend
from .._torch.modes import with_function_subclasses
from .._torch.phases import phase
from .._torch.storage import dense_strides
from .._torch.swapping import hidden_from_shape_profiler
from .._transport.interface import Transport
from .._transport.peers import Peers
from . import instructions as ins
from . import rowwise, tape
from .instructions import STASH, Saving
from .programs import Program, Variants
from .templates import CallTemplate

Value = tuple[Tensor, Spec | None]
"""A tensor in a register: a local tensor with the spec of the whole, or a replicated one with `None`."""


class Outcome(NamedTuple):
    """What a call has given that took no shortcut."""

    result: Any
    """The function's own result, or `NotImplemented` if it needs its inputs gathered."""
    operands: list[Tensor]
    results: list[Tensor]
    """The tensors that are now in registers."""
    is_local: bool
    """Whether the replicas could make such a call as a part of a program."""


def value_of(tensor: Tensor) -> Value:
    return (tensor.local, tensor.spec) if type(tensor) is Sharded else (tensor, None)


def tensor_of(value: Value) -> Tensor:
    return value[0] if value[1] is None else Sharded.of(*value)  # type: ignore[arg-type]


class Replica:
    """The registers of one process, and the methods that run instructions on them."""

    def __init__(self, transport: Transport, peers: Peers) -> None:
        self.registers: dict[int, Any] = {}
        self.communicator = Communicator(peers)
        self.tracker = Tracker(self.communicator)
        self.saving: Saving | None = None
        self._transport, self._variants = transport, Variants()
        self._methods: dict[type, Callable[[Replica, int, Any], Any]] = {
            ins.Configure: Replica._configure,
            ins.Define: Replica._define,
            ins.DefineProgram: Replica.define_program,
            ins.Load: Replica._load,
            ins.MapWeights: Replica._map_weights,
            ins.ViewWeight: Replica._view_weight,
            ins.NoteEdits: Replica._note_edits,
            ins.MakeLeaf: Replica._make_leaf,
            ins.Enter: Replica._enter,
            ins.Conform: Replica._conform,
            ins.KeepEdges: Replica._keep_edges,
            ins.Gather: Replica._gather,
            ins.Meet: Replica._meet,
            ins.EmptyStashes: Replica._empty_stashes,
            ins.RefillStashes: Replica._refill_stashes,
            ins.Backward: Replica._backward,
            ins.CallRowwise: Replica.call_rowwise,
            ins.Join: Replica._join,
        }

    def execute(self, first: int, instruction: Any) -> Any:
        """Run an instruction whose results go to the registers from `first` on."""
        if type(instruction) is tuple:
            return self.call(first, *instruction)
        self.communicator.count = 0
        return self._methods[type(instruction)](self, first, instruction)

    def call(self, first: int, number: int, operands: Sequence[int], seed: int) -> Outcome | None:
        """Call a template. Return the outcome, unless it has taken a shortcut."""
        registers = self.registers
        template: CallTemplate = registers[number]
        self.tracker.seed, self.communicator.count = seed, 0
        if template.shortcut is None:
            return self.call_by_plan(first, (number, operands, seed))
        parts = [registers[it][0] for it in operands]
        local = template.run(parts) if self.saving is None else self.run_saving(first, template, parts)
        if type(spec := template.spec) is Spec:
            registers[first] = local, spec
        elif spec is not None:
            registers.update(enumerate(zip(local, spec, strict=True), first))
        return None

    def run_saving(self, first: int, template: CallTemplate | Program, parts: Sequence[Tensor]) -> Any:
        """Take a template's shortcut, and keep what it saves where `saving` says."""
        if not template.may_save:
            return template.run(parts)
        with (hooks := self._saving_hooks(first)):
            result = template.run(parts)
        if type(hooks) is tape.Stash and isinstance(template, Program):
            hooks.filled_by = template.function
        return result

    def _saving_hooks(self, first: int) -> AbstractContextManager[None]:
        if self.saving is None:
            return nullcontext()
        if self.saving is Saving.ON_THE_HOST:  # In the caller, the user's own hooks are on.
            return save_on_cpu() if self.communicator.rank else nullcontext()
        self.registers[first + STASH] = stash = tape.Stash(keeps=self.saving is Saving.IN_A_STASH)
        return stash

    def call_by_plan(self, first: int, instruction: tuple[int, Sequence[int], int]) -> Outcome:
        """Call a template through the tracker, which may find a shortcut for later calls."""
        (number, numbers, self.tracker.seed), tracker = instruction, self.tracker
        template, values = self.registers[number], [self.registers[it] for it in numbers]
        operands, self.communicator.count = list(map(tensor_of, values)), 0
        unseen = hidden_from_shape_profiler(template.func.__name__) if template.copies_target else nullcontext()
        with tracker, self._saving_hooks(first), unseen:
            if template.copies_target:
                operands[0] = operands[0].clone()
            step, call = tracker.plan(template.func, *template.arguments(operands))
            with with_function_subclasses():
                result = NotImplemented if step is None else step(tracker, call)
        if not template.copies_target and (shortcut := getattr(step, "shortcut", None)) is not None:
            template.adopt(shortcut, [spec for _, spec in values])
        results = [] if result is NotImplemented else operands[: template.copies_target] + tensors_in(result)
        if template.copies_target or not traits_of(template.func).edits:  # An edit's target has its register already.
            self._store(first, results)
        return Outcome(result, operands, results, getattr(step, "is_local", False) and not template.copies_target)

    def free_results_of(self, serial: int) -> None:
        """Drop what an instruction has made that has failed in another replica."""
        for register in [it for it in self.registers.copy() if ins.serial_of(it) == serial]:
            del self.registers[register]

    def _store(self, first: int, tensors: Sequence[Tensor | None]) -> None:
        for register, tensor in enumerate(tensors, first):
            if tensor is not None:
                self.registers[register] = value_of(tensor)

    def _configure(self, _: int, instruction: ins.Configure) -> None:
        """The settings are for a worker's server to apply, since the caller has them already."""
        if self.tracker.division != instruction.division:
            self.tracker.divide(instruction.division)
        self.saving = instruction.saving
        torch.clear_autocast_cache()

    def _define(self, first: int, instruction: ins.Define) -> None:
        self.registers[first] = CallTemplate(instruction, self.tracker)

    def define_program(self, first: int, instruction: ins.DefineProgram, backend: Backend | None = None) -> None:
        """The caller passes the user's own `backend`."""
        templates = [self.registers[it.template] for it in instruction.calls]
        self.registers[first] = Program(instruction, templates, self.tracker, self._variants, backend)

    def _load(self, first: int, instruction: ins.Load) -> None:
        with phase("transfer"), torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            self.keep_loaded(first, self._transport.receive(instruction.ticket), instruction)

    def keep_loaded(self, first: int, own: Tensor, instruction: ins.Load) -> None:
        """Put this replica's copy of a tensor that is being loaded into its register."""
        _, shape, strides, placement = instruction
        local_shape = shape if placement is None else placement.local_shape(shape, self.communicator.rank)
        if own.shape != local_shape:
            own = own.expand(local_shape).detach()
        spec = placement and Spec.of(shape, dense_strides(shape, strides), own, placement)
        self.registers[first] = own, spec

    def _map_weights(self, first: int, instruction: ins.MapWeights) -> None:
        self.registers[first] = list(map(self._transport.storage_at, instruction.locations))

    def _view_weight(self, first: int, instruction: ins.ViewWeight) -> None:
        storage: UntypedStorage = self.registers[instruction.storages][instruction.position]
        dtype, shape, strides, offset = instruction.layout
        with torch.inference_mode(False):
            weight = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
        self.registers[first] = weight, None

    def _note_edits(self, _: int, instruction: ins.NoteEdits) -> None:
        increment_version([self.registers[it][0] for it in instruction.weights if it in self.registers])
        torch.clear_autocast_cache()

    def _make_leaf(self, first: int, instruction: ins.MakeLeaf) -> None:
        self.registers[first] = self.registers[instruction.value][0].detach().requires_grad_(), None

    def _enter(self, first: int, instruction: ins.Enter) -> None:
        local, spec = self.registers[instruction.value]
        self.registers[first] = value = tape.enter(local), spec
        self.registers[first + 1] = tape.Edge.of(*value)

    def _conform(self, _: int, instruction: ins.Conform) -> None:
        (local, spec), (dtype, shape, strides, _) = self.registers[instruction.value], instruction.layout
        local = local.to(self._transport.device, dtype)
        if spec is not None and self.communicator.rank:
            spec = Spec.of(shape, strides, local, spec.placement)
            local = in_layout(local, strides) if local.ndim == len(shape) else local
        self.registers[instruction.value] = local, spec

    def _keep_edges(self, first: int, instruction: ins.KeepEdges) -> None:
        for register, value in enumerate(instruction.values, first):
            self.registers[register] = tape.Edge.of(*self.registers[value])
        torch.clear_autocast_cache()  # Or a later part of the tape would lead through a cast in this one.

    def _gather(self, _: int, instruction: ins.Gather) -> list[Tensor]:
        values = [self.registers[it] for it in instruction.values]
        parts = [
            (local.detach(), spec.placement, it) for (local, spec), it in zip(values, instruction.layouts, strict=True)
        ]
        with phase("transfer"):
            return self._transport.gather(parts, instruction.ticket)

    def _meet(self, _: int, instruction: ins.Meet) -> None:
        self.communicator.exchange("meet", b"", is_counted=False)

    def _empty_stashes(self, _: int, instruction: ins.EmptyStashes) -> None:
        for stash in instruction.stashes:
            self.registers[stash].tensors = None

    def _refill_stashes(self, _: int, instruction: ins.RefillStashes) -> None:
        for stash, recomputed in zip(*instruction, strict=True):
            self.registers[stash].refill(self.registers[recomputed])

    def _backward(self, first: int, instruction: ins.Backward) -> tape.Gradients:
        registers, tracker, starts = self.registers, self.tracker, []
        for start in instruction.starts:
            edge, gradient = registers[start.edge], tensor_of(registers[start.gradient])
            if edge.placement is not None:
                gradient = tracker.part(gradient, edge.placement)
            else:
                gradient = tracker.whole(gradient) * (1.0 if start.is_term else tracker.partial_weight)
            if edge.edge is not None:
                starts.append((edge.edge, gradient.reshape(edge.local_shape).to(edge.device, edge.dtype)))
        ends = tape.Ends(
            [registers[it][0] for it in instruction.leaves],
            [registers[it] for it in instruction.entries],
            [registers[it] for it in instruction.stops],
            [it if type(it) is tape.Edge else it[0] for it in map(registers.__getitem__, instruction.unwanted)],
        )
        total = None
        if ends.leaves:
            total = self._transport.gradient_sum(instruction.sum_key, ends.leaves, instruction.sparse)
        with rowwise.in_backward(tracker) if not instruction.is_uniform else nullcontext():
            gradients = tape.backward(instruction, starts, ends, total, self.communicator)
        self._store(first, [*gradients.sharded, *gradients.terms])
        return gradients

    def call_rowwise(self, first: int, instruction: ins.CallRowwise, own: rowwise.Caller | None = None) -> Any:
        """Return every rank's report. The caller passes its `own` call, which is of the user's very objects."""
        # Aliases, so that the function's hooks and attributes do not stay on what later instructions use.
        locals_ = [self.registers[it][0] for it in instruction.operands]
        operands = [it.view_as(it) if it.requires_grad else it.detach() for it in locals_]
        self.communicator.count = 0
        with self._saving_hooks(first):
            reports, tensors = rowwise.call(instruction, [*operands], self.tracker, own)
        self.registers[first] = operands, tensors
        return reports

    def _join(self, first: int, instruction: ins.Join) -> list[Tensor]:
        operands, tensors = self.registers[instruction.kept]
        results = rowwise.join(instruction.joinings, operands, tensors, self.communicator, self._transport.device)
        self._store(first, results)
        return results
