"""A sealed segment's part in the user's backward passes."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import reduce
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor

from .._program.instructions import Backward, EmptyStashes, RefillStashes, Start
from .._program.tape import Gradients
from .._sharding.placement import Placement
from .._system.interrupts import run_interruptibly
from .._torch.autograd import backward_keeps_graph, is_complete_pass, spare_hooks_from_none, will_run
from .._torch.compilers import never_compile
from .._torch.modes import is_vmapped
from .._torch.phases import phase
from .borrowing import borrowing
from .nodes import InputGroup, Output, saved_in
from .ports import Port, running_pass
from .segments import Input, Segment
from .team import Register, Team
from .weights import Weights


class Tensors(Protocol):
    """The sharded tensors of the call that a segment belongs to. `tensors.py` and `sessions.py` explain the members."""

    team: Team
    weights: Weights
    segment: Segment

    def session(self, updates_weights: bool = True) -> AbstractContextManager[None]: ...

    def configure(self, fully: bool = False) -> None: ...

    def operands(self, tensors: Sequence[Tensor], placements: Sequence[Placement | None]) -> list[Register]: ...

    def kept_proxy(self, number: int) -> Tensor: ...

    def seal(self, replicated: Sequence[tuple[Register, Tensor]] = (), are_terms: bool = False) -> None: ...

    def copies(self, tensors: Sequence[Tensor]) -> list[Tensor]: ...


never_compile(run_interruptibly, nor_its_callees=True)  # A compiled function may start a backward pass.


def deliver(tensors: Tensors, gradients: Sequence[tuple[Port | None, list[Tensor]]]) -> list[Tensor | None]:
    """Return what autograd is to be given for some tensors, each with its port and the terms of its gradient.

    Sharded terms go to the port on the side, unless somebody needs them whole.
    """
    needed: list[list[Tensor]] = []
    for port, terms in gradients:
        if port is not None and terms and not (port.is_view or port.is_observed()):
            running_pass().sharded[port] += terms
            terms = []
        elif port is not None and not terms:
            port.expect_no_gradient()
        needed.append(terms)
    wholes = iter(tensors.copies([term for terms in needed for term in terms]))
    return [reduce(_add, [next(wholes) for _ in terms]) if terms else None for terms in needed]


def _add(first: Tensor, second: Tensor) -> Tensor:
    return second + first if first.is_sparse else first + second  # torch adds sparse to dense, but not dense to sparse.


def refuse_vectorized(gradient: Tensor) -> None:
    if is_vmapped(gradient):
        raise RuntimeError(
            "A vectorized backward pass cannot go through a split call. Leave out vectorize=True or "
            "is_grads_batched=True, or use torch.func.jacrev, under which the work is done whole."
        )


class _Progress:
    """How far one of the user's backward passes has got in one segment."""

    def __init__(self) -> None:
        self.starts: list[tuple[Output, Tensor]] = []
        """The gradients that have arrived, and that the replicas have not been given yet."""
        self.done: set[Output | InputGroup] = set()
        """The outputs and input groups whose nodes have run."""
        self.joined: set[Output] = set()
        """The outputs whose junctions have run."""
        self.terms = defaultdict[Input | Output, list[Tensor]](list)
        """What the replicas' passes have given each input, and each output at which they have stopped."""
        self.streams: set[torch.Stream] = set()
        self.has_refilled = False


