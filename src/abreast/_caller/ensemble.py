"""The replicas of one snapshot, driven together through forward and backward passes."""

import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor

from .._batch.arguments import Division
from .._batch.seams import Blend, Seam
from .._batch.tree import map_tensors
from .._errors import USE_A_SUBMODULE, CannotSplit
from .._links.buckets import Buckets
from .._links.peers import Alone, Peers
from .._links.sums import Sum, Sums
from .._mirror.watch import Edits
from .._phases import phase
from .._private_torch import versions
from .._replica.graphs import Tape
from .._replica.messages import Backward, Backwarded, Entry, Forward, Forwarded, Tracking, Update
from .._replica.replica import Replica
from .._replica.slots import Slot, put
from .._streams import Seeds, States
from .._workers.crew import Crew
from .._workers.protocol import Errand
from .original import Original
from .stored import State


class Kept:
    """The number under which the workers keep something. They drop it once this object is dropped."""

    def __init__(self, crew: Crew, workers: int) -> None:
        self.number = crew.number_for(self, workers)


class Joint(NamedTuple):
    """How an output that requires grad relates to the replicas' parts."""

    seam: Seam
    leaves: tuple[int | None, ...]
    """Which of each replica's results its part is, if it has one that requires grad."""

    @property
    def gradient_seam(self) -> Seam:
        """The seam that undoes `seam.spread`, and so joins the gradients of the parts."""
        if isinstance(self.seam, Blend):
            return Blend((1 / sum(self.seam.weights),) * len(self.leaves))
        return self.seam


class Graph(NamedTuple):
    """The replicas' tapes of one pass, and how its inputs and outputs relate to their parts."""

    tape: Tape | None
    """That of the caller's own replica, if it ran one."""
    kept: Kept
    trainable: tuple[bool, ...]
    shares: tuple[int, ...]
    input_seams: list[Seam]
    """For the inputs besides the trainable weights."""
    joints: list[Joint]
    has_backward_code: bool = False
    """Whether a backward pass runs code of the user's."""
    earlier: Sequence[Joint] = ()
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


