"""The results that a `rowwise` function has given in the replicas are joined here into the whole batch's.

What `out_dims` leaves open is presumed from the shapes.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from .._batch.arguments import ITEMS, is_plain_list
from .._batch.dims import AUTO
from .._batch.tree import KeyPath, flatten, is_branch, open_branch, unflatten
from .._program.instructions import Joining
from .._program.rowwise import Returned, ShareReport
from .._sharding.placement import Partition, Placement

Builder = Callable[[Sequence[Tensor]], Any]
"""A function that makes a value of the whole batch, given the joined tensors."""


class Misfit(Exception):
    """The replicas' values cannot be joined in the way that was asked for. An argument gives another cause."""


class Joiner:
    """The planner of one `Join` instruction. Values are given as one for each rank that has rows."""

    def __init__(
        self, reports: Sequence[ShareReport | None], rows: Partition, operands: Sequence[Tensor], axis: int
    ) -> None:
        """`operands` are the user's tensors that the function was given, and `axis` is where the first has its rows."""
        self.joinings: dict[Joining, int] = {}
        self._size, self._ranks = len(reports), [rank for rank, it in enumerate(reports) if it is not None]
        self._shares = [rows.count(rank) for rank in self._ranks]
        self._parts = {id(tensor): (at, part) for it in reports if it for at, (tensor, part) in enumerate(it.parts)}
        self._operands, self._axis = operands, axis

    def plan(
        self, values: Sequence[Any], stated: Mapping[KeyPath, Any], key_path: KeyPath = (), is_state: bool = False
    ) -> Builder:
        """Return how to make one value from the replicas'. `is_state` says that it is stored, and not returned."""
        first, way = values[0], stated.get(key_path, AUTO)
        if all(isinstance(it, Tensor) for it in values):
            if (operand := self._operand_of(values)) is not None and way not in ("sum", "mean"):
                return lambda _: operand
            return self.tensor(values, way, is_state)
        if all(map(_is_number, values)):
            return _constant(self._number(values, way))
        if len({type(it).__qualname__ for it in values}) > 1:
            raise Misfit
        if isinstance(first, np.ndarray):
            return _constant(self._array(values, way))
        if isinstance(first, PackedSequence):
            return self._packed(values)
        if is_plain_list(first) and (way == ITEMS or (way == AUTO and self._is_per_row(values))):
            return self._items(values)
        if not is_branch(first):
            if any(it != first for it in values):
                raise Misfit
            return _constant(first)
        members, branches = zip(*map(open_branch, values), strict=True)
        if any(it[1:] != branches[0][1:] for it in branches):
            raise Misfit
        columns = zip(branches[0].child_keys, *members, strict=True)
        builders = [self.plan(column, stated, (*key_path, key), is_state) for key, *column in columns]
        return lambda tensors: unflatten([build(tensors) for build in builders], branches[0])

    def _operand_of(self, values: Sequence[Tensor]) -> Tensor | None:
        (position, *others) = {self._parts[id(it)][1].operand for it in values}
        return None if others or position is None else self._operands[position]

    def tensor(self, values: Sequence[Tensor], way: Any, is_state: bool = False) -> Builder:
        parts = [self._parts[id(it)][1] for it in values]
        if way == AUTO:
            is_inexact = parts[0].dtype.is_floating_point or parts[0].dtype.is_complex
            way = self._guess([it.shape for it in parts], _are_same(parts), is_inexact, is_state)
        dtype, shape, placement, weights = parts[0].dtype, parts[0].shape, None, [1.0] * len(parts)
        shapes = {it.shape for it in parts}
        if isinstance(way, int):
            if any(len(it) <= way for it in shapes):
                raise Misfit
            placement = Placement(
                way, Partition.of_runs(zip(self._ranks, (it.shape[way] for it in parts), strict=True))
            )
            shapes = {(*it[:way], placement.partition.size, *it[way + 1 :]) for it in shapes}
        elif way == "mean":
            dtype = torch.result_type(torch.empty(1, dtype=dtype, device="meta"), 0.5)
            weights = [it / sum(self._shares) for it in self._shares]
        elif way is None:
            weights = [1.0] + [0.0] * (len(parts) - 1)
        if way == ITEMS or len(shapes) > 1 or len({it.dtype for it in parts}) > 1:
            raise Misfit
        (shape,) = shapes
        return self._joined(dict(zip(self._ranks, values, strict=True)), dtype, shape, placement, weights)

    def first(self, value: Tensor) -> Builder:
        """Return how to get one tensor of the first replica that has rows."""
        weights = [1.0] + [0.0] * (len(self._ranks) - 1)
        return self._joined({self._ranks[0]: value}, value.dtype, tuple(value.shape), None, weights)

    def _joined(
        self,
        values: dict[int, Tensor],
        dtype: torch.dtype,
        shape: tuple[int, ...],
        placement: Placement | None,
        weights: Sequence[float] = (),
    ) -> Builder:
        known = [self._parts[id(it)] for it in values.values()]
        positions = tuple([self._parts[id(values[rank])][0] if rank in values else None for rank in range(self._size)])
        all_weights = (*[0.0] * self._ranks[0], *weights)
        joining = Joining(
            positions,
            dtype,
            shape,
            any(it.requires_grad for _, it in known),
            placement,
            all_weights,
            known[0][1].is_on_host,
            known[-1][1].strides,
        )
        index = self.joinings.setdefault(joining._replace(upstream=known[0][1].upstream), len(self.joinings))
        return lambda tensors: tensors[index]

    def _guess(self, shapes: Sequence[Sequence[int]], are_same: bool, is_inexact: bool, is_state: bool = False) -> Any:
        """Rows are on the first axis that fits. What differs otherwise is a mean if it is inexact, and else a count."""
        for axis in sorted(range(len(shapes[0])), key=lambda it: it != self._axis):
            if [tuple(it[axis : axis + 1]) for it in shapes] == [(share,) for share in self._shares]:
                return axis
        if are_same:
            return None
        if shapes[0] and not (is_state and len({*map(tuple, shapes)}) == 1):
            return 0
        return "mean" if is_inexact else "sum"

    def _number(self, values: Sequence[Any], way: Any) -> Any:
        are_same = all(it == values[0] or (it != it and values[0] != values[0]) for it in values)
        if way == AUTO:
            is_inexact = isinstance(values[0], float | np.floating)
            way = "sum" if [*values] == self._shares else self._guess([()], are_same, is_inexact)
        if way in ("mean", "sum"):
            return self._combined(values, way)
        if way is not None:
            raise Misfit
        return values[0]

    def _array(self, values: Sequence[Any], way: Any) -> Any:
        if way == AUTO:
            are_same = all(np.array_equal(it, values[0]) for it in values)
            way = self._guess([it.shape for it in values], are_same, values[0].dtype.kind in "fc")
        try:
            if isinstance(way, int):
                return np.concatenate(values, way)
            return values[0] if way is None else self._combined(values, way)
        except ValueError:
            raise Misfit from None

    def _combined(self, values: Sequence[Any], way: str) -> Any:
        if way == "sum":
            return sum(values)
        return sum(it * share for it, share in zip(values, self._shares, strict=True)) / sum(self._shares)

    def _packed(self, packs: Sequence[PackedSequence]) -> Builder:
        """Chain the replicas' fields, and then put the steps in the order in which the whole batch is packed."""
        fields = [self.tensor(column, 0) for column in list(zip(*packs, strict=True))[:3] if column[0] is not None]

        def build(tensors: Sequence[Tensor]) -> PackedSequence:
            data, *indices = (field(tensors) for field in fields)
            chained = [torch.tensor(it.tolist(), device="cpu") for it in indices]
            columns = [torch.arange(len(data), device="cpu"), *chained]
            shares = [
                column.split([len(it[at]) for it in map(tuple[Any, ...], packs)]) for at, column in enumerate(columns)
            ]
            rows = [row for share in zip(*shares, strict=True) for row in unpack_sequence(PackedSequence(*share))]
            whole = pack_sequence(rows, enforce_sorted=packs[0].sorted_indices is None).to(data.device)
            return whole._replace(data=data[whole.data])

        return build

    def _is_per_row(self, lists: Sequence[Any]) -> bool:
        lengths = list(map(len, lists))
        holds_batches = any(tuple(getattr(item, "shape", ())[:1]) == (self._shares[0],) for item in lists[0])
        return len(set(lengths)) > 1 or (lengths == self._shares and type(lists[0]) is list and not holds_batches)

    def _items(self, lists: Sequence[Any]) -> Builder:
        """Chain the replicas' lists. Each tensor in them stays with its replica."""
        flat = [flatten(it) for it in lists]
        builders = [
            [self._owned(leaf, rank) for leaf in leaves] for rank, (leaves, _) in zip(self._ranks, flat, strict=True)
        ]

        def build(tensors: Sequence[Tensor]) -> Any:
            own = [
                unflatten([it(tensors) for it in leaves], spec)
                for leaves, (_, spec) in zip(builders, flat, strict=True)
            ]
            return type(lists[0])(chain.from_iterable(own))

        return build

    def _owned(self, leaf: Any, rank: int) -> Builder:
        if not isinstance(leaf, Tensor):
            return _constant(leaf)
        if (operand := self._operand_of([leaf])) is not None and operand.shape == leaf.shape:
            return _constant(operand)
        return self._joined({rank: leaf}, leaf.dtype, tuple(leaf.shape), Placement.on(rank))


def _constant(value: Any) -> Builder:
    return lambda _: value


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def _are_same(parts: Sequence[Returned]) -> bool:
    return parts[0].checksum is not None and len({(it.shape, it.checksum) for it in parts}) == 1
