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
from .._links.sums import Sums
from .._mirror.watch import Edits
from .._phases import phase
from .._private_torch import versions
from .._replica.messages import Backward, Backwarded, Forward, Forwarded, Tracking, Update
from .._replica.replica import Replica, Tape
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


class Gradients(NamedTuple):
    values: list[Tensor | None]
    """For the trainable weights, then the other inputs."""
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
                entries = original.place_of(slot).entries
                put(entries, slot.key, [*entries, *value] if slot.key is None else value)
        self.queue(writes)

    def forward(
        self, division: Division, state: State, tracking: Tracking | None, random: Sequence[States | Seeds | None]
    ) -> tuple[list[Forwarded], Graph]:
        """Return each replica's reply, valid until the next pass, and a graph whose `joints` are yet to be filled."""
        requests = self._forward_requests(division, state, tracking, random)
        kept = Kept(self.crew, self._seats(len(requests))[-1])

        def here(peers: Peers) -> tuple[Forwarded, Tape] | None:
            return self.local.forward(requests[0], peers) if self.local else None

        replies, tape = self._run(here, requests, self._kept, kept)
        has_backward_code = replies[0].tracked is not None and replies[0].tracked.has_backward_code
        return replies, Graph(tape, kept, requests[0].trainable, division.rows, division.seams, [], has_backward_code)

    def try_whole(self, division: Division, state: State, random: States) -> None:
        """Run the whole batch in replica 0 only to see whether it raises. That leaves no trace on the model."""
        (request,) = self._forward_requests(division, state, None, [random])
        if self.local is None:
            self._run(lambda _: None, [request], self._kept, None)
        else:  # Without the workers, which may still be busy with the pass that has failed.
            self.local.forward(request, Alone())

    def _forward_requests(
        self, division: Division, state: State, tracking: Tracking | None, random: Sequence[States | Seeds | None]
    ) -> list[Forward]:
        original = self.original
        with phase("transfer"):
            self._parameters.refresh()
        slots = {name: original.slot_of(place) for name, place in state.places.items()}
        trainable, traces_inputs = original.trainable(), bool(division.seams and state.carried)
        return [
            Forward(update, trainable, share, slots, state.withheld, traces_inputs, tracking, own)
            for update, share, own in zip(self._pending_updates(len(random)), division.shares, random, strict=True)
        ]

    def backward(self, graph: Graph, seeds: Sequence[Tensor | None], keep_graph: bool, create_graph: bool) -> Gradients:
        """`seeds` are the gradients of the outputs in `graph.joints`."""
        replicas = len(graph.shares)
        columns = [
            [None] * replicas if seed is None else _spread(seed.detach(), joint)
            for seed, joint in zip(seeds, graph.joints, strict=True)
        ]
        differentiable = tuple(
            i for i, seed in enumerate(seeds) if create_graph and seed is not None and seed.requires_grad
        )
        total = self._sums.of(graph.trainable, replicas)
        slot, home = total.reserve(), self.crew.site.home
        random = States.capture(home) if graph.has_backward_code else None
        requests = [
            Backward(
                update,
                [column[rank] for column in columns],
                tuple([joint.leaves[rank] for joint in graph.joints]),
                keep_graph,
                create_graph,
                tuple([None if columns[index][rank] is None else index for index in differentiable]),
                slot,
                None if self.runs_here and not rank else random,
            )
            for rank, update in enumerate(self._pending_updates(replicas))
        ]
        kept = Kept(self.crew, self._seats(replicas)[-1]) if create_graph else None

        def here(peers: Peers) -> tuple[Backwarded, Tape | None] | None:
            if self.local and graph.tape:
                return self.local.backward(graph.tape, requests[0], peers)
            total.expect()
            return None

        replies: list[Backwarded]
        abstain = Errand("abstain", (total.buckets,)) if total.buckets else None
        replies, tape = self._run(here, requests, graph.kept, kept, abstain)

        values = total.collect(slot, list(map(any, zip(*(reply.weights.present for reply in replies), strict=True))))
        for index in {index for reply in replies for index in reply.weights.loose}:
            parts = [values[index], *(reply.weights.loose.get(index) for reply in replies)]
            values[index] = Blend((1,) * len(parts)).join(parts)
        value_seams = [*[Blend.sum(graph.shares)] * len(values), *graph.input_seams]
        values += [seam.join([reply.inputs[i] for reply in replies]) for i, seam in enumerate(graph.input_seams)]
        writes, stored = replies[0].writes, map_tensors(Tensor.clone, replies[0].stored)
        if any(reply.writes != writes for reply in replies):
            raise CannotSplit("a checkpointed layer writes a value that depends on the rows", USE_A_SUBMODULE)
        if replies[0].random is not None:
            replies[0].random.restore(home)
        if kept is None:
            return Gradients(values, writes, stored, None)
        requires_grad = map(any, zip(*(reply.differentiable for reply in replies), strict=True))
        input_seams = [*graph.input_seams, *(graph.joints[index].seam for index in differentiable)]
        joints = [Joint(seam, (index,) * replicas) for index, seam in compress(enumerate(value_seams), requires_grad)]
        return Gradients(
            values, writes, stored, graph._replace(tape=tape, kept=kept, input_seams=input_seams, joints=joints)
        )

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


def _spread(seed: Tensor, joint: Joint) -> list[Tensor | None]:
    return [None if leaf is None else part for part, leaf in zip(joint.seam.spread(seed), joint.leaves, strict=True)]
