"""How the replicas' results of one kind of call make up the whole batch's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._batch.arguments import ITEMS, Batch, is_plain_list
from .._batch.dims import Dims, stated_joins
from .._batch.joins import Join, Link, Misfit, Parts, presume
from .._batch.tree import (
    NOWHERE,
    Route,
    Structure,
    already_met,
    flatten,
    follow,
    is_branch,
    leaf_routes,
    members_of,
    unflatten,
)
from .._errors import USE_A_SUBMODULE, CannotSplit
from .._mirror.contents import contents_of
from .._replica.messages import Forwarded, result_names
from .ensemble import Ensemble, Graph, Joint

OUTPUT: Route = ((True, 0),)
"""Within a result."""


class Surprise(CannotSplit):
    """The replicas' results are not what the plan expects."""


@dataclass(frozen=True)
class Plan:
    structure: Structure
    """Of the result: the output, the slots' values, and the entries set in arguments."""
    joins: tuple[Join, ...]
    """For each of its leaves."""
    lists: tuple[Route, ...] = ()
    """The lists with items for each row, and the packed sequences. Those count as leaves."""
    buffers: Mapping[str, Join] = field(default_factory=dict)
    """For the buffers into which the replicas do not simply all write the same."""
    exempt: frozenset[str] | None = None
    """As in `Forward`."""
    uniform: frozenset[int] = frozenset()
    """The split arguments whose rows have all been alike in every rehearsal, such as a mask without padding."""
    saw_nan: bool = False
    errors: Mapping[str, float] = field(default_factory=dict)
    """In the rehearsal, how far each result and gradient was off, relative to its size."""

    @cached_property
    def routes(self) -> list[Route]:
        return list(leaf_routes(self.structure))

    def join(self, replies: "Replies") -> tuple[Any, list[Tensor]]:
        """The whole batch's result, and the tensors in it that need a `grad_fn`, which the graph is told of too."""
        structure, columns = replies.columns(self.lists)
        if structure != self.structure:
            raise _changing_structure()
        leaves, links = [], []
        for index, (join, route, values) in enumerate(zip(self.joins, self.routes, columns, strict=True)):
            try:
                leaf, new_links = join(replies.parts(values, route))
            except Misfit:
                cause = f"the replicas' parts of {result_names(structure)[index]} do not fit together"
                raise Surprise(cause, _SAME_OUTPUTS, passing=True) from None
            leaves.append(leaf)
            links += new_links
        return unflatten(leaves, structure, replies.batch.containers), replies.connect(links)

    def join_buffers(self, replies: "Replies", otherwise: Callable[[Parts], Join] | None = None) -> dict[int, bytes]:
        """The new contents of the buffers that were written. `otherwise` chooses for those that the plan lacks."""
        first, *others = (reply.contents for reply in replies.each)
        if not self.buffers and all(other == first for other in others):
            return first
        contents = {}
        for index in set(first).union(*others):
            name, parts = replies.buffer(index)
            join = self.buffers.get(name) or (otherwise(parts) if otherwise else Join("same"))
            try:
                contents[index] = contents_of((whole := join(parts)[0]).untyped_storage())[: whole.nbytes]
            except Misfit:
                cause = f"forward() writes a value to {name} that depends on the rows"
                raise Surprise(cause, USE_A_SUBMODULE, passing=True) from None
        return contents


