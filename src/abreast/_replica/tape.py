"""A tape is a replica's autograd graph of one pass. These functions inspect one, and run it backward."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .._sharding.backward_code import PartialPass
from .._sharding.collectives import Communicator
from .._sharding.tracker import Tracker
from .._torch.private import (
    gradient_hooks,
    is_view,
    next_sequence_number,
    run_backward,
    sequence_number,
    set_sequence_number,
)
from .messages import Backward
from .slot_values import SlotValues

Edges = list[GradientEdge | None]


class Tape(NamedTuple):
    """A replica keeps this of a pass, for a backward pass through it."""

    roots: Edges
    inputs: list[Tensor]
    """The leaves of the graph, besides the weights."""
    trainable: tuple[bool, ...]
    communicator: Communicator
    tracker: Tracker | None
    slots: SlotValues
    stored: dict[str, Any] | None
    """What the pass left in its slots, if it had any, for a checkpointed layer to find there again."""
    earlier_roots: Edges
    """In a graph of gradients: the outputs of the passes that it was taken from, through which it may run."""
    next_number: int
    """Every node of the graph has a lower sequence number than this."""

    @property
    def may_have_hidden_code(self) -> bool:
        """Whether the graph may hold hooks or custom functions of the user's."""
        return self.tracker is None or self.tracker.has_backward_code or self.tracker.has_unseen_code


def edges_of(values: Sequence[Any]) -> Edges:
    """Return where each value hangs in the graph. Unlike the value, that holds none of its memory."""
    with torch.inference_mode(False):
        return [get_gradient_edge(v) if isinstance(v, Tensor) and _has_edge(v) else None for v in values]


def _has_edge(tensor: Tensor) -> bool:
    """A view that was made under `no_grad` requires grad if its base does, but no gradient reaches the base."""
    return tensor.requires_grad and not (tensor.grad_fn is None and is_view(tensor) and tensor._base.requires_grad)  # type: ignore[union-attr]


class Outputs(NamedTuple):
    """These are some results of a forward pass, detached, with their places in the graph."""

    leaves: list[Any]
    roots: Edges
    retained: list[bool]
    """Whether `forward` has asked to keep each one's gradient in `.grad`."""
    hooked: list[bool]

    @classmethod
    def of(cls, values: Sequence[Any], weights: Sequence[Tensor]) -> "Outputs":
        roots = edges_of(values)
        own = [
            it if root is not None and not (it.is_leaf and any(it is weight for weight in weights)) else None
            for it, root in zip(values, roots, strict=True)
        ]
        return cls(
            [it.detach() if isinstance(it, Tensor) else it for it in values],
            roots,
            [it is not None and (it.is_leaf or it.retains_grad) for it in own],
            [it is not None and bool(gradient_hooks(it)) for it in own],
        )

    def followed_by(self, others: "Outputs") -> "Outputs":
        return Outputs._make(map(add, self, others))


def reached(roots: Edges, inputs: Sequence[Tensor]) -> list[bool]:
    """Tell which inputs the graph leads to."""
    nodes = nodes_behind(roots)
    return [edge is not None and edge.node in nodes for edge in edges_of(inputs)]


def nodes_behind(roots: Edges, earliest: int = 0) -> dict[Any, Any]:
    """Return each node that the roots lead to, with its own edges. Those made before `earliest` are left out."""
    unvisited: list[Any] = [root.node for root in roots if root is not None]
    nodes = {}
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in nodes and sequence_number(node) >= earliest:
            nodes[node] = edges = node.next_functions
            unvisited += [edge[0] for edge in edges]
    return nodes


def number_after(earlier: Tape, roots: Edges, first: int) -> int:
    """Make the nodes that this thread has made since the number `first` follow a tape's. Return the next number.

    Autograd runs the node with the highest number first, and that decides the order of the collectives. But each thread
    counts by itself, and replica 0 may run backward in another thread than forward, as it does in a GPU's hooks.
    """
    made, shift = range(first, next_sequence_number()), max(0, earlier.next_number - first)
    if shift:
        for node in nodes_behind(roots).keys() - nodes_behind([*earlier.roots, *earlier.earlier_roots]).keys():
            if (number := sequence_number(node)) in made:
                set_sequence_number(node, number + shift)
    return made.stop + shift


