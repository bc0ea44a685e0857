"""A private copy of the model, which runs one share of each call forward and backward."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, increment_version

from .._batch.leaves import describe, is_atom, is_portable
from .._batch.tree import Structure, already_met, flatten
from .._errors import USE_A_SUBMODULE, CannotSplit, Spoiled
from .._integrations.transformers import register_outputs
from .._links.arenas import Lodging
from .._links.parameters import Home
from .._links.peers import Peers
from .._links.port import Port
from .._links.sums import Sums
from .._mirror.contents import storage_from
from .._mirror.names import Names
from .._mirror.watch import Change, Changes, Edits, Watch
from .._phases import phase
from .._private_torch import run_backward, versions
from .._sharding.collectives import Communicator, communicating_through
from .._sharding.provenance import ModelTensors, edits_parameter, uses_foreign_gradient
from .._sharding.tensor import local_of
from .._sharding.tracker import Tracker
from .._streams import States, restart, used_since_restart
from . import tracked
from .fast_paths import keep_fast_paths
from .handling import OwnShare, own_copies
from .messages import Backward, Backwarded, Copied, Forward, Forwarded, Load, Tracked, Tracking, Update, result_names
from .rowwise import keep_promises
from .slots import Edited, Slot, Slots, fits_a_slot, new_slots, refuse_unreadable, slot_of
from .untracked import WholeBatchLayers


class Tape(NamedTuple):
    """A replica's graph of one pass, kept for a backward pass through it."""

    roots: list[GradientEdge | None]
    inputs: list[Tensor]
    """The leaves of the graph, besides the weights."""
    trainable: tuple[bool, ...]
    communicator: Communicator
    tracker: Tracker | None
    slots: Slots
    stored: dict[str, Any] | None
    """What the pass left in its slots, if it had any, for a checkpointed layer to find there again."""
    survivors: list[Tensor]
    """The tensors that the pass left outside the model, for the caller to put the whole batch's in their place."""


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
        self._known = ModelTensors.of([self.tensors[index] for index in load.own_tensors], self._shared, self._device)
        self._watch = Watch(self._objects, self.tensors, shared)
        self._is_spoiled = False
        self.sums = Sums(load.summing, self._weights, port)

    def forward(self, request: Forward, peers: Peers) -> tuple[Forwarded, Tape]:
        if self._is_spoiled:
            raise Spoiled("forward() changes the model in a way that a replica cannot undo", USE_A_SUBMODULE)
        self._catch_up(request.update, request.trainable)
        communicator, random = Communicator(peers, self.tensors), request.random
        if isinstance(random, States):
            random.restore(self._device)
        elif random is not None:
            restart(random, self._device)
        if request.tracking is None:
            reply, tape, _ = self._run_forward(request, communicator, None)
        else:
            reply, tape = self._run_tracked(request, communicator, request.tracking)
        if isinstance(random, States):
            return reply._replace(random=None if peers.rank else States.capture(self._device)), tape
        return reply._replace(drew=() if random is None else used_since_restart(random, self._device)), tape

    def _run_tracked(self, request: Forward, communicator: Communicator, tracking: Tracking) -> tuple[Forwarded, Tape]:
        with tracked.forward_pass(communicator, tracking, self._known) as tracker:
            reply, tape, summary = self._run_forward(request, communicator, tracker)
            survivors = tracked.agree(tracker, summary.digest, is_remote=tracking.imported is not None)
        locals_ = list(map(local_of, survivors))
        reply.leaves.extend(local.detach() for local in locals_)
        tape.roots.extend(_edges(locals_))
        reply.differentiable.extend(local.requires_grad for local in locals_)
        shardings = (
            summary.shardings | tracked.summarize(tracker, survivors, len(reply.leaves) - len(survivors)).shardings
        )
        if communicator.rank:  # Replica 0's replicated values stand for all.
            return reply._replace(leaves=[it if at in shardings else None for at, it in enumerate(reply.leaves)]), tape
        report = Tracked(shardings, len(survivors), tracker.ledger.report(), tracker.has_backward_code)
        return reply._replace(tracked=report), tape._replace(survivors=survivors)

    def _run_forward(self, request: Forward, communicator: Communicator, tracker: Tracker | None) -> _Result:
        share, slots = OwnShare(request.share), Slots(self._objects, request.slots)
        given = {name: slots.unreadable(name, value) for name, value in request.withheld.items()} | share.state
        if tracker is not None:
            tracker.provenance.record_arguments(share.tensors, share.fixed)

        weight_versions = versions(self._shared)
        try:
            following = tracker.following() if tracker else nullcontext()
            with slots.holding(given), phase("compute"), self._running(communicator, tracker), following:
                output = self._model.forward(*share.args, **share.kwargs)
        finally:
            if tracker is not None:
                tracker.provenance.restore_buffers()
            self._undo(changes := self._watch.changes())
            filled_gradients = any(gradient is not None for gradient in _take_gradients(self._weights))
        if tracker is not None:
            tracker.raise_obstacle()
        if filled_gradients or versions(self._shared) != weight_versions:
            raise edits_parameter()
        edited = {name: Edited(value) if tracker else value for name, value in share.edited_state().items()}
        result = output, slots.written(given, edited), share.take_edits()
        if writes := [*changes.edited, *changes.others]:
            raise new_slots(writes, self._objects, self._name_of, self.tensors if tracker else ())

        leaves, structure = flatten(result, met=already_met(share.containers))
        _refuse_unusual_results(leaves, structure, self._device)
        stored = {name: value for name, value in slots.after.items() if not is_atom(value)} if given else None
        summary = tracked.summarize(tracker, leaves) if tracker else tracked.Summary(0, {})
        if tracker is not None:
            tracker.provenance.hold(flatten(slots.after)[0])
        returned = share.returned(leaves) if tracker else {}
        leaves = [None if index in returned else local_of(leaf) for index, leaf in enumerate(leaves)]
        roots = _edges(leaves)
        reply = Forwarded(
            structure,
            [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves],
            [root is not None for root in roots],
            changes.edits,
            _reached(roots, share.inputs) if request.traces_inputs else [],
            returned,
        )
        return _Result(
            reply, Tape(roots, share.inputs, request.trainable, communicator, tracker, slots, stored, []), summary
        )

    def backward(self, tape: Tape, request: Backward, peers: Peers) -> tuple[Backwarded, Tape | None]:
        """With `create_graph`, also returns the tape from the old inputs and the seeds to the gradients."""
        self._catch_up(request.update, tape.trainable)
        if request.random is not None:
            request.random.restore(self._device)
        weights, total = [it for it in self._weights if it.requires_grad], self.sums.of(tape.trainable, peers.size)
        with total.gathering(weights):
            gradients, seed_inputs, writes, stored = self._gradients(tape, request, weights)
            with phase("transfer"), torch.no_grad():
                of_weights = total.contribute(gradients[: len(weights)], request.slot, peers, not request.create_graph)
        of_inputs = [None if gradient is None else gradient.detach() for gradient in gradients[len(weights) :]]
        last = None if request.random is None or peers.rank else States.capture(self._device)
        reply = Backwarded(of_weights, of_inputs, [], writes, [] if peers.rank else stored, last)
        if not request.create_graph:
            return reply, None
        new_roots = _edges(gradients)
        reply = reply._replace(differentiable=[root is not None for root in new_roots])
        return reply, tape._replace(roots=new_roots, inputs=[*tape.inputs, *seed_inputs])

    def _gradients(
        self, tape: Tape, request: Backward, weights: list[Tensor]
    ) -> tuple[Sequence[Tensor | None], list[Tensor], Edits, list[tuple[Slot, Any]]]:
        """Return those of the weights and the inputs, the leaves that stand for the seeds, and what the pass wrote."""
        # A graph of the gradients keeps its seeds, whose memory the next message would overwrite.
        seeds, seed_inputs = (
            own_copies(request.seeds, request.differentiable) if request.create_graph else (request.seeds, [])
        )
        leaves, held = [*weights, *tape.inputs], tape.stored or {}
        tracker = tape.tracker if tape.tracker is not None and tape.tracker.has_backward_code else None
        before = {name: flatten(value) for name, value in held.items()} if tracker else {}
        try:
            with tape.slots.holding(held), phase("compute"), self._running(tape.communicator, tape.tracker):
                gradients = _differentiate(tape, request, seeds, leaves)
        finally:
            _take_gradients(leaves)  # Those of a pass that failed halfway.
            lost = _take_gradients(self._foreign)
            # Layers that are run again for checkpointing write again, as in the plain model.
            may_write = tracker is not None or tape.stored is not None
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
        # Our aliases have counters of their own. With these bumps autograd objects to the same edits as it would
        # in the plain model.
        increment_version([self.tensors[index] for index in update.edited_tensors])
        if trainable != self._trainable:
            for weight, requires_grad in zip(self._weights, trainable, strict=True):
                weight.requires_grad = requires_grad
            self._trainable = trainable

    @contextmanager
    def _running(self, communicator: Communicator, tracker: Tracker | None) -> Iterator[None]:
        with ExitStack() as modes:
            modes.enter_context(communicating_through(communicator))
            # Autocast would keep its casts of our weights for a later call, whatever has happened to the weights.
            modes.callback(torch.clear_autocast_cache)
            if self._device.type != "cpu":
                # A GPU's own backward thread would not know the replica, and may be waiting to use the model.
                modes.enter_context(torch.autograd.set_multithreading_enabled(False))
            if tracker is None and communicator.size > 1:
                modes.enter_context(WholeBatchLayers(communicator))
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


