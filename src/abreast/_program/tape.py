"""A replica's tape is the autograd graph of its local tensors. These are its ends, and its backward pass."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .._sharding.collectives import Communicator
from .._sharding.placement import Placement
from .._sharding.tensor import Sharded
from .._torch.autograd import (
    nodes_behind,
    pop_saved_tensor_hooks,
    push_saved_tensor_hooks,
    run_backward,
    sequence_number,
    set_sequence_number,
)
from .._torch.phases import phase
from .._transport.interface import Contribution, GradientSum
from .factors import factoring
from .instructions import Backward

_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
"""An autograd function makes a node only if one of its inputs requires grad."""


def anchor() -> Tensor:
    """Return a leaf to which no gradient ever flows."""
    return _ANCHOR


class Edge(NamedTuple):
    """A tensor's place on the tape, with what its gradient looks like. Unlike the tensor, it holds no memory."""

    edge: GradientEdge | None
    """Where the gradient enters the graph, or `None` if the tensor has no history in this replica."""
    shape: torch.Size
    placement: Placement | None
    local_shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, local: Tensor, spec: Any) -> "Edge":
        edge = None
        if local.requires_grad:
            with torch.inference_mode(False):
                edge = get_gradient_edge(local)
        shape, placement = (local.shape, None) if spec is None else (spec.shape, spec.placement)
        return cls(edge, shape, placement, local.shape, local.dtype, local.device)


def enter(local: Tensor) -> Tensor:
    """Return an alias of `local` at which a backward pass ends. Unlike a leaf, it may be edited, and is not kept."""
    alias: Tensor = _TapeEntry.apply(_ANCHOR, [local.detach()])  # type: ignore[no-untyped-call]
    return alias


class _TapeEntry(torch.autograd.Function):
    """The node behind a sharded input of the tape. It keeps the gradient that reaches it."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, alias: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradient = None
        return alias[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None]:
        ctx.gradient = gradient
        return None, None


class Stash:
    """The tensors that one call under a checkpoint has saved. They are dropped, and later made again."""

    __slots__ = ("filled_by", "layouts", "tensors")

    def __init__(self, keeps: bool) -> None:
        self.tensors: list[Tensor] | None = [] if keeps else None
        self.layouts: list[int] = []
        """A hash of each one's shape and dtype. Thousands of tuples a step would keep the garbage collector busy."""
        self.filled_by: object = None
        """If a compiled function has saved them, that one. Another would not know what they mean."""

    def __enter__(self) -> None:
        push_saved_tensor_hooks(self._pack, self._unpack)

    def __exit__(self, *_: object) -> None:
        pop_saved_tensor_hooks()

    def _pack(self, tensor: Tensor) -> int:
        if self.tensors is not None:
            self.tensors.append(tensor.detach())
        self.layouts.append(hash((tensor.shape, tensor.dtype)))
        return len(self.layouts) - 1

    def _unpack(self, index: int) -> Tensor:
        if self.tensors is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after a checkpoint has been freed. "
                "Pass retain_graph=True to the first backward pass."
            )
        return self.tensors[index]

    def refill(self, recomputed: "Stash") -> None:
        if recomputed.layouts != self.layouts or recomputed.filled_by != self.filled_by:
            raise RuntimeError(
                "A checkpointed function has computed something else in its second run than in its first."
            )
        self.tensors = recomputed.tensors


class Gradients(NamedTuple):
    """What a backward pass has given one replica."""

    totals: list[Tensor | None]
    """In the caller, the leaves' gradients, summed over the replicas."""
    sharded: list[Sharded | None]
    """The gradients at the entries and the stops. One is `None` only if it is so in every replica."""
    terms: list[Tensor | None]
    """With `create_graph`, this replica's terms of those totals that require grad."""


class Ends(NamedTuple):
    """The leaves and edges that a `Backward` instruction names."""

    leaves: list[Tensor]
    entries: list[Edge]
    stops: list[Edge]
    unwanted: list[Tensor | Edge]


def backward(
    instruction: Backward,
    starts: Sequence[tuple[GradientEdge, Tensor]],
    ends: Ends,
    total: GradientSum | None,
    communicator: Communicator,
) -> Gradients:
    """Run the tape backward, and agree with the other replicas on which gradients there are."""
    leaves, create_graph, count = ends.leaves, instruction.create_graph, len(ends.leaves)
    contribution = Contribution([], {})
    # A signal handler may have cut short the end of an earlier pass, which takes these.
    for leaf in leaves:
        leaf.grad = None
    for entry in ends.entries:
        _take_gradient(entry)
    with total.reducing(leaves, instruction.buffer, instruction.is_uniform) if total else nullcontext():
        # A GPU's own thread for backward passes may be waiting to use the model.
        with phase("compute"), torch.autograd.set_multithreading_enabled(False):
            own = _new_graph(starts, ends) if create_graph else _accumulate(instruction, starts, ends, total)
        if total:
            with phase("transfer"), torch.no_grad():
                contribution = total.contribute(own[:count], not create_graph)

    loose = {index: it.cpu() for index, it in contribution.loose.items()}
    states = bytes([0 if it is None else 1 + it.requires_grad for it in own])
    reports = communicator.exchange("backward", pickle.dumps((bytes(contribution.present), states, loose)), False)
    distinct = [pickle.loads(it) for it in reports]
    present = [any(column) for column in zip(*(it[0] for it in distinct if it[0]), strict=True)]
    states = bytes(map(max, zip(*(it[1] for it in distinct), strict=True)))
    with phase("transfer"), torch.no_grad():
        totals = total.collect(instruction.buffer, present) if total else []
        for index, term in (item for it in distinct for item in it[2].items()) if not communicator.rank else ():
            term, so_far = term.to(leaves[index].device), totals[index]
            # torch adds sparse to dense, but not dense to sparse.
            totals[index] = term if so_far is None else term + so_far if so_far.is_sparse else so_far + term

    sharded: list[Sharded | None] = []
    for edge, gradient, state in zip([*ends.entries, *ends.stops], own[count:], states[count:], strict=True):
        assert edge.placement is not None
        if state and gradient is None:
            gradient = torch.zeros(edge.local_shape, dtype=edge.dtype, device=edge.device)
        local = None if gradient is None else _as_result(gradient.to_dense(), state)
        sharded.append(None if local is None else Sharded.around(local, edge.shape, edge.placement))
    terms = [
        _as_result(torch.zeros_like(leaf) if it is None else it, state) if state > 1 else None
        for leaf, it, state in zip(leaves if create_graph else (), own, states, strict=False)
    ]
    return Gradients(totals, sharded, terms)


