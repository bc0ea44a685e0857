"""A replica is a private copy of the model, which runs one share of each call forward and backward."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, increment_version

from .._batch.leaves import describe, is_atom, is_portable
from .._batch.placements import Sharding
from .._batch.tree import TreeSpec, already_met, flatten, is_branch
from .._errors import USE_A_SUBMODULE, CannotSplit, Lesson
from .._integrations.transformers import register_outputs
from .._model.names import Names
from .._model.slots import Edited, Slot, fits_a_slot
from .._model.stand_ins import EVERYTHING, Placeholder, Tripwire
from .._model.watch import Change, Changes, Edits, Watch
from .._sharding.collectives import Communicator, communicating_through
from .._sharding.provenance import ModelTensors, edits_parameter, uses_foreign_gradient
from .._sharding.tensor import local_of
from .._sharding.tracker import Tracker
from .._torch.phases import phase
from .._torch.private import next_sequence_number, versions
from .._torch.rng import RngState, reseed, used_since_reseed
from .._torch.storage import storage_from
from .._transport.interface import Contribution, ModelWeights, TensorLayout, Transport
from .._transport.peers import Peers
from . import tracked
from .arguments import OwnArguments, own_copies
from .arrivals import Arrivals
from .borrowing import borrow_buffers, refusing_growth
from .compiled import CompiledParts
from .factors import factoring
from .fast_paths import keep_fast_paths
from .messages import Backward, Backwarded, Forward, Forwarded, Load, Tracked, Tracking, Update, result_names
from .rowwise import keep_promises
from .slot_values import SlotValues, changes_nothing, new_slots, refuse_unreadable, slot_of
from .tape import Outputs, Tape, dependencies, differentiate, edges_of, number_after, reached, take_gradients
from .untracked import WholeBatchLayers


class _ForwardResult(NamedTuple):
    """This is what `forward` has returned and written, without any reference to the tensors that it handled."""

    tree_spec: TreeSpec
    outputs: Outputs
    returned: dict[int, int]
    edits: Edits
    summary: tracked.Summary
    tape: Tape


class Replica:
    """This is one worker's copy of the model. It reads the transport's weights, and owns everything else."""

    def __init__(self, load: Load, transport: Transport) -> None:
        self._transport, self._device, (pickled,) = transport, transport.device, load.models
        transport.await_parameters()
        storages = {index: transport.storage_at(location) for index, location in load.locations.items()}
        self._loans, self._wire = borrow_buffers(load, transport, storages), Tripwire()
        for index, (contents, is_with_weights) in load.copies.items():
            storages[index] = storage_from(contents, self._device if is_with_weights else "cpu")
        of_weights = load.locations.keys() - self._loans
        shared = {index for index, spec in enumerate(load.specs) if spec.storage in of_weights}
        with torch.inference_mode(False):
            self._tensors = [spec.wrap(spec.data(storages)) for spec in load.specs]
            self._model, self._objects = pickled.build(self._tensors, self._wire)
        modules = list(self._model.modules())
        register_outputs(modules)
        keep_promises(modules)
        keep_fast_paths(modules)
        for module in modules:
            # On a GPU it would move the weights to new memory. They are laid out like the model's, which is flat.
            if isinstance(module, nn.RNNBase) and self._device.type != "cpu":
                vars(module)["flatten_parameters"] = lambda: None

        self._weights = [self._tensors[index] for index in load.weights]
        self._summed = ModelWeights(load.number, self._weights, load.sparse)
        self._shared = [self._tensors[index] for index in sorted(shared)]
        places = {id(self._tensors[it]): load.locations[load.specs[it].storage] for it in shared}
        self._arrivals = Arrivals(transport, places)
        foreign = set(range(len(self._tensors))).difference(load.weights)
        self._foreign = [self._tensors[index] for index in foreign if load.specs[index].requires_grad]
        self._trainable = tuple(weight.requires_grad for weight in self._weights)
        own = [self._tensors[it] for it in load.own_tensors if it not in foreign or not load.specs[it].requires_grad]
        self._known = ModelTensors.of(own, self._shared, self._device)
        self._watch = Watch(self._objects, self._tensors, shared, self._loans)
        self._compiled = CompiledParts(modules, self._watch)
        self._has_users_globals = bool(pickled.kept)
        self._users_lists = {id(obj) for obj in pickled.kept if type(obj) is list}
        self._is_spoiled = False

    def forward(self, request: Forward, peers: Peers) -> tuple[Forwarded, Tape]:
        """Run the model on a share, undo what that has written, and return the reply and the tape."""
        if self._is_spoiled:
            cause = "forward() changes the model in a way that a replica cannot undo"
            raise CannotSplit(cause, USE_A_SUBMODULE, lesson=Lesson(needs_snapshot=True))
        self._catch_up(request.update, request.trainable)
        if request.slots and self._has_users_globals:  # The caller has written to those among them.
            self._watch.overlook_references()
        communicator, rng = Communicator(peers, self._tensors), request.rng
        if isinstance(rng, RngState):
            rng.restore(self._device)
        elif rng is not None:
            reseed(rng, self._device)

        with refusing_growth(self._loans):
            if request.tracking is None:
                self._transport.await_parameters()
                with self._wire.armed():
                    result, report = self._run_forward(request, communicator, None), None
            else:
                result, report = self._run_tracked(request, communicator, request.tracking)

        leaves, roots, retained, hooked = result.outputs
        reply = Forwarded(
            result.tree_spec,
            leaves,
            [root is not None for root in roots],
            result.edits,
            reached(roots, result.tape.inputs) if request.traces_inputs else [],
            result.returned,
            retained,
            hooked,
            dependencies(roots),
            () if rng is None or isinstance(rng, RngState) else used_since_reseed(rng, self._device),
            RngState.capture(self._device) if isinstance(rng, RngState) and not peers.rank else None,
            report,
            communicator.count,
        )
        return reply, result.tape._replace(roots=roots)

    def _run_tracked(
        self, request: Forward, communicator: Communicator, tracking: Tracking
    ) -> tuple[_ForwardResult, Tracked | None]:
        with (
            self._compiled.during_pass(bool(request.slots)),
            tracked.forward_pass(communicator, tracking, self._known) as tracker,
            self._arrivals.during(tracker),
        ):
            with self._wire.armed():
                result = self._run_forward(request, communicator, tracker)
            survivors = tracked.agree(tracker, result.summary.digest, is_remote=tracking.imported is not None)
            self._compiled.restart_if_new()
        outputs = result.outputs.followed_by(Outputs.of(list(map(local_of, survivors)), self._weights))
        of_survivors = tracked.summarize(tracker, survivors, len(result.outputs.leaves))
        shardings = result.summary.shardings | of_survivors.shardings
        layouts = {at: (outputs.leaves[at].dtype, it.shape, it.strides) for at, it in shardings.items()}
        leaves = outputs.leaves
        if request.buffer is not None:
            with phase("transfer"):
                self._write_outputs(request.buffer, layouts, shardings, leaves, communicator.rank)
            leaves = [None if index in shardings else leaf for index, leaf in enumerate(leaves)]
        if communicator.rank:  # Replica 0's containers and replicated values stand for all.
            result = result._replace(tree_spec=None)
            leaves = [leaf if index in shardings else None for index, leaf in enumerate(leaves)]
        report = Tracked(shardings, layouts, survivors, tracker.work.report(), tracker.has_backward_code)
        return result._replace(outputs=outputs._replace(leaves=leaves)), None if communicator.rank else report

    def _write_outputs(
        self,
        buffer: int,
        layouts: dict[int, TensorLayout],
        shardings: dict[int, Sharding],
        leaves: list[Any],
        rank: int,
    ) -> None:
        assert self._transport.outputs is not None
        for index, whole in zip(layouts, self._transport.outputs.open(buffer, [*layouts.values()]), strict=True):
            shardings[index].put(whole, rank, leaves[index])

    def _run_forward(self, request: Forward, communicator: Communicator, tracker: Tracker | None) -> _ForwardResult:
        share, slots = OwnArguments(request.arguments), SlotValues(self._objects, request.slots)
        given = {name: slots.unreadable(name, value) for name, value in request.withheld.items()} | share.state
        if tracker is not None:
            tracker.provenance.record_arguments(share.tensors, share.fixed)

        method, weight_versions = self._compiled.method(self._model, request.entry), versions(self._shared)
        containers = {name: flatten(value) for name, value in given.items() if is_branch(value)}
        try:
            following = tracker.following() if tracker else nullcontext()
            with slots.holding(given), phase("compute"), self._running(communicator, tracker), following:
                output = method(*share.args, **share.kwargs)
        finally:
            filled_gradients = any(gradient is not None for gradient in take_gradients(self._weights))
            with self._spoiled_by_error():
                if tracker is not None:
                    tracker.provenance.restore_buffers()
                self._watch.undo(changes := self._watch.changes())
            self._is_spoiled |= not changes.can_be_undone
        if tracker is not None:
            tracker.raise_obstacle()
        if filled_gradients or versions(self._shared) != weight_versions:
            raise edits_parameter()
        slots.refuse_edited(given, containers)
        edited = {name: Edited(value) if tracker else value for name, value in share.edited_state().items()}
        result = output, slots.written(given, edited), share.take_edits()
        if writes := [*changes.edited, *filterfalse(changes_nothing, changes.others)]:
            raise new_slots(writes, self._objects, self._name_of, self._tensors if tracker else ())

        leaves, tree_spec = flatten(result, met=already_met(share.containers))
        _refuse_unusual_results(leaves, tree_spec, self._device)
        stored = {name: value for name, value in slots.after.items() if not is_atom(value)} if given else None
        summary = tracked.summarize(tracker, leaves) if tracker else tracked.Summary(0, {})
        if tracker is not None:
            tracker.provenance.hold(flatten(slots.after)[0])
        returned = share.returned(leaves) if tracker else {}
        for index in returned:  # The caller has these already.
            summary.shardings.pop(index, None)
        outputs = Outputs.of([None if at in returned else local_of(it) for at, it in enumerate(leaves)], self._weights)
        # A backward pass cannot be done again, so the user's code in one must find nothing withheld.
        may_run_code = tracker is None or tracker.has_backward_code or tracker.has_unseen_code
        if self._wire.has_stand_ins and may_run_code and (torch.is_grad_enabled() or any(outputs.roots)):
            self._wire.trip(EVERYTHING)
        number = next_sequence_number()
        tape = Tape(outputs.roots, share.inputs, request.trainable, communicator, tracker, slots, stored, [], number)
        return _ForwardResult(tree_spec, outputs, returned, _to_report(changes, communicator, tracker), summary, tape)

    def backward(self, tape: Tape, request: Backward, peers: Peers) -> tuple[Backwarded, Tape | None]:
        """Run a tape backward. With `create_graph`, also return the tape that leads to the gradients."""
        self._catch_up(request.update, tape.trainable)
        self._transport.await_parameters()
        if request.rng is not None:
            request.rng.restore(self._device)
        weights = [] if request.wanted else [it for it in self._weights if it.requires_grad]
        total = (
            None if request.buffer is None else self._transport.gradient_sum(self._summed, tape.trainable, peers.size)
        )
        of_weights, first_number = Contribution([], {}), next_sequence_number()
        with total.reducing(weights, request.buffer or 0) if total else nullcontext():
            with factoring(tape, weights, total) if total and not request.create_graph else nullcontext(()) as ends:
                gradients, new_inputs, writes, stored = self._gradients(tape, request, ends)
            with phase("transfer"), torch.no_grad():
                if total:
                    are_own = not request.create_graph
                    of_weights = total.contribute(gradients[: len(weights)], are_own)
                else:
                    gradients = [*[None] * len(weights), *gradients[len(weights) :]]
        of_inputs = [None if gradient is None else gradient.detach() for gradient in gradients[len(weights) :]]
        rng = None if request.rng is None or peers.rank else RngState.capture(self._device)
        roots = edges_of(gradients) if request.create_graph else []
        differentiable = [root is not None for root in roots]
        reply = Backwarded(of_weights, of_inputs, differentiable, writes, [] if peers.rank else stored, rng)
        if not request.create_graph:
            return reply, None
        earlier = [*tape.earlier_roots, *(None if leaf is None else tape.roots[leaf] for leaf in request.roots)]
        inputs, number = [*tape.inputs, *new_inputs], number_after(tape, roots, first_number)
        return reply, tape._replace(roots=roots, inputs=inputs, earlier_roots=earlier, next_number=number)

    def _gradients(
        self, tape: Tape, request: Backward, ends: Sequence[GradientEdge]
    ) -> tuple[Sequence[Tensor | None], list[Tensor], Edits, list[tuple[Slot, Any]]]:
        """Return the weights' and inputs' gradients, the leaves for the output gradients, and what the pass wrote."""
        given, new_inputs = request.output_gradients, list[Tensor]()
        if request.create_graph:  # The new graph keeps them, and the next message would overwrite their memory.
            given, new_inputs = own_copies(given, request.differentiable)
        leaves, held = [*(it for it in self._weights if it.requires_grad), *tape.inputs], tape.stored or {}
        tracker = tape.tracker if tape.tracker is not None and tape.tracker.has_backward_code else None
        before = {name: flatten(value) for name, value in held.items()} if tracker else {}
        may_write = tracker is not None or tape.stored is not None
        if may_write and self._has_users_globals:
            self._watch.overlook_references()
        try:
            with tape.slots.holding(held), phase("compute"), self._running(tape.communicator, tape.tracker, False):
                gradients = differentiate(tape, request, given, leaves, ends)
        finally:
            take_gradients(leaves)  # Those of a pass that failed halfway.
            lost = take_gradients(self._foreign)
            # Layers that are run again for checkpointing write again, as in the plain model.
            with self._spoiled_by_error():
                self._watch.undo(changes := self._watch.changes() if may_write else self._watch.changed_contents())
            self._is_spoiled |= not changes.can_be_undone
        if any(gradient is not None for gradient in lost):
            raise uses_foreign_gradient()
        for change in changes.others:
            if tracker is None or not fits_a_slot(change):
                raise CannotSplit(f"the backward pass writes to {self._name_of(change)}", USE_A_SUBMODULE)
        stored = []
        if tracker is not None:
            written = [
                (slot_of(it, self._objects), it.after[len(it.before) :] if it.key is None else it.after)
                for it in changes.others
            ]
            stored = tracked.end_backward(tracker, [*written, *tape.slots.rewritten(before)])
        if not request.keep_graph:
            tape.roots.clear()  # A long graph takes a while to free, which the faster replica can spare now.
        return gradients, new_inputs, _to_report(changes, tape.communicator, tape.tracker), stored

    @contextmanager
    def _spoiled_by_error(self) -> Iterator[None]:
        """Surround the undoing of a pass's writes. That takes memory, and without it they stay in this replica."""
        try:
            yield
        except BaseException:
            self._is_spoiled = True
            raise

    def _catch_up(self, update: Update, trainable: tuple[bool, ...]) -> None:
        self._watch.apply(update.edits)
        for index, (start, items) in update.edits.lists.items():
            if id(log := self._objects[index]) not in self._users_lists:
                log[start:] = [self._wire.stand_in(*it) if type(it) is Placeholder else it for it in items]
            self._watch.overlook(log)
        self._compiled.note_settings(update.edits.attributes, trainable)
        # Our aliases have counters of their own. With these bumps autograd objects to the same edits as it would
        # in the plain model.
        increment_version([self._tensors[index] for index in update.edited_tensors])
        if trainable != self._trainable:
            for weight, requires_grad in zip(self._weights, trainable, strict=True):
                weight.requires_grad = requires_grad
            self._trainable = trainable

    @contextmanager
    def _running(self, communicator: Communicator, tracker: Tracker | None, is_forward: bool = True) -> Iterator[None]:
        with ExitStack() as modes:
            modes.enter_context(communicating_through(communicator))
            # Autocast would keep its casts of our weights for a later call, whatever has happened to the weights.
            modes.callback(torch.clear_autocast_cache)
            if self._device.type != "cpu":
                # A GPU's own backward thread would not know the replica, and may be waiting to use the model.
                modes.enter_context(torch.autograd.set_multithreading_enabled(False))
            if tracker is None and communicator.size > 1:
                modes.enter_context(WholeBatchLayers(communicator, is_forward))
            yield

    def _name_of(self, change: Change) -> str:
        return Names(self._objects).of_change(change.holder, change.key)


def _to_report(changes: Changes, communicator: Communicator, tracker: Tracker | None) -> Edits:
    """Leave the buffers on a GPU to replica 0, if all are proven to have computed the same.

    Their bytes could still differ, since some kernels add in no fixed order.
    """
    if communicator.rank and tracker is not None and not tracker.has_unseen_code:
        return replace(changes.edits, packed=[]) if changes.edits.packed else changes.edits
    return changes.edits


def _refuse_unusual_results(leaves: list[Any], tree_spec: TreeSpec, device: torch.device) -> None:
    refuse_unreadable(leaves)
    for index, leaf in enumerate(leaves):
        if not is_portable(leaf, device):
            raise CannotSplit(
                f"{result_names(tree_spec)[index]} is {describe(leaf)}",
                "Return dense tensors, numbers and containers of them, and convert them outside the model.",
            )
