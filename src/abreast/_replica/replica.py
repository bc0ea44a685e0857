"""A private copy of the model, which runs one share of each call forward and backward."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, increment_version

from .._batch.leaves import describe, is_portable
from .._batch.tree import Structure, flatten, leaf_paths, unflatten
from .._errors import USE_A_SUBMODULE, CannotSplit
from .._links.gradients import GradientSum
from .._links.parameters import Home
from .._links.peers import Peers
from .._mirror.names import Names
from .._mirror.tensors import storage_from
from .._mirror.watch import Changes, Edits, Watch
from .._private_torch import run_backward, versions
from .._streams import restart, used_since_restart
from .messages import Backward, Backwarded, Forward, Forwarded, Load, Update
from .pool import Pool
from .pooling import Pooling
from .stage import Stage, edits_argument, edits_parameter, prepared, uses_foreign_gradient

_CACHED_SUMS = 16


class _Running(threading.local):
    replica = False


_running = _Running()


def inside_replica() -> bool:
    """Whether this thread is running a share. A parallelized model that is called from there just runs."""
    return _running.replica


class Tape(NamedTuple):
    """A replica's graph of one pass, kept for a backward pass through it."""

    roots: list[GradientEdge | None]
    inputs: list[Tensor]
    """The leaves of the graph, besides the weights."""
    trainable: tuple[bool, ...]
    pool: Pool | None


class Replica:
    def __init__(self, load: Load) -> None:
        storages = {
            index: source.storage() if isinstance(source, Home) else storage_from(source)
            for index, source in load.storages.items()
        }
        shared = {index for index, spec in enumerate(load.specs) if isinstance(load.storages[spec.storage], Home)}
        with torch.inference_mode(False):
            data = [spec.data(storages) for spec in load.specs]
            if load.rehearsal is not None:
                data = [prepared(tensor, load.rehearsal, i, i in shared) for i, tensor in enumerate(data)]
            self.tensors = [spec.wrap(tensor) for spec, tensor in zip(load.specs, data, strict=True)]
            self._model, self._objects = load.recipe.build(self.tensors)

        self._weights = [self.tensors[index] for index in load.weights]
        self._shared = [self.tensors[index] for index in sorted(shared)]
        foreign = set(range(len(self.tensors))).difference(load.weights)
        self._foreign = [self.tensors[index] for index in foreign if load.specs[index].requires_grad]
        self._trainable = tuple(weight.requires_grad for weight in self._weights)
        self._watch = Watch(self._objects, self.tensors, shared)
        self._stage = None if load.rehearsal is None else Stage(load.rehearsal, self._shared, self.tensors)
        self._board = load.board
        self._sums: dict[tuple[tuple[bool, ...], int], GradientSum] = {}

    def gradient_sum(self, trainable: tuple[bool, ...], replicas: int) -> GradientSum:
        if (trainable, replicas) not in self._sums:
            if len(self._sums) == _CACHED_SUMS:
                self._sums.clear()
            self._sums[trainable, replicas] = GradientSum(self._board, [*compress(self._weights, trainable)], replicas)
        return self._sums[trainable, replicas]

    def forward(self, request: Forward, peers: Peers) -> tuple[Forwarded, Tape]:
        self._catch_up(request.update, request.trainable)
        leaves, inputs = _own_copies(request.leaves, request.differentiable)
        arguments = unflatten(leaves, request.structure)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        pool = Pool(peers, self.tensors) if request.pooled else None
        if request.random_seeds is not None:
            restart(request.random_seeds)

        argument_versions, weight_versions = versions(tensors), versions(self._shared)
        try:
            with self._running(pool, tensors):
                output = self._model.forward(*arguments[0], **arguments[1])
        finally:
            changes = self._watch.changes()
            self._watch.undo(changes)
            filled_gradients = any(gradient is not None for gradient in _take_gradients(self._weights))
        if filled_gradients or versions(self._shared) != weight_versions:
            raise edits_parameter()
        leaves_now, structure_now = flatten(arguments)
        same_arguments = structure_now == request.structure and all(map(is_, leaves_now, leaves))
        if not same_arguments or versions(tensors) != argument_versions:
            raise edits_argument()
        self._refuse_other_writes(changes)

        results, structure = flatten(output)
        _refuse_unusual_outputs(results, structure)
        roots = _edges(results)
        stage = self._stage
        reply = Forwarded(
            structure,
            [result.detach() if isinstance(result, Tensor) else result for result in results],
            [root is not None for root in roots],
            changes.edits,
            drew=() if request.random_seeds is None else used_since_restart(request.random_seeds),
            could_pool=stage is not None and stage.could_pool,
            sightings=stage.tracker.sightings if stage and stage.tracker else [],
        )
        return reply, Tape(roots, inputs, request.trainable, pool)

    def backward(self, tape: Tape, request: Backward, peers: Peers) -> tuple[Backwarded, Tape | None]:
        """With `create_graph`, also returns the tape from the old inputs and the seeds to the gradients."""
        self._catch_up(request.update, tape.trainable)
        weights = [weight for weight in self._weights if weight.requires_grad]
        # A graph of the gradients keeps its seeds, whose memory the next message would overwrite.
        seeds, seed_inputs = (
            _own_copies(request.seeds, request.differentiable) if request.create_graph else (request.seeds, [])
        )
        leaves = [*weights, *tape.inputs]
        try:
            with self._running(tape.pool):
                gradients = _differentiate(tape, request, seeds, leaves)
        finally:
            _take_gradients(leaves)  # Those of a pass that failed halfway.
            lost = _take_gradients(self._foreign)
            # Layers that are run again for checkpointing update their buffers again, as in the plain model.
            changes = self._watch.changes() if self._stage else Changes(Edits(contents=self._watch.changed_contents()))
            self._watch.undo(changes)
        if any(gradient is not None for gradient in lost):
            raise uses_foreign_gradient()
        self._refuse_other_writes(changes)
        if not request.keep_graph:
            tape.roots.clear()  # A long graph takes a while to free, which the faster replica can spare now.

        with torch.no_grad():
            of_weights = gradients[: len(weights)]
            sparse = {i: g.detach() for i, g in enumerate(of_weights) if g is not None and g.is_sparse}
            dense = [None if i in sparse else gradient for i, gradient in enumerate(of_weights)]
            summed = self.gradient_sum(tape.trainable, peers.size).contribute(dense, request.slot, peers)
        of_inputs = [None if gradient is None else gradient.detach() for gradient in gradients[len(weights) :]]
        if not request.create_graph:
            return Backwarded(summed, sparse, of_inputs, [], changes.edits), None
        new_roots = _edges(gradients)
        reply = Backwarded(summed, sparse, of_inputs, [root is not None for root in new_roots], changes.edits)
        return reply, Tape(new_roots, [*tape.inputs, *seed_inputs], tape.trainable, tape.pool)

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
    def _running(self, pool: Pool | None, arguments: Sequence[Tensor] | None = None) -> Iterator[None]:
        with ExitStack() as modes:
            modes.callback(setattr, _running, "replica", _running.replica)
            _running.replica = True
            # Autocast would keep its casts of our weights for a later call, whatever has happened to the weights.
            modes.callback(torch.clear_autocast_cache)
            if self._stage is not None:
                modes.enter_context(self._stage.running(arguments))
            if pool is not None:
                modes.enter_context(Pooling(pool))
            yield

    def _refuse_other_writes(self, changes: Changes) -> None:
        if changes.others:
            name = Names(self._objects).of_change(changes.others[0].holder, changes.others[0].key)
            raise CannotSplit(f"forward() writes to {name}", USE_A_SUBMODULE)