def _as_result(gradient: Tensor, state: int) -> Tensor:
    """If any replica's gradient requires grad, return this one with a place on the tape that nothing else has."""
    if state < 2:
        return gradient
    if not gradient.requires_grad:
        return enter(gradient)
    return gradient.clone()


def _accumulate(
    instruction: Backward, starts: Sequence[tuple[GradientEdge, Tensor]], ends: Ends, total: GradientSum | None
) -> list[Tensor | None]:
    """Run a pass that fills `.grad`, from where the gradient sum takes each gradient as soon as it is complete."""
    roots, goals = [edge for edge, _ in starts], list[Any]()
    try:
        with ExitStack() as stack:
            if instruction.is_uniform and (instruction.unwanted or not (ends.leaves or ends.entries)):
                goals = [*ends.leaves, *_edges([*ends.entries, *ends.stops])]
            elif instruction.is_uniform and total:
                goals = [*stack.enter_context(factoring(roots, ends.leaves, total))]
            caught = stack.enter_context(_stopping_at(ends.stops))
            if roots:
                run_backward(roots, [gradient for _, gradient in starts], instruction.keep_graph, ends=goals)
    finally:
        gradients = [*map(_take_gradient, ends.leaves), *map(_take_gradient, ends.entries)]
        for end in ends.unwanted:
            _take_gradient(end)
    return [*gradients, *caught]


def _take_gradient(end: Tensor | Edge) -> Tensor | None:
    if isinstance(end, Tensor):
        if (gradient := end.grad) is not None:
            end.grad = None
        return gradient
    node: Any = end.edge and end.edge.node
    taken: Tensor | None = getattr(node, "gradient", None)
    if taken is not None:
        node.gradient = None
    return taken


def _new_graph(starts: Sequence[tuple[GradientEdge, Tensor]], ends: Ends) -> list[Tensor | None]:
    """Run a pass whose gradients have a graph of their own."""
    wanted = [*ends.leaves, *(it.edge for it in (*ends.entries, *ends.stops))]
    # Where the replicas' graphs differ, leaving out a part could leave out a collective in only some of them.
    others = [it if isinstance(it, Tensor) else it.edge for it in ends.unwanted]
    goals, roots = [it for it in (*wanted, *others) if it is not None], [edge for edge, _ in starts]
    if not (roots and goals):
        return [None] * len(wanted)
    with _stopping_at(ends.stops):
        found = iter(run_backward(roots, [gradient for _, gradient in starts], True, goals, create_graph=True))
    gradients = [None if it is None else next(found) for it in wanted]
    _number_after(roots, [get_gradient_edge(it) for it in gradients if it is not None and it.requires_grad])
    return gradients


def _number_after(earlier: Sequence[GradientEdge], later: Sequence[GradientEdge]) -> None:
    """Give the nodes of a graph of gradients higher numbers than those of the graph that it was taken from.

    Autograd runs the node with the highest number first, and that decides the order of the collectives. But each thread
    counts by itself, and the caller may run backward in another thread than forward, as it does in a GPU's hooks.
    """
    old = {node for node, edges in nodes_behind(earlier).items() if edges}
    new = [node for node, edges in nodes_behind(later).items() if edges and node not in old]
    if old and new and (shift := max(map(sequence_number, old)) + 1 - min(map(sequence_number, new))) > 0:
        for node in new:
            set_sequence_number(node, sequence_number(node) + shift)


def _edges(edges: Iterable[Edge]) -> list[GradientEdge]:
    return [it.edge for it in edges if it.edge is not None]


@contextmanager
def _stopping_at(stops: Sequence[Edge]) -> Iterator[list[Tensor | None]]:
    """Yield a list that catches the gradients at some edges, which then flow no further."""
    caught: list[Tensor | None] = [None] * len(stops)

    def catch(index: int, position: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        caught[index] = gradients[position]
        return *gradients[:position], None, *gradients[position + 1 :]

    with ExitStack() as hooks:
        for index, (edge, *_) in enumerate(stops):
            if edge is not None:
                hooks.callback(edge.node.register_prehook(partial(catch, index, edge.output_nr)).remove)
        yield caught
