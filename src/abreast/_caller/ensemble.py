"""The replicas of one snapshot, driven together through forward and backward passes."""

import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batch.arguments import Batch
from .._batch.seams import Blend, Seam
from .._errors import USE_A_SUBMODULE, Unsuitable
from .._links.gradients import Board
from .._links.peers import Peers
from .._mirror.watch import Edits
from .._private_torch import versions
from .._replica.messages import Backward, Backwarded, Forward, Forwarded, Update
from .._replica.replica import Replica, Tape
from .._streams import Seeds
from .._workers.crew import Crew
from .original import Original
from .stored import State


class Kept:
    """The number under which the workers keep something. They drop it once this object is dropped."""

    def __init__(self, crew: Crew, replicas: int) -> None:
        self.number = crew.new_number()
        weakref.finalize(self, crew.forget, self.number, replicas).atexit = False


class Joint(NamedTuple):
    """How an output that requires grad relates to the replicas' parts."""

    seam: Seam
    leaves: tuple[int | None, ...]
    """Which of each replica's results its part is, if it has one that requires grad."""


class Graph(NamedTuple):
    """The replicas' tapes of one pass, and how its inputs and outputs relate to their parts."""

    tape: Tape
    kept: Kept
    shares: tuple[int, ...]
    input_seams: list[Seam]
    """For the inputs besides the trainable weights."""
    joints: list[Joint]


class Gradients(NamedTuple):
    values: list[Tensor | None]
    """For the trainable weights, then the other inputs."""
    writes: Edits
    graph: Graph | None
    """With `create_graph`: from the same inputs, and the seeds that require grad, to `values`."""


class Ensemble:
    def __init__(self, crew: Crew, original: Original, replicas: int, rehearsal: torch.dtype | None = None) -> None:
        self.crew = crew
        self.rehearsal = rehearsal
        self._original = weakref.ref(original)
        self._tensors = original.tensors
        self._kept = Kept(crew, replicas)
        self._versions = versions(original.tensors)
        self._updates = [Update(Edits(), set()) for _ in range(replicas)]
        # A rehearsal may be at a higher precision, and must not leave the crew's board that much larger.
        local, remote = original.loads(crew.board if rehearsal is None else Board.create(), rehearsal)
        crew.remember(original.classes_sent_by_value())
        self.local: Replica = crew.run(lambda _: Replica(local), [remote] * (replicas - 1), None, self._kept.number)[0]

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

    def commit(self, writes: Edits) -> None:
        """Make what the replicas have written count, in the model and in them."""
        if original := self._original():
            original.write(writes)
        self.queue(writes)

    def forward(
        self,
        batch: Batch,
        state: State,
        shares: tuple[int, ...],
        exempt: frozenset[str] | None,
        random_seeds: Sequence[Seeds | None],
    ) -> tuple[list[Forwarded], Graph]:
        """Each replica's reply, valid until the next pass, and a graph whose `joints` are yet to be filled."""
        original = self.original
        original.memory.refresh()
        trainable, (divided, seams) = original.trainable(), batch.split(shares)
        slots = {name: original.slot_of(place) for name, place in state.places.items()}
        traces_inputs = bool(seams and state.carried)
        requests = [
            Forward(update, trainable, share, slots, state.withheld, traces_inputs, exempt, seeds)
            for update, share, seeds in zip(self._pending_updates(), divided, random_seeds, strict=False)
        ]
        kept = Kept(self.crew, len(shares))
        replies, tape = self._run(lambda peers: self.local.forward(requests[0], peers), requests, self._kept, kept)
        return replies, Graph(tape, kept, shares, seams, [])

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
        total = self.local.gradient_sum(graph.tape.trainable, replicas)
        slot = total.reserve()
        requests = [
            Backward(
                update,
                [column[rank] for column in columns],
                tuple([joint.leaves[rank] for joint in graph.joints]),
                keep_graph,
                create_graph,
                tuple([None if columns[index][rank] is None else index for index in differentiable]),
                slot,
            )
            for rank, update in enumerate(self._pending_updates()[:replicas])
        ]
        kept = Kept(self.crew, replicas) if create_graph else None
        replies: list[Backwarded]
        replies, tape = self._run(
            lambda peers: self.local.backward(graph.tape, requests[0], peers), requests, graph.kept, kept
        )

        values = total.collect(slot, replies[0].summed)
        for index in {index for reply in replies for index in reply.sparse}:
            parts = [values[index], *(reply.sparse.get(index) for reply in replies)]
            values[index] = Blend((1,) * len(parts)).join(parts)
        value_seams = [*[Blend.sum(graph.shares)] * len(values), *graph.input_seams]
        values += [seam.join([reply.inputs[i] for reply in replies]) for i, seam in enumerate(graph.input_seams)]
        writes = replies[0].writes
        if any(reply.writes != writes for reply in replies):
            raise Unsuitable("a checkpointed layer writes a value that depends on the rows", USE_A_SUBMODULE)
        if kept is None:
            return Gradients(values, writes, None)
        requires_grad = map(any, zip(*(reply.differentiable for reply in replies), strict=True))
        input_seams = [*graph.input_seams, *(graph.joints[index].seam for index in differentiable)]
        joints = [Joint(seam, (index,) * replicas) for index, seam in compress(enumerate(value_seams), requires_grad)]
        return Gradients(values, writes, Graph(tape, kept, graph.shares, input_seams, joints))

    def _pending_updates(self) -> list[Update]:
        now = versions(self._tensors)
        if now != self._versions:
            edited = [index for index, (a, b) in enumerate(zip(now, self._versions, strict=True)) if a != b]
            for update in self._updates:
                update.edited_tensors.update(edited)
            self._versions = now
        return self._updates

    def _run(
        self, local: Callable[[Peers], Any], requests: Sequence[Forward | Backward], subject: Kept, product: Kept | None
    ) -> tuple[list[Any], Any]:
        (reply, tape), *others = self.crew.run(local, requests[1:], subject.number, product.number if product else None)
        # Only now: a pass that fails may not have reached every replica, and an update does no harm twice.
        self._updates[: len(requests)] = [Update(Edits(), set()) for _ in requests]
        return [reply, *others], tape


def _spread(seed: Tensor, joint: Joint) -> list[Tensor | None]:
    return [None if leaf is None else part for part, leaf in zip(joint.seam.spread(seed), joint.leaves, strict=True)]