def _differentiate(
    tape: Tape, request: Backward, seeds: Sequence[Tensor | None], leaves: list[Tensor]
) -> Sequence[Tensor | None]:
    roots, seeds_used = [], []
    for output, seed in zip(request.outputs, seeds, strict=True):
        if output is not None and (root := tape.roots[output]) is not None and seed is not None:
            roots.append(root)
            seeds_used.append(seed)
    if not roots or not leaves:
        return [None] * len(leaves)
    if request.create_graph:
        return run_backward(roots, seeds_used, True, differentiable_for=leaves)
    # Into `.grad`, since reentrant checkpointing delivers gradients in no other way.
    run_backward(roots, seeds_used, request.keep_graph)
    return _take_gradients(leaves)


def _take_gradients(leaves: Sequence[Tensor]) -> list[Tensor | None]:
    gradients = [leaf.grad for leaf in leaves]
    for leaf, gradient in zip(leaves, gradients, strict=True):
        if gradient is not None:
            leaf.grad = None
    return gradients


def _edges(values: Sequence[Any]) -> list[GradientEdge | None]:
    """Where each value hangs in the graph. Unlike the value, that holds none of its memory."""
    with torch.inference_mode(False):
        return [get_gradient_edge(v) if isinstance(v, Tensor) and v.requires_grad else None for v in values]


def _reached(roots: Sequence[GradientEdge | None], inputs: Sequence[Tensor]) -> list[bool]:
    """Which inputs the graph leads to."""
    unvisited = [root.node for root in roots if root is not None]
    nodes = set(unvisited)
    while unvisited:
        found = {node for node, _ in unvisited.pop().next_functions if node is not None} - nodes
        nodes |= found
        unvisited += found
    return [edge is not None and edge.node in nodes for edge in _edges(inputs)]


def _refuse_unusual_results(leaves: list[Any], structure: Structure, device: torch.device) -> None:
    refuse_unreadable(leaves)
    for index, leaf in enumerate(leaves):
        if not is_portable(leaf, device):
            raise CannotSplit(
                f"{result_names(structure)[index]} is {describe(leaf)}",
                "Return dense tensors, numbers and containers of them, and convert them outside the model.",
            )