def dependencies(roots: Edges) -> dict[int, frozenset[int]]:
    """Return, for each output, the others that it was computed from with no further output in between."""
    outputs = {index: (root.node, root.output_nr) for index, root in enumerate(roots) if root is not None}
    if len(outputs) < 2:
        return {}
    first_at = {edge: index for index, edge in reversed(outputs.items())}
    earliest = min(sequence_number(node) if node.next_functions else 0 for node, _ in first_at)
    nodes, behind, nothing = nodes_behind(roots, earliest), dict[Any, frozenset[int]](), frozenset[int]()
    for node in sorted(nodes, key=sequence_number):  # A node is made after those that it leads to.
        found = [{first_at[edge]} if edge in first_at else behind.get(edge[0], nothing) for edge in nodes[node]]
        behind[node] = nothing.union(*found)
    found_for = {at: behind[it[0]] if first_at[it] == at else frozenset([first_at[it]]) for at, it in outputs.items()}
    return {index: parents for index, parents in found_for.items() if parents}


def differentiate(
    tape: Tape,
    request: Backward,
    output_gradients: Sequence[Tensor | None],
    leaves: list[Tensor],
    ends: Sequence[GradientEdge],
) -> Sequence[Tensor | None]:
    """Return the gradients of the outputs that `request` wants, or else those of `leaves` and the earlier roots.

    If there are `ends`, a complete pass runs only as far as those.
    """
    given = [
        (root, gradient, position >= request.first_total)
        for position, (output, gradient) in enumerate(zip(request.outputs, output_gradients, strict=True))
        if output is not None and (root := tape.roots[output]) is not None and gradient is not None
    ]
    run = partial(run_backward, [it[0] for it in given if not it[2]], [it[1] for it in given if not it[2]])
    caught: list[Tensor | None] = [None] * (len(request.wanted) or len(tape.earlier_roots))

    with ExitStack() as hooks:
        if tape.tracker is not None and request.part_of is not None:
            edges = filter(None, (tape.earlier_roots[index] for index in request.stops))
            stops = {(sequence_number(edge.node), edge.output_nr) for edge in edges}
            tape.tracker.partial_pass = PartialPass(request.part_of, not request.wanted, stops)
            hooks.callback(setattr, tape.tracker, "partial_pass", None)

        def intercept(edge: GradientEdge | None, change: Callable[[Tensor | None], Tensor | None]) -> None:
            if edge is not None:
                hooks.callback(edge.node.register_prehook(partial(_change_one, edge.output_nr, change)).remove)

        for root, total, is_total in given:
            if is_total:
                intercept(root, lambda _, total=total: total)  # type: ignore[misc]

        if request.wanted:
            (wanted,) = [None if output is None else tape.roots[output] for output in request.wanted]
            if not given or wanted is None:
                return caught
            if request.before_hooks:  # Autograd takes the gradient before the hooks if it has to go on from there.
                beyond = [GradientEdge(node, at) for node, at in wanted.node.next_functions if node is not None]
                return run(True, [wanted, *beyond], request.create_graph)[:1]
            # Reentrant checkpointing, for one, refuses any pass but a complete one.
            if request.create_graph or not (tape.tracker is None or tape.tracker.has_backward_code):
                return run(True, [wanted], request.create_graph)
            intercept(wanted, partial(_catch, caught, 0, True))
            run(True)
            return caught

        for index in request.stops:
            intercept(tape.earlier_roots[index], partial(_catch, caught, index, False))
        if not given or not leaves:
            return [*[None] * len(leaves), *caught]
        # Where the replicas' graphs may differ, leaving out a part could leave out a collective in only some of them.
        if (
            request.buffer is None
            and tape.tracker
            and not (tape.may_have_hidden_code or tape.tracker.has_idle_replicas)
        ):
            of_inputs = run(request.keep_graph, tape.inputs, request.create_graph) if tape.inputs else ()
            return [*[None] * (len(leaves) - len(tape.inputs)), *of_inputs, *caught]
        if request.create_graph:
            return [*run(True, leaves, True), *caught]
        # Into `.grad`, since reentrant checkpointing delivers gradients in no other way.
        run(request.keep_graph, ends=ends)
        return [*take_gradients(leaves), *caught]


def _change_one(position: int, change: Callable[[Any], Any], gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return *gradients[:position], change(gradients[position]), *gradients[position + 1 :]


def _catch(caught: list[Tensor | None], index: int, passes_on: bool, gradient: Tensor | None) -> Tensor | None:
    caught[index] = gradient
    return gradient if passes_on else None


def take_gradients(leaves: Sequence[Tensor]) -> list[Tensor | None]:
    gradients = [leaf.grad for leaf in leaves]
    for leaf, gradient in zip(leaves, gradients, strict=True):
        if gradient is not None:
            leaf.grad = None
    return gradients