class Replies:
    """The replicas' replies to one forward pass, which are valid until the next."""

    def __init__(self, ensemble: Ensemble, batch: Batch, each: Sequence[Forwarded], graph: Graph) -> None:
        self.ensemble = ensemble
        self.batch = batch
        self.each = each
        self.graph = graph
        self._packed = [leaf for leaf in batch.leaves if isinstance(leaf, PackedSequence)]
        self._drew = ensemble.rehearsal is None and any(any(reply.drew) for reply in each)

    @cached_property
    def results(self) -> list[Any]:
        return [unflatten(reply.leaves, reply.structure, self.batch.containers) for reply in self.each]

    def columns(self, lists: Sequence[Route]) -> tuple[Structure, list[Sequence[Any]]]:
        """The results' structure with `lists` as leaves, and every replica's value for each leaf."""
        flat = [(reply.leaves, reply.structure) for reply in self.each]
        if lists:
            flat = [self._flatten(result, lists) for result in self.results]
        if any(structure != flat[0][1] for _, structure in flat):
            raise _changing_structure()
        return flat[0][1], list(zip(*(leaves for leaves, _ in flat), strict=True))

    def _flatten(self, result: Any, lists: Sequence[Route]) -> tuple[list[Any], Structure]:
        closed = {id(follow(result, route)) for route in lists}
        return flatten(result, lambda it: id(it) not in closed and is_branch(it), already_met(self.batch.containers))

    def parts(self, values: Sequence[Any], route: Route) -> Parts:
        is_slot = route[0] == (True, 1)
        before = follow(self.batch.arguments.value[2], route[1:]) if is_slot else NOWHERE
        before = None if before is NOWHERE else before.detach() if isinstance(before, Tensor) else before
        return Parts(values, self.graph.shares, before, self._packed, self._drew)

    def buffer(self, index: int) -> tuple[str, Parts]:
        """The name of a buffer, and its whole storage in each replica."""
        original, own = self.ensemble.original, self.ensemble.at_rest(index)
        before = own.new_empty(0).set_(own.untyped_storage()).cpu()
        written = [reply.contents.get(index) for reply in self.each]
        values = [torch.frombuffer(bytearray(new), dtype=own.dtype) if new else before for new in written]
        return original.name_of_tensor(original.tensors[index]), Parts(values, self.graph.shares, before)

    def inputs(self) -> list[Tensor]:
        """The batch's inputs. Stored state that the graph does not lead to is detached: its own may be freed."""
        inputs = self.batch.inputs()
        if not self.each[0].reached:
            return [tensor for _, tensor in inputs]
        routes, reached = self.batch.routes(), map(any, zip(*(reply.reached for reply in self.each), strict=True))
        pairs = zip(inputs, reached, strict=True)
        return [x if is_reached or routes[index][0] != (True, 2) else x.detach() for (index, x), is_reached in pairs]

    def connect(self, links: Sequence[Link]) -> list[Tensor]:
        """Enter in the graph the links through which gradients flow, and return their tensors."""
        positions = [
            {id(leaf): at for at, leaf in enumerate(reply.leaves) if reply.differentiable[at]} for reply in self.each
        ]
        outputs = []
        for whole, seam, parts in links:
            found = tuple([own.get(id(part)) for own, part in zip(positions, parts, strict=True)])
            if found.count(None) < len(found):
                self.graph.joints.append(Joint(seam, found))
                outputs.append(whole)
        return outputs

    def lists(self, is_per_row: Callable[[Sequence[Any]], bool], stated: Mapping[Route, Any]) -> tuple[Route, ...]:
        """Where the results have packed sequences, or lists that are stated or that `is_per_row` finds to be so."""

        def search(values: Sequence[Any], route: Route, ends: tuple[Any, ...]) -> Iterator[Route]:
            first = values[0]
            if any(type(value) is not type(first) for value in values) or any(first is end for end in ends):
                return
            is_list = is_plain_list(first) and bool(route)
            if isinstance(first, PackedSequence) or (
                is_list and stated.get(route, is_per_row(values)) in (ITEMS, True)
            ):
                yield route
            elif is_branch(first):
                members = list(map(members_of, values))
                for step in members[0]:
                    yield from search([own.get(step) for own in members], (*route, step), (*ends, first))

        return tuple(search(self.results, (), tuple(self.batch.containers)))


def stated_join(dims: Any) -> Join:
    if isinstance(dims, int):
        return Join("concatenate", dims)
    return Join("same" if dims is None else dims)


def presumed_plan(replies: Replies, out_dims: Dims) -> Plan:
    """For `verify=False`: what `out_dims` states, and for the rest what the shapes suggest."""
    shares = list(replies.graph.shares)

    def is_per_row(lists: Sequence[Any]) -> bool:
        lengths = list(map(len, lists))
        holds_batches = any(getattr(item, "shape", ())[:1] == (shares[0],) for item in lists[0])
        return len(set(lengths)) > 1 or (lengths == shares and type(lists[0]) is list and not holds_batches)

    stated = stated_joins(out_dims, replies.results[0][0], OUTPUT)
    lists = replies.lists(is_per_row, stated)
    structure, columns = replies.columns(lists)
    axis = next((axis for axis in replies.batch.axes if isinstance(axis, int)), 0)
    joins = [
        stated_join(stated[route])
        if route in stated and not isinstance(values[0], PackedSequence)
        else presume(replies.parts(values, route), axis)
        for route, values in zip(leaf_routes(structure), columns, strict=True)
    ]
    return Plan(structure, tuple(joins), lists)


def presumed_for_buffer(parts: Parts) -> Join:
    if all(value.equal(parts.values[0]) for value in parts.values):
        return Join("same")
    return Join("mean" if parts.before.is_floating_point() else "increment")


def _changing_structure() -> Surprise:
    return Surprise("the structure of the output depends on the rows", _SAME_OUTPUTS, passing=True)


_SAME_OUTPUTS = "Return per-row tensors of one shape, padded if need be, and count or select outside the model."
