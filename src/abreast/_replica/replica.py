"""A private copy of the model, which runs one share of each call forward and backward."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import increment_version

from .._batch.leaves import describe, is_atom, is_portable
from .._batch.tree import TreeSpec, already_met, flatten, is_branch
from .._errors import USE_A_SUBMODULE, CannotSplit, Spoiled
from .._integrations.transformers import register_outputs
from .._model.names import Names
from .._model.watch import Change, Changes, Edits, Watch
from .._sharding.collectives import Communicator, communicating_through
from .._sharding.provenance import ModelTensors, edits_parameter, uses_foreign_gradient
from .._sharding.tensor import local_of
from .._sharding.tracker import Tracker
from .._torch.phases import phase
from .._torch.private import versions
from .._torch.rng import RngState, restart, used_since_restart
from .._torch.storage import storage_from
from .._transport.distributed.parameters import Lodging
from .._transport.distributed.transport import Port
from .._transport.interface import Contribution, Sums
from .._transport.peers import Peers
from .._transport.shared_memory.parameters import Home
from . import tracked
from .arguments import OwnArguments, own_copies
from .compiled import CompiledParts
from .fast_paths import keep_fast_paths
from .messages import Backward, Backwarded, Copied, Forward, Forwarded, Load, Tracked, Tracking, Update, result_names
from .rowwise import keep_promises
from .slots import Edited, Slot, Slots, changes_nothing, fits_a_slot, new_slots, refuse_unreadable, slot_of
from .tape import Tape, dependencies, differentiate, edges_of, marked_outputs, reached, take_gradients
from .untracked import WholeBatchLayers


class _Result(NamedTuple):
    """What `forward` has returned and written, without any reference to the tensors that it handled."""

    reply: Forwarded
    tape: Tape
    summary: tracked.Summary


class Replica:
    """One process's copy of the model. It shares the weights' memory where it can, and owns everything else."""

    def __init__(self, load: Load, port: Port | None) -> None:
        self._device = torch.device("cpu") if port is None else port.device
        storages = {index: _storage(source, port, self._device) for index, source in load.storages.items()}
        shared = {i for i, spec in enumerate(load.specs) if not isinstance(load.storages[spec.storage], Copied)}
        with torch.inference_mode(False):
            self.tensors = [spec.wrap(spec.data(storages)) for spec in load.specs]
            self._model, self._objects = load.recipe.build(self.tensors)
        modules = list(self._model.modules())
        register_outputs(modules)
        keep_promises(modules)
        keep_fast_paths(modules)
        for module in modules:
            # On a GPU it would move the weights to new memory. They are laid out like the model's, which is flat.
            if isinstance(module, nn.RNNBase) and self._device.type != "cpu":
                vars(module)["flatten_parameters"] = lambda: None

        self._weights = [self.tensors[index] for index in load.weights]
        self._shared = [self.tensors[index] for index in sorted(shared)]
        foreign = set(range(len(self.tensors))).difference(load.weights)
        self._foreign = [self.tensors[index] for index in foreign if load.specs[index].requires_grad]
        self._trainable = tuple(weight.requires_grad for weight in self._weights)
        own = [self.tensors[it] for it in load.own_tensors if it not in foreign or not load.specs[it].requires_grad]
        self._known = ModelTensors.of(own, self._shared, self._device)
        self._watch = Watch(self._objects, self.tensors, shared)
        self._compiled = CompiledParts(modules, self._watch)
        self._has_users_globals = bool(load.recipe.kept)
        self._is_spoiled = False
        self.sums = Sums(load.summing, self._weights, port)

    def forward(self, request: Forward, peers: Peers) -> tuple[Forwarded, Tape]:
        if self._is_spoiled:
            raise Spoiled("forward() changes the model in a way that a replica cannot undo", USE_A_SUBMODULE)
        self._catch_up(request.update, request.trainable)
        if request.slots and self._has_users_globals:  # The caller has written to those among them.
            self._watch.overlook_references()
        communicator, random = Communicator(peers, self.tensors), request.random
        if isinstance(random, RngState):
            random.restore(self._device)
        elif random is not None:
            restart(random, self._device)
        if request.tracking is None:
            reply, tape, _ = self._run_forward(request, communicator, None)
        else:
            reply, tape = self._run_tracked(request, communicator, request.tracking)
        reply.dependencies.update(dependencies(tape.roots))
        if isinstance(random, RngState):
            return reply._replace(random=None if peers.rank else RngState.capture(self._device)), tape
        return reply._replace(drew=() if random is None else used_since_restart(random, self._device)), tape

    def _run_tracked(self, request: Forward, communicator: Communicator, tracking: Tracking) -> tuple[Forwarded, Tape]:
        with (
            self._compiled.during_pass(bool(request.slots)),
            tracked.forward_pass(communicator, tracking, self._known) as tracker,
        ):
            reply, tape, summary = self._run_forward(request, communicator, tracker)
            survivors = tracked.agree(tracker, summary.digest, is_remote=tracking.imported is not None)
            self._compiled.restart_if_new()
        locals_ = list(map(local_of, survivors))
        retained, hooked = marked_outputs(locals_, self._weights, len(reply.leaves))
        reply.retained.extend(retained)
        reply.hooked.extend(hooked)
        reply.leaves.extend(local.detach() for local in locals_)
        tape.roots.extend(edges_of(locals_))
        reply.differentiable.extend(local.requires_grad for local in locals_)
        shardings = (
            summary.shardings | tracked.summarize(tracker, survivors, len(reply.leaves) - len(survivors)).shardings
        )
        if communicator.rank:  # Replica 0's replicated values stand for all.
            return reply._replace(leaves=[it if at in shardings else None for at, it in enumerate(reply.leaves)]), tape
        report = Tracked(shardings, len(survivors), tracker.work.report(), tracker.has_backward_code)
        return reply._replace(tracked=report), tape._replace(survivors=survivors)

    def _run_forward(self, request: Forward, communicator: Communicator, tracker: Tracker | None) -> _Result:
        share, slots = OwnArguments(request.share), Slots(self._objects, request.slots)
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
            if tracker is not None:
                tracker.provenance.restore_buffers()
            self._undo(changes := self._watch.changes())
            filled_gradients = any(gradient is not None for gradient in take_gradients(self._weights))
        if tracker is not None:
            tracker.raise_obstacle()
        if filled_gradients or versions(self._shared) != weight_versions:
            raise edits_parameter()
        slots.refuse_edited(given, containers)
        edited = {name: Edited(value) if tracker else value for name, value in share.edited_state().items()}
        result = output, slots.written(given, edited), share.take_edits()
        if writes := [*changes.edited, *filterfalse(changes_nothing, changes.others)]:
            raise new_slots(writes, self._objects, self._name_of, self.tensors if tracker else ())

        leaves, tree_spec = flatten(result, met=already_met(share.containers))
        _refuse_unusual_results(leaves, tree_spec, self._device)
        stored = {name: value for name, value in slots.after.items() if not is_atom(value)} if given else None
        summary = tracked.summarize(tracker, leaves) if tracker else tracked.Summary(0, {})
        if tracker is not None:
            tracker.provenance.hold(flatten(slots.after)[0])
        returned = share.returned(leaves) if tracker else {}
        leaves = [None if index in returned else local_of(leaf) for index, leaf in enumerate(leaves)]
        roots = edges_of(leaves)
        reply = Forwarded(
            tree_spec,
            [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves],
            [root is not None for root in roots],
            changes.edits,
            reached(roots, share.inputs) if request.traces_inputs else [],
            returned,
            *marked_outputs(leaves, self._weights),
            {},
        )
        return _Result(
            reply, Tape(roots, share.inputs, request.trainable, communicator, tracker, slots, stored, [], []), summary
        )

    def backward(self, tape: Tape, request: Backward, peers: Peers) -> tuple[Backwarded, Tape | None]:
        """With `create_graph`, also returns the tape from the old inputs and the seeds to the gradients."""
        self._catch_up(request.update, tape.trainable)
        if request.random is not None:
            request.random.restore(self._device)
        weights = [] if request.wanted else [it for it in self._weights if it.requires_grad]
        total, of_weights = None if request.wanted else self.sums.of(tape.trainable, peers.size), Contribution([], {})
        with total.gathering(weights) if total else nullcontext():
            gradients, seed_inputs, writes, stored = self._gradients(tape, request)
            with phase("transfer"), torch.no_grad():
                if total:
                    are_own = not request.create_graph
                    of_weights = total.contribute(gradients[: len(weights)], request.slot, peers, are_own)
        of_inputs = [None if gradient is None else gradient.detach() for gradient in gradients[len(weights) :]]
        last = None if request.random is None or peers.rank else RngState.capture(self._device)
        reply = Backwarded(of_weights, of_inputs, [], writes, [] if peers.rank else stored, last)
        if not request.create_graph:
            return reply, None
        new_roots = edges_of(gradients)
        reply = reply._replace(differentiable=[root is not None for root in new_roots])
        earlier = [*tape.earlier_roots, *(None if leaf is None else tape.roots[leaf] for leaf in request.roots)]
        return reply, tape._replace(roots=new_roots, inputs=[*tape.inputs, *seed_inputs], earlier_roots=earlier)

    def _gradients(
        self, tape: Tape, request: Backward
    ) -> tuple[Sequence[Tensor | None], list[Tensor], Edits, list[tuple[Slot, Any]]]:
        """Return those of the weights and the inputs, the leaves that stand for the seeds, and what the pass wrote."""
        # A graph of the gradients keeps its seeds, whose memory the next message would overwrite.
        seeds, seed_inputs = (
            own_copies(request.seeds, request.differentiable) if request.create_graph else (request.seeds, [])
        )
        leaves, held = [*(it for it in self._weights if it.requires_grad), *tape.inputs], tape.stored or {}
        tracker = tape.tracker if tape.tracker is not None and tape.tracker.has_backward_code else None
        before = {name: flatten(value) for name, value in held.items()} if tracker else {}
        may_write = tracker is not None or tape.stored is not None
        if may_write and self._has_users_globals:
            self._watch.overlook_references()
        try:
            with tape.slots.holding(held), phase("compute"), self._running(tape.communicator, tape.tracker, False):
                gradients = differentiate(tape, request, seeds, leaves)
        finally:
            take_gradients(leaves)  # Those of a pass that failed halfway.
            lost = take_gradients(self._foreign)
            # Layers that are run again for checkpointing write again, as in the plain model.
            changes = self._watch.changes() if may_write else Changes(Edits(contents=self._watch.changed_contents()))
            self._undo(changes)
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
        return gradients, seed_inputs, changes.edits, stored

    def _undo(self, changes: Changes) -> None:
        self._is_spoiled |= not changes.can_be_undone
        self._watch.undo(changes)

    def _catch_up(self, update: Update, trainable: tuple[bool, ...]) -> None:
        self._watch.apply(update.edits)
        self._compiled.note_settings(update.edits.attributes, trainable)
        # Our aliases have counters of their own. With these bumps autograd objects to the same edits as it would
        # in the plain model.
        increment_version([self.tensors[index] for index in update.edited_tensors])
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


def _storage(source: Home | Lodging | Copied, port: Port | None, device: torch.device) -> UntypedStorage:
    if isinstance(source, Copied):
        return storage_from(source.contents, device if source.is_with_weights else "cpu")
    if isinstance(source, Home):
        return source.storage()
    assert port is not None
    return source.storage(port)


def _refuse_unusual_results(leaves: list[Any], tree_spec: TreeSpec, device: torch.device) -> None:
    refuse_unreadable(leaves)
    for index, leaf in enumerate(leaves):
        if not is_portable(leaf, device):
            raise CannotSplit(
                f"{result_names(tree_spec)[index]} is {describe(leaf)}",
                "Return dense tensors, numbers and containers of them, and convert them outside the model.",
            )
