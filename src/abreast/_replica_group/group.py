"""The replicas of one snapshot, driven together through forward and backward passes."""

import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor

from .._batch.arguments import ScatteredArguments
from .._batch.placements import Partial, TensorPlacement
from .._batch.tree import map_tensors
from .._errors import USE_A_SUBMODULE, CannotSplit
from .._model.record import ModelRecord
from .._model.slot_table import State
from .._model.watch import Edits
from .._replica.messages import Backward, Backwarded, EntryPoint, Forward, Forwarded, Tracking, Update
from .._replica.replica import Replica
from .._replica.slots import Slot, put
from .._replica.tape import Tape
from .._torch.phases import phase
from .._torch.private import versions
from .._torch.rng import RngState, Seeds
from .._transport.distributed.gradients import Buckets
from .._transport.interface import Sum, Sums
from .._transport.peers import Alone, Peers
from .._workers.pool import WorkerPool
from .._workers.protocol import Errand


class Kept:
    """The number under which the workers keep something. They drop it once this object is dropped."""

    def __init__(self, pool: WorkerPool, workers: int) -> None:
        self.number = pool.number_for(self, workers)


class OutputPlacement(NamedTuple):
    """How an output that requires grad relates to the replicas' parts."""

    placement: TensorPlacement
    leaves: tuple[int | None, ...]
    """Which of each replica's results its part is, if it has one that requires grad."""

    @property
    def gradient_placement(self) -> TensorPlacement:
        """The placement that undoes `placement.scatter`, and so joins the gradients of the parts."""
        if isinstance(self.placement, Partial):
            return Partial((1 / sum(self.placement.weights),) * len(self.leaves))
        return self.placement


class Graph(NamedTuple):
    """The replicas' tapes of one pass, and how its inputs and outputs relate to their parts."""

    tape: Tape | None
    """That of the caller's own replica, if it ran one."""
    kept: Kept
    trainable: tuple[bool, ...]
    shares: tuple[int, ...]
    input_placements: list[TensorPlacement]
    """For the inputs besides the trainable weights."""
    joints: list[OutputPlacement]
    has_backward_code: bool = False
    """Whether a backward pass runs code of the user's."""
    earlier: Sequence[OutputPlacement] = ()
    """In a graph of gradients: the joints of the passes that it was taken from."""


class Differentiation(NamedTuple):
    """What a backward pass through a graph is to do. Outputs are named by the indices of their joints."""

    seeds: Sequence[tuple[int, Tensor]]
    first_total: int
    """From this position on, a seed replaces its output's gradient. The others are added to it."""
    wanted: int | None
    """An output whose total gradient is all that is wanted."""
    before_hooks: bool
    """Whether it is wanted as it is before the hooks that `forward` has put on that output."""
    stops: tuple[int, ...]
    """Those of `Graph.earlier` at which the pass is to stop, and return the gradient."""
    keep_graph: bool
    create_graph: bool


class Gradients(NamedTuple):
    values: list[Tensor | None]
    """For the trainable weights, the other inputs and the earlier outputs. Or for the one output that was wanted."""
    writes: Edits
    stored: list[tuple[Slot, Any]]
    graph: Graph | None
    """With `create_graph`: from the same inputs, and the seeds that require grad, to `values`."""