class Ensemble:
    """The replicas of one model snapshot. It sends each its share of a pass, and collects the replies."""

    def __init__(self, crew: Crew, original: Original, replicas: int) -> None:
        self.crew = crew
        self.runs_here = not crew.site.is_remote
        """Whether replica 0 is in the caller."""
        self._original = weakref.ref(original)
        self._tensors = original.tensors
        self._versions = versions(original.tensors)
        workers = self._seats(replicas)[-1]
        self._kept = Kept(crew, workers)
        self._updates = [Update(Edits(), set()) for _ in range(workers + 1)]
        self._parameters = original.memory or crew.lodge(original.shared)
        local, remote = original.loads(
            self._parameters.homes, crew.board or Buckets(frozenset(original.sparse_weights()))
        )
        crew.classes.remember(original.classes_sent_by_value())

        def here(_: Peers) -> Replica | None:
            return Replica(local, crew.port) if self.runs_here else None

        self.local: Replica | None = crew.run(here, [remote] * workers, workers + 1, None, self._kept.number)[0]
        self._sums = self.local.sums if self.local else Sums(local.summing, original.weights, crew.port)

    def _seats(self, replicas: int) -> range:
        """The processes of a pass with so many replicas: 0 for the caller, and 1 and up for the workers."""
        return range(replicas) if self.runs_here else range(1, replicas + 1)

    def at_rest(self, index: int) -> Tensor:
        """One of the model's tensors, as the replicas have it between passes."""
        return (self.local.tensors if self.local else self._tensors)[index]

    @property
    def original(self) -> Original:
        """It lives as long as the model. A graph, and with it this ensemble, may live longer."""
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
        entry: Entry,
        division: Division,
        state: State,
        tracking: Tracking | None,
        random: Sequence[States | Seeds | None],
    ) -> tuple[list[Forwarded], Graph]:
        """Return each replica's reply, valid until the next pass, and a graph whose `joints` are yet to be filled."""
        requests = self._forward_requests(entry, division, state, tracking, random)
        kept = Kept(self.crew, self._seats(len(requests))[-1])

        def here(peers: Peers) -> tuple[Forwarded, Tape] | None:
            return self.local.forward(requests[0], peers) if self.local else None

        replies, tape = self._run(here, requests, self._kept, kept)
        has_backward_code = replies[0].tracked is not None and replies[0].tracked.has_backward_code
        return replies, Graph(tape, kept, requests[0].trainable, division.rows, division.seams, [], has_backward_code)

    def try_whole(self, entry: Entry, division: Division, state: State, random: States) -> None:
        """Run the whole batch in replica 0 only to see whether it raises. That leaves no trace on the model."""
        (request,) = self._forward_requests(entry, division, state, None, [random])
        if self.local is None:
            self._run(lambda _: None, [request], self._kept, None)
        else:  # Without the workers, which may still be busy with the pass that has failed.
            self.local.forward(request, Alone())

    def _forward_requests(
        self,
        entry: Entry,
        division: Division,
        state: State,
        tracking: Tracking | None,
        random: Sequence[States | Seeds | None],
    ) -> list[Forward]:
        original = self.original
        with phase("transfer"):
            self._parameters.refresh()
        slots = {name: original.slot_of(place) for name, place in state.places.items()}
        trainable, traces_inputs = original.trainable(), bool(division.seams and state.carried)
        return [
            Forward(entry, update, trainable, share, slots, state.withheld, traces_inputs, tracking, own)
            for update, share, own in zip(self._pending_updates(len(random)), division.shares, random, strict=True)
        ]

    def backward(self, graph: Graph, task: Differentiation) -> Gradients:
        replicas, home = len(graph.shares), self.crew.site.home
        total = self._sums.of(graph.trainable, replicas) if task.wanted is None else None
        slot = total.reserve() if total else 0
        requests = self._backward_requests(graph, task, slot, States.capture(home) if graph.has_backward_code else None)
        kept = Kept(self.crew, self._seats(replicas)[-1]) if task.create_graph else None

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
        seams = [*graph.input_seams, *(joint.gradient_seam for joint in graph.earlier)]
        seams = seams if task.wanted is None else [graph.joints[task.wanted].gradient_seam]
        value_seams = [*[Blend.sum(graph.shares)] * len(values), *seams]
        values += [seam.join([reply.inputs[index] for reply in replies]) for index, seam in enumerate(seams)]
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
        input_seams = [*graph.input_seams, *(graph.joints[it].seam for it, seed in task.seeds if seed.requires_grad)]
        joints = [Joint(seam, (index,) * replicas) for index, seam in compress(enumerate(value_seams), requires_grad)]
        earlier = [*graph.earlier, *graph.joints]
        graph = graph._replace(tape=tape, kept=kept, input_seams=input_seams, joints=joints, earlier=earlier)
        return Gradients(values, writes, stored, graph)

    def _backward_requests(
        self, graph: Graph, task: Differentiation, slot: int, random: States | None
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
        own, replies = self.crew.run(here, sent, len(requests), subject.number, number, for_the_rest)
        # Only now: a pass that fails may not have reached every replica, and an update does no harm twice.
        for seat in self._seats(len(requests)):
            self._updates[seat] = Update(Edits(), set())
        return (replies, None) if own is None else ([own[0], *replies], own[1])


def _weights_gradients(total: Sum, slot: int, replies: Sequence[Backwarded]) -> list[Tensor | None]:
    values = total.collect(slot, list(map(any, zip(*(reply.weights.present for reply in replies), strict=True))))
    for index in {index for reply in replies for index in reply.weights.loose}:
        parts = [values[index], *(reply.weights.loose.get(index) for reply in replies)]
        values[index] = Blend((1,) * len(parts)).join(parts)
    return values


def _spread(seed: Tensor, joint: Joint) -> list[Tensor | None]:
    return [None if leaf is None else part for part, leaf in zip(joint.seam.spread(seed), joint.leaves, strict=True)]