def _differentiate(
    tape: Tape, request: Backward, seeds: Sequence[Tensor | None], leaves: list[Tensor]
) -> Sequence[Tensor | None]:
    roots, seeds_used = [], []
    for output, seed in zip(request.outputs, seeds, strict=True):
        if (root := tape.roots[output]) is not None and seed is not None:
            roots.append(root)
            seeds_used.append(seed)
    if not roots or not leaves:
        return [None] * len(leaves)
    if request.create_graph:
        return run_backward(roots, seeds_used, True, differentiable_for=leaves)
    # Into `.grad`, since reentrant checkpointing delivers gradients in no other way.
    run_backward(roots, seeds_used, request.keep_graph)
    return _take_gradients(leaves)


def _own_copies(values: Sequence[Any], differentiable: Sequence[int]) -> tuple[list[Any], list[Tensor]]:
    """Copies of tensors that are the user's or lie in a buffer that is reused, and the leaves to differentiate for."""
    values = list(values)
    with torch.inference_mode(False):  # Turns grad mode on, and gives the copies version counters.
        for index in differentiable:
            values[index] = values[index].detach().requires_grad_()
        inputs = [values[index] for index in differentiable]
        return [value.clone() if isinstance(value, Tensor) else value for value in values], inputs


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


def _refuse_unusual_outputs(results: list[Any], structure: Structure) -> None:
    for index, result in enumerate(results):
        if not is_portable(result):
            raise CannotSplit(
                f"{leaf_paths(structure, 'output')[index]} is {describe(result)}",
                "Return dense tensors, numbers and containers of them, and convert them outside the model.",
            )