class ReplicaGroup:
    """The replicas of one model snapshot. It sends each its share of a pass, and collects the replies."""

    def __init__(self, pool: WorkerPool, original: ModelRecord, replicas: int) -> None:
        self.pool = pool
        self.runs_here = not pool.site.is_remote
        """Whether replica 0 is in the caller."""
        self._original = weakref.ref(original)
        self._tensors = original.tensors
        self._versions = versions(original.tensors)
        workers = self._seats(replicas)[-1]
        self._kept = Kept(pool, workers)
        self._updates = [Update(Edits(), set()) for _ in range(workers + 1)]
        self._parameters = original.memory or pool.lodge(original.shared)
        local, remote = original.loads(
            self._parameters.homes, pool.board or Buckets(frozenset(original.sparse_weights()))
        )
        pool.classes.remember(original.classes_sent_by_value())

        def here(_: Peers) -> Replica | None:
            return Replica(local, pool.port) if self.runs_here else None

        self.local: Replica | None = pool.run(here, [remote] * workers, workers + 1, None, self._kept.number)[0]
        self._sums = self.local.sums if self.local else Sums(local.summing, original.weights, pool.port)

    def _seats(self, replicas: int) -> range:
        """The processes of a pass with so many replicas: 0 for the caller, and 1 and up for the workers."""
        return range(replicas) if self.runs_here else range(1, replicas + 1)

    def at_rest(self, index: int) -> Tensor:
        """One of the model's tensors, as the replicas have it between passes."""
        return (self.local.tensors if self.local else self._tensors)[index]

    @property
    def original(self) -> ModelRecord:
        """It lives as long as the model. A graph, and with it this group, may live longer."""
        original = self._original()
        assert original is not None
        return original

    def queue(self, edits: Edits) -> None:
        """Have each replica make these edits before its next pass."""
        for update in self._updates:
            update.edits.update(edits)

    def commit(self, writes: Edits, stored: Sequence[tuple[Slot, Any]] = ()) -> None:
        """Make what the replicas have written count, in the model and in them."""
        if original := self._original():
            original.write(writes)
            for slot, value in stored:
                place = original.place_of(slot)
                put(place.entries, place.key, [*place.entries, *value] if place.key is None else value)
        self.queue(writes)

    def forward(
        self,
        entry: EntryPoint,
        scattered: ScatteredArguments,
        state: State,
        tracking: Tracking | None,
        random: Sequence[RngState | Seeds | None],
    ) -> tuple[list[Forwarded], Graph]:
        """Return each replica's reply, valid until the next pass, and a graph whose `joints` are yet to be filled."""
        requests = self._forward_requests(entry, scattered, state, tracking, random)
        kept = Kept(self.pool, self._seats(len(requests))[-1])

        def here(peers: Peers) -> tuple[Forwarded, Tape] | None:
            return self.local.forward(requests[0], peers) if self.local else None

        replies, tape = self._run(here, requests, self._kept, kept)
        has_backward_code = replies[0].tracked is not None and replies[0].tracked.has_backward_code
        return replies, Graph(
            tape, kept, requests[0].trainable, scattered.rows, scattered.placements, [], has_backward_code
        )

    def try_whole(self, entry: EntryPoint, scattered: ScatteredArguments, state: State, random: RngState) -> None:
        """Run the whole batch in replica 0 only to see whether it raises. That leaves no trace on the model."""
        (request,) = self._forward_requests(entry, scattered, state, None, [random])
        if self.local is None:
            self._run(lambda _: None, [request], self._kept, None)
        else:  # Without the workers, which may still be busy with the pass that has failed.
            self.local.forward(request, Alone())

    def _forward_requests(
        self,
        entry: EntryPoint,
        scattered: ScatteredArguments,
        state: State,
        tracking: Tracking | None,
        random: Sequence[RngState | Seeds | None],
    ) -> list[Forward]:
        original = self.original
        with phase("transfer"):
            self._parameters.refresh()
        slots = {name: original.slot_of(place) for name, place in state.places.items()}
        trainable, traces_inputs = original.trainable(), bool(scattered.placements and state.carried)
        return [
            Forward(entry, update, trainable, share, slots, state.withheld, traces_inputs, tracking, own)
            for update, share, own in zip(self._pending_updates(len(random)), scattered.shares, random, strict=True)
        ]

    def backward(self, graph: Graph, task: Differentiation) -> Gradients:
        replicas, home = len(graph.shares), self.pool.site.home
        total = self._sums.of(graph.trainable, replicas) if task.wanted is None else None
        slot = total.reserve() if total else 0
        requests = self._backward_requests(
            graph, task, slot, RngState.capture(home) if graph.has_backward_code else None
        )
        kept = Kept(self.pool, self._seats(replicas)[-1]) if task.create_graph else None

        def here(peers: Peers) -> tuple[Backwarded, Tape | None] | None:
            if self.local and graph.tape:
                return self.local.backward(graph.tape, requests[0], peers)
            if total:
                total.expect()
            return None

        replies: list[Backwarded]
        abstain = Errand("abstain", (total.buckets,)) if total and total.buckets else None
        replies, tape = self._run(here, requests, graph.kept, kept, abstain)

        values = _weights_gradients(total, slot, replies) if total else []
        placements = [*graph.input_placements, *(joint.gradient_placement for joint in graph.earlier)]
        placements = placements if task.wanted is None else [graph.joints[task.wanted].gradient_placement]
        value_placements = [*[Partial.sum(graph.shares)] * len(values), *placements]
        values += [
            placement.gather([reply.inputs[index] for reply in replies]) for index, placement in enumerate(placements)
        ]
        writes, stored = replies[0].writes, map_tensors(Tensor.clone, replies[0].stored)
        if any(reply.writes != writes for reply in replies):
            raise CannotSplit("a checkpointed layer writes a value that depends on the rows", USE_A_SUBMODULE)
        if total and replies[0].random is not None:
            replies[0].random.restore(home)
        elif not total and requests[-1].random is not None:  # The complete pass is to draw the same.
            requests[-1].random.restore(home)
        if kept is None:
            return Gradients(values, writes, stored, None)
        requires_grad = map(any, zip(*(reply.differentiable for reply in replies), strict=True))
        input_placements = [
            *graph.input_placements,
            *(graph.joints[it].placement for it, seed in task.seeds if seed.requires_grad),
        ]
        joints = [
            OutputPlacement(placement, (index,) * replicas)
            for index, placement in compress(enumerate(value_placements), requires_grad)
        ]
        earlier = [*graph.earlier, *graph.joints]
        graph = graph._replace(tape=tape, kept=kept, input_placements=input_placements, joints=joints, earlier=earlier)
        return Gradients(values, writes, stored, graph)

    def _backward_requests(
        self, graph: Graph, task: Differentiation, slot: int, random: RngState | None
    ) -> list[Backward]:
        joints = [graph.joints[index] for index, _ in task.seeds]
        columns = [_spread(seed.detach(), joint) for (_, seed), joint in zip(task.seeds, joints, strict=True)]
        differentiable = [at for at, (_, seed) in enumerate(task.seeds) if task.create_graph and seed.requires_grad]
        return [
            Backward(
                update,
                [column[rank] for column in columns],
                tuple([joint.leaves[rank] for joint in joints]),
                task.first_total,
                () if task.wanted is None else (graph.joints[task.wanted].leaves[rank],),
                task.before_hooks,
                task.stops,
                task.keep_graph,
                task.create_graph,
                tuple([None if columns[index][rank] is None else index for index in differentiable]),
                tuple([joint.leaves[rank] for joint in graph.joints]) if task.create_graph else (),
                slot,
                None if self.runs_here and not rank else random,
            )
            for rank, update in enumerate(self._pending_updates(len(graph.shares)))
        ]

    def _pending_updates(self, replicas: int) -> list[Update]:
        now = versions(self._tensors)
        if now != self._versions:
            edited = [index for index, (a, b) in enumerate(zip(now, self._versions, strict=True)) if a != b]
            for update in self._updates:
                update.edited_tensors.update(edited)
            self._versions = now
        return [self._updates[seat] for seat in self._seats(replicas)]

    def _run(
        self,
        here: Callable[[Peers], tuple[Any, Tape | None] | None],
        requests: Sequence[Forward | Backward],
        subject: Kept,
        product: Kept | None,
        for_the_rest: Errand | None = None,
    ) -> tuple[list[Any], Tape | None]:
        sent, number = requests[self.runs_here :], product.number if product else None
        own, replies = self.pool.run(here, sent, len(requests), subject.number, number, for_the_rest)
        # Only now: a pass that fails may not have reached every replica, and an update does no harm twice.
        for seat in self._seats(len(requests)):
            self._updates[seat] = Update(Edits(), set())
        return (replies, None) if own is None else ([own[0], *replies], own[1])


def _weights_gradients(total: Sum, slot: int, replies: Sequence[Backwarded]) -> list[Tensor | None]:
    values = total.collect(slot, list(map(any, zip(*(reply.weights.present for reply in replies), strict=True))))
    for index in {index for reply in replies for index in reply.weights.loose}:
        parts = [values[index], *(reply.weights.loose.get(index) for reply in replies)]
        values[index] = Partial((1,) * len(parts)).gather(parts)
    return values


def _spread(seed: Tensor, joint: OutputPlacement) -> list[Tensor | None]:
    return [
        None if leaf is None else part for part, leaf in zip(joint.placement.scatter(seed), joint.leaves, strict=True)
    ]