class SealedSegment:
    """A segment whose nodes are in the user's graph. The replicas keep its tape for as long as any of those is alive.

    Backward passes are linear, so it makes no difference in how many parts the outputs' gradients go through the tape.
    """

    def __init__(self, tensors: Tensors, segment: Segment, outputs: Sequence[Output]) -> None:
        self.groups: list[InputGroup] = []
        self._tensors, self._segment, self._outputs = tensors, segment, outputs
        # A graph of gradients runs through the graph that it was taken from. To autograd they are separate nodes, and
        # either may run first, so neither may free anything before both are dropped.
        self._is_entangled = segment.is_of_gradients

    def _progress(self) -> _Progress:
        passes = running_pass().progress
        if self not in passes:
            passes[self] = _Progress()
        progress: _Progress = passes[self]
        return progress

    def arrive(self, output: Output, gradient: Tensor | None) -> None:
        progress = self._progress()
        progress.done.add(output)
        progress.starts += [(output, term) for term in running_pass().sharded.pop(output.port, ())]
        if gradient is not None:
            refuse_vectorized(gradient)
            progress.starts.append((output, gradient))
            if not gradient.is_cpu:
                progress.streams.add(torch.accelerator.current_stream(gradient.device))

    def from_dependents(self, output: Output) -> Tensor | None:
        progress = self._progress()
        gradient = None
        if output.port.is_observed():
            (gradient,) = run_interruptibly(self._gradients_of, [output], progress)
        progress.joined.add(output)
        return gradient

    def of_group(self, group: InputGroup) -> list[Tensor | None]:
        progress = self._progress()
        gradients = run_interruptibly(self._gradients_of, group.inputs, progress)
        progress.done.add(group)
        for input, gradient in zip(group.inputs, gradients, strict=True):
            if gradient is None and input.source is not None:
                spare_hooks_from_none(input.source)
        return gradients

    def _gradients_of(self, places: Sequence[Input | Output], progress: _Progress) -> list[Tensor | None]:
        if not progress.starts and all(it.placement is None if type(it) is Input else False for it in places):
            return [reduce(_add, terms) if (terms := progress.terms.pop(it, None)) else None for it in places]
        tensors, segment, has_changed = self._tensors, self._segment, None
        with phase("backward"), tensors.team.turn():
            if segment.is_uniform and not segment.tickets and progress.starts and tensors.team.pool.close.alive:
                has_changed = tensors.weights.check_later(chain(segment.storages, segment.constants))
            with tensors.session(updates_weights=has_changed is None and bool(progress.starts)):
                if progress.starts:
                    self._run_replicas(progress)
                gradients = deliver(tensors, [(it.port, progress.terms.pop(it, [])) for it in places])
        if has_changed is not None and has_changed():  # Replica 0 has used the new values, and the others the old.
            raise RuntimeError(
                "A weight that the forward pass has used was modified in place before the backward pass, through .data "
                "or by a fused optimizer. Change it after backward(), or before the forward pass."
            )
        return gradients

    def _run_replicas(self, progress: _Progress) -> None:
        """Send the gradients that have arrived through the tape, as far as the inputs and the observed outputs."""
        tensors, segment, create_graph = self._tensors, self._segment, torch.is_grad_enabled()
        for stream in progress.streams:
            torch.accelerator.current_stream(stream.device).wait_stream(stream)
        if segment.tickets and not progress.has_refilled:
            progress.has_refilled = True
            recomputed = [ticket.redeem() for ticket in segment.tickets]
            tensors.seal()
            tensors.team.run(
                RefillStashes([it.stash.number for it in segment.tickets], [it.number for it in recomputed])
            )
            del recomputed

        wanted, unwanted = self._inputs(progress)
        leaves = [it for it in wanted if it.placement is None]
        entries = [it for it in wanted if it.placement is not None and not it.is_stop]
        observed = [it for it in self._outputs if it.junction and it not in progress.joined and will_run(it.junction())]
        stops: list[Input | Output] = [it for it in observed if it.port.placement and it.port.is_observed()]
        unfinished = [it for it in self._outputs if not it.port.is_view and it not in progress.done and it.port.node()]
        goes_on = bool(stops) or any(will_run(it.port.node()) for it in unfinished)
        stops += [it for it in wanted if it.is_stop]
        self._is_entangled |= create_graph
        keep_graph = self._is_entangled or goes_on or backward_keeps_graph()

        tensors.configure(fully=True)
        if create_graph:
            self._pass_on_inputs(tensors.segment)
        starts, progress.starts = progress.starts, []
        dense = [it.to_dense() if it.is_sparse else it for _, it in starts]
        given = tensors.operands(dense, [it.port.placement for it, _ in starts])
        instruction = Backward(
            [Start(end.edge.number, it.number, end.is_term) for (end, _), it in zip(starts, given, strict=True)],
            [it.register.number for it in leaves],
            [it.register.number for it in entries],
            [(it.register if isinstance(it, Input) else it.edge).number for it in stops],
            [it.register.number for it in unwanted],
            keep_graph,
            create_graph,
            segment.is_uniform,
            *self._prepare_sum(leaves),
        )
        del starts, dense
        with borrowing(segment.borrowed):
            first, gradients = tensors.team.run(instruction)
        self._take(first, gradients, leaves, [*entries, *stops], progress)

        if segment.tickets and not (self._is_entangled or goes_on):
            tensors.team.run(EmptyStashes([it.stash.number for it in segment.tickets]))
            if not (keep_graph or unfinished):
                segment.tickets = []  # They hold the checkpoint's inputs.

    def _inputs(self, progress: _Progress) -> tuple[list[Input], list[Input]]:
        """Return the inputs whose gradients the running pass still needs, and the others that it could reach."""
        wanted, unwanted, is_complete = list[Input](), list[Input](), is_complete_pass()
        for group in self.groups:
            if group in progress.done or not ((len(self.groups) == 1 and is_complete) or will_run(group.node())):
                unwanted += () if is_complete and self._segment.is_uniform else group.inputs
            elif is_complete:
                wanted += group.inputs
            else:
                for input, (node, _) in zip(group.inputs, group.node().next_functions, strict=True):
                    (wanted if will_run(node) else unwanted).append(input)
        return wanted, unwanted

    def _prepare_sum(self, leaves: list[Input]) -> tuple[int, list[int], int]:
        """Bring the weights up to date, and return the last three fields of `Backward`."""
        team, segment = self._tensors.team, self._segment
        if self._tensors.weights.are_outdated:
            self._tensors.weights.refresh(is_for_backward=True)
        self._tensors.weights.note_edits()
        sparse = [at for at, it in enumerate(leaves) if id(it.source) in segment.sparse] if segment.sparse else []
        key, buffer = hash((team.size, *sparse, *[it.layout for it in leaves])), 0
        if leaves:
            buffer = team.transport.gradient_sum(key, [it.register.value[0] for it in leaves], sparse).reserve()
        return key, sparse, buffer

    def _take(
        self, first: int, gradients: Gradients, leaves: list[Input], edges: list[Input | Output], progress: _Progress
    ) -> None:
        tensors = self._tensors
        for number, (place, gradient) in enumerate(zip(edges, gradients.sharded, strict=True), first):
            if gradient is not None:
                progress.terms[place].append(tensors.kept_proxy(number))
        for input, total in zip(leaves, gradients.totals, strict=True):
            if total is not None:
                progress.terms[input].append(total)
        terms = enumerate(zip(gradients.terms, gradients.totals, strict=False), first + len(edges))
        sums = [(tensors.team.claim(number), total) for number, (term, total) in terms if term is not None]
        if torch.is_grad_enabled():
            tensors.seal([(register, total) for register, total in sums if total is not None], are_terms=True)

    def _pass_on_inputs(self, later: Segment) -> None:
        """Prepare a segment for the graph of this one's gradients, which may lead to any of its inputs and outputs."""
        own = self._segment
        later.is_of_gradients = True
        later.has_idle_replicas |= own.has_idle_replicas
        later.has_users_code |= own.has_users_code
        later.borrowed += own.borrowed
        later.sparse |= own.sparse
        for input, source in (pair for group in self.groups for pair in group.sources()):
            later.add(input.with_source(source))
        for output in self._outputs:
            if output.port.placement is not None and not output.port.is_view:
                for source in saved_in(output.port.node()):
                    stop = Input(output.edge, source, output.port.placement, output.port)
                    stop.is_stop = True
                    later.add(stop)
