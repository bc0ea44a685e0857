"""A replica group drives the replicas of one model snapshot through forward and backward passes."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batch.arguments import Batch, ScatteredArguments
from .._batch.per_rank import PerRank, Scattered, per_rank
from .._batch.placements import Partial
from .._batch.tree import map_tensors
from .._errors import USE_A_SUBMODULE, CannotSplit
from .._model.record import ModelRecord
from .._model.scopes import plain_values
from .._model.slot_table import SlotState
from .._model.slots import Slot, put
from .._model.watch import Edits
from .._replica.messages import Backward, Backwarded, Copied, EntryPoint, Forward, Forwarded, Load, Tracking, Update
from .._torch.phases import phase
from .._torch.private import versions
from .._torch.rng import RngState, Seeds
from .._torch.storage import contents_of
from .._transport.interface import GradientSum, ModelWeights, PassPlan
from .._workers import failures
from .._workers.jobs import Handle
from .._workers.pool import WorkerPool
from .graph import Differentiation, Gradients, Graph, OutputPlacement
from .results import agree_on_device


class ForwardPass(NamedTuple):
    """This is a forward pass that every replica has finished."""

    replies: Sequence[Forwarded]
    """They are valid until the next pass."""
    written: dict[int, Tensor]
    """The sharded results that the replicas have put together themselves, by their indices among the leaves."""
    tapes: Handle
    trainable: tuple[bool, ...]
    kind: int
    """That of its graph."""


class ReplicaGroup:
    """These are the replicas of one model snapshot. The group sends each its share of a pass, and collects the replies.

    A graph holds its group, and may outlive the snapshot. It must not hold the model, which may hold the graph.
    """

    def __init__(self, pool: WorkerPool, record: ModelRecord) -> None:
        self.pool = pool
        self.is_current = True
        """Whether these replicas, with their pending updates, are like the model. Nothing else records that."""
        self._record = weakref.ref(record)
        self._tensors = record.tensors
        self._versions = versions(record.tensors)
        count = len(pool.launcher.devices)
        self._replicas = pool.new_handle(count)
        self._weights = ModelWeights(self._replicas.number, record.weights, record.sparse_weights())
        self._updates = [Update(Edits(), set())] * count
        """What each replica has yet to hear. Those that have taken part in the same passes share one object."""
        self._parameters = pool.transport.parameter_buffer([record.tensors[it] for it in record.shared], pool)
        pool.classes.remember(record.classes_sent_by_value())
        pool.run(self._load_request(record), PassPlan(count), None, self._replicas)

    def _load_request(self, record: ModelRecord) -> Load:
        snapshot, specs = record.snapshot, record.snapshot.specs()
        storages = {spec.storage for spec in specs}
        locations = {at: it for at, it in zip(record.shared, self._parameters.locations, strict=True) if at in storages}
        others = {index: record.tensors[index] for index in storages - locations.keys()}
        copies = {
            at: Copied(contents_of(it.untyped_storage()), it.device == record.device) for at, it in others.items()
        }
        models, (number, _, sparse) = (snapshot.for_this_process, snapshot.for_workers), self._weights
        return Load(number, models, specs, locations, copies, snapshot.own_tensors, snapshot.weights, sparse)

    @property
    def record(self) -> ModelRecord:
        """The record that the replicas were built from. It lives as long as the model."""
        record = self._record()
        assert record is not None
        return record

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Surround a change to the model and its replicas. If that is cut short, they count as out of date."""
        was_current, self.is_current = self.is_current, False
        yield
        self.is_current = was_current

    def queue(self, edits: Edits) -> None:
        """Have each replica make these edits before its next pass."""
        for update in self._distinct_updates():
            update.edits.update(edits)

    def commit(self, writes: Edits, stored: Sequence[tuple[Slot, Any]] = ()) -> None:
        """Make what the replicas have written count, in the model and in them."""
        with self.updating():
            if record := self._record():
                record.write(writes)
                for unbound, value in stored:
                    slot = record.bind(unbound)
                    put(slot.entries, slot.key, [*slot.entries, *value] if slot.key is None else value)
            self.queue(writes)

    def tracking(self, rows: tuple[int, ...], other_batch_sizes: tuple[int, ...], own_dropout: bool) -> Tracking:
        # A replica in the caller has the caller's modules, so there a change to one shows as a disagreement.
        imported = None if self.pool.launcher.in_process_replicas else plain_values(self.record.imported_names)
        return Tracking(rows, other_batch_sizes, own_dropout, imported)

    def forward(
        self,
        entry: EntryPoint,
        scattered: ScatteredArguments,
        state: SlotState,
        tracking: Tracking | None,
        rngs: Sequence[RngState | Seeds],
    ) -> ForwardPass:
        record = self.record
        with phase("transfer"):
            self._parameters.sync()
        slots = {name: record.unbind(slot) for name, slot in state.slots.items()}
        trainable, traces_inputs = record.trainable(), bool(scattered.placements and state.carried)
        replicas, outputs = len(rngs), self.pool.transport.outputs if tracking else None
        buffer = outputs.reserve(self.pool) if outputs else None
        update, arguments, rng = per_rank(self._pending_updates(replicas)), per_rank(scattered.shares), per_rank(rngs)
        request = Forward(
            entry, update, trainable, arguments, slots, state.withheld, traces_inputs, tracking, rng, buffer
        )
        tapes = self.pool.new_handle(replicas)
        is_training = record.snapshot.objects[0].training
        kind = hash((self._replicas.number, entry.method, is_training, torch.is_grad_enabled(), tracking is None))
        replies: list[Forwarded] = self._run(request, PassPlan(replicas, kind), self._replicas, tapes)
        written = {}
        if outputs and buffer is not None and (tracked := replies[0].tracked):
            written = dict(zip(tracked.layouts, outputs.collect(buffer, [*tracked.layouts.values()]), strict=True))
        return ForwardPass(replies, written, tapes, trainable, hash((kind, replies[0].collectives)))

    def error_on_whole_batch(
        self, entry: EntryPoint, batch: Batch, state: SlotState, rng: RngState
    ) -> Exception | None:
        """Run the whole batch in replica 0 only to see what it raises. That leaves no trace on the model."""
        try:
            self.forward(entry, batch.scatter_untracked((batch.rows,)), state, None, [rng])
        except CannotSplit:
            pass
        except Exception as error:
            if self.pool.launcher.in_process_replicas:
                failures.attribute(error, "replica 0")
            return error
        return None

    def backward(self, graph: Graph, task: Differentiation) -> Gradients:
        replicas, device = len(graph.shares), self.pool.launcher.model_device
        total = None
        if task.with_weights:
            total = self.pool.transport.gradient_sum(self._weights, graph.trainable, replicas)
        buffer, rng = total.reserve() if total else None, RngState.capture(device) if graph.has_backward_code else None
        tapes = self.pool.new_handle(replicas) if task.create_graph else None
        request = self._backward_request(graph, task, buffer, rng)
        given = [index for index, _ in task.output_gradients]
        kind = hash(
            (graph.kind, graph.trainable, task.wanted, task.stops, task.create_graph, task.with_weights, *given)
        )
        with phase("transfer"):
            self._parameters.sync(is_for_backward=True)
        replies: list[Backwarded] = self._run(request, PassPlan(replicas, kind, total), graph.tapes, tapes)

        of_weights: list[Tensor | None] = [None] * (sum(graph.trainable) if task.wanted is None else 0)
        if total and buffer is not None:
            of_weights = _weights_gradients(total, buffer, replies)
        placements = [*graph.inputs, *(output.of_gradient for output in graph.earlier)]
        placements = placements if task.wanted is None else [graph.outputs[task.wanted].of_gradient]
        of_others = [it.gather([reply.inputs[index] for reply in replies]) for index, it in enumerate(placements)]
        writes, stored = replies[0].writes, map_tensors(Tensor.clone, replies[0].stored)
        if not _have_same_writes([reply.writes for reply in replies]):
            raise CannotSplit("a checkpointed layer writes a value that depends on the rows", USE_A_SUBMODULE)
        # After a pass for one output, the complete pass is to draw the same.
        if (rng := replies[0].rng if task.wanted is None else rng) is not None:
            rng.restore(device)
        if tapes is None:
            return Gradients([*of_weights, *of_others], writes, stored, None)

        requires_grad = map(any, zip(*(reply.differentiable for reply in replies), strict=True))
        of_values = compress(enumerate([*[Partial.sum(graph.shares)] * len(of_weights), *placements]), requires_grad)
        new_inputs = [graph.outputs[index].placement for index, it in task.output_gradients if it.requires_grad]
        graph = graph._replace(
            tapes=tapes,
            kind=kind,
            inputs=[*graph.inputs, *new_inputs],
            outputs=[OutputPlacement(placement, (index,) * replicas) for index, placement in of_values],
            earlier=[*graph.earlier, *graph.outputs],
        )
        return Gradients([*of_weights, *of_others], writes, stored, graph)

    def _backward_request(
        self, graph: Graph, task: Differentiation, buffer: int | None, rng: RngState | None
    ) -> Backward:
        given, ranks = task.output_gradients, range(len(graph.shares))

        def own_leaves(outputs: Sequence[OutputPlacement]) -> Any:
            """Return which of each replica's leaves some outputs are."""
            return PerRank(list(zip(*(output.leaves for output in outputs), strict=True))) if outputs else ()

        outputs = [graph.outputs[index] for index, _ in given]
        positions = [at for at, (_, it) in enumerate(given) if task.create_graph and it.requires_grad]
        differentiable = [tuple([None if outputs[at].leaves[it] is None else at for at in positions]) for it in ranks]
        return Backward(
            per_rank(self._pending_updates(len(ranks))),
            [Scattered(gradient.detach(), it.placement) for (_, gradient), it in zip(given, outputs, strict=True)],
            own_leaves(outputs),
            task.first_total,
            own_leaves([] if task.wanted is None else [graph.outputs[task.wanted]]),
            task.before_hooks,
            task.stops,
            task.part_of,
            task.keep_graph,
            task.create_graph,
            per_rank(differentiable),
            own_leaves(graph.outputs if task.create_graph else []),
            buffer,
            rng,
        )

    def _distinct_updates(self) -> Iterable[Update]:
        return {id(update): update for update in self._updates}.values()

    def _pending_updates(self, replicas: int) -> list[Update]:
        now = versions(self._tensors)
        if now != self._versions:
            edited = [index for index, (a, b) in enumerate(zip(now, self._versions, strict=True)) if a != b]
            for update in self._distinct_updates():
                update.edited_tensors.update(edited)
            self._versions = now
        return self._updates[:replicas]

    def _run(self, request: Forward | Backward, plan: PassPlan, subject: Handle, product: Handle | None) -> list[Any]:
        replies = self.pool.run(request, plan, subject, product)
        # Only now: a pass that fails may not have reached every replica, and an update does no harm twice.
        self._updates[: plan.replicas] = [Update(Edits(), set())] * plan.replicas
        return replies


def _have_same_writes(writes: Sequence[Edits]) -> bool:
    agree_on_device(writes)
    return all(replace(it, packed=[]) == replace(writes[0], packed=[]) for it in writes if it is not writes[0])


def _weights_gradients(total: GradientSum, buffer: int, replies: Sequence[Backwarded]) -> list[Tensor | None]:
    present = {id(reply): reply.weights.present for reply in replies}.values()
    values = total.collect(buffer, list(map(any, zip(*present, strict=True))), replies[0].weights)
    for index in {index for reply in replies for index in reply.weights.loose}:
        parts = [values[index], *(reply.weights.loose.get(index) for reply in replies)]
        values[index] = Partial((1,) * len(parts)).gather(parts)
    return values
