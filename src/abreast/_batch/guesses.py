"""The layouts that some arguments might have, the likeliest first. Only their sizes count, never their names."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.nn.utils.rnn import PackedSequence

from .._errors import CannotSplit
from .arguments import ITEMS, PASS_ROWS, Arguments, Axis, Batch, Layout, sizes_of
from .tree import Route, is_branch, members_of

_SHORT = 4
"""A list this short is more often a group of batches, like `(h, c)`, than a batch."""

_MOST_COUNTS = 8
_MOST_SINGLE_CHANGES = 16


class _Node(NamedTuple):
    route: Route
    sizes: dict[Axis, int]
    likeness: Hashable
    """Nodes that are alike tend to have their rows on the same axis."""
    lateness: int
    """How unlikely its first size is to be the number of rows."""


class Guess(NamedTuple):
    rows: int
    axes: tuple[Axis | None, ...]
    """For each node."""


class Guesses:
    def __init__(self, arguments: Arguments, stated: Mapping[Route, Any], hint: Batch | None) -> None:
        """`hint` has the arguments under a layout that has worked for other calls."""
        self._stated = stated
        self._hinted = dict(hint.layout) if hint else {}
        met: set[int] = set()
        self._nodes = [
            node
            for group, members in enumerate(arguments.value)
            for step, member in members_of(members).items()
            for node in _nodes_in(member, ((True, group), step), met)
        ]
        given = [node for node in self._nodes if stated.get(node.route) is not None]
        counts = [node.sizes[stated[node.route]] for node in given]
        for node, count in zip(given, counts, strict=True):
            if count != counts[0]:
                first, odd = (arguments.name_of(n.route[0][1], n.route[1][1]) for n in (given[0], node))
                raise ValueError(
                    f"By in_dims, {first} has {counts[0]} rows, but {odd} has {count}. Give the axis on which each "
                    "has the batch, or None for what every replica needs whole."
                )
        self._counts = counts[:1] or list(dict.fromkeys([*([hint.rows] if hint else []), *self._likely_counts()]))
        if not self._counts:
            raise CannotSplit("no argument has a batch axis", PASS_ROWS)

    def _likely_counts(self) -> list[int]:
        free = [node for node in self._nodes if node.route not in self._stated and node.route[0] != (True, 2)]
        sizes = [(node.lateness + place, size) for node in free for place, size in enumerate(node.sizes.values())]
        leading = [size for lateness, size in sizes if not lateness]
        if leading and max(leading) < 2:
            return leading[:1]
        ordered = [size for _, size in sorted(sizes, key=lambda pair: pair[0]) if size > 1]
        return list(dict.fromkeys(ordered))[:_MOST_COUNTS]

    def first_ones(self) -> list[Guess]:
        """For each number of rows, every node split that can be: on its first such axis, or else on axis 1."""
        guesses = [self._all_split(rows, preferred) for rows in self._counts for preferred in (None, 1)]
        return list(dict.fromkeys(guesses))

    def one_row(self) -> Guess | None:
        """For a time-first batch of one."""
        is_possible = self._nodes[0].sizes.get(1) == 1 and not self._stated
        return self._all_split(1, preferred=1) if is_possible else None

    def _all_split(self, rows: int, preferred: int | None) -> Guess:
        choices = [self._choices(node, rows) for node in self._nodes]
        return Guess(
            rows, tuple(preferred if preferred and preferred in options else options[0] for options in choices)
        )

    def _choices(self, node: _Node, rows: int) -> list[Axis | None]:
        if node.route in self._stated:
            return [self._stated[node.route]]
        axes = [axis for axis, size in node.sizes.items() if size == rows]
        return [*sorted(axes, key=lambda axis: axis != self._hinted.get(node.route)), None]

    def neighbours(self, guess: Guess) -> Iterator[tuple[int, Guess]]:
        """The guesses that differ from this one in all nodes that are alike (1), or in only one of those (2)."""
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for index in self._outside_items(guess):
            if len(self._choices(self._nodes[index], guess.rows)) > 1:
                groups[self._nodes[index].likeness].append(index)
        singles = [[index] for group in groups.values() if len(group) > 1 for index in group]
        for number, group in enumerate([*groups.values(), *singles[:_MOST_SINGLE_CHANGES]]):
            for choice in self._choices(self._nodes[group[0]], guess.rows):
                axes = tuple(choice if index in group else axis for index, axis in enumerate(guess.axes))
                if any(axis is not None for axis in axes):
                    yield 1 + (number >= len(groups)), Guess(guess.rows, axes)

    def spares_the_bulk(self, guess: Guess) -> bool:
        """Whether it leaves the largest arguments whole, which would split little of the work even if it is exact."""
        sizes = [math.prod(node.sizes.values()) * (guess.rows in node.sizes.values()) for node in self._nodes]
        return all(axis is None for axis, size in zip(guess.axes, sizes, strict=True) if size == max(sizes))

    def layout(self, guess: Guess) -> Layout:
        axes = ((self._nodes[index].route, guess.axes[index]) for index in self._outside_items(guess))
        return tuple((route, axis) for route, axis in axes if axis is not None)

    def _outside_items(self, guess: Guess) -> Iterator[int]:
        closed: Route | None = None
        for index, node in enumerate(self._nodes):  # Each comes right before its members.
            if closed is None or node.route[: len(closed)] != closed:
                closed = node.route if guess.axes[index] == ITEMS else None
                yield index


def _nodes_in(value: Any, route: Route, met: set[int], lateness: int = 0) -> Iterator[_Node]:
    if id(value) in met:
        return
    sizes = sizes_of(value)
    members = members_of(value) if is_branch(value) and not isinstance(value, PackedSequence) else {}
    if sizes or members:
        met.add(id(value))
    is_group = ITEMS in sizes and _is_group(list(members.values()))
    if sizes and sizes != {ITEMS: 0}:
        likeness: Any = type(value), tuple(sizes.values()), getattr(value, "dtype", None)
        yield _Node(route, sizes, likeness, lateness + is_group)
    for step, member in members.items():
        yield from _nodes_in(member, (*route, step), met, lateness + 2 * (ITEMS in sizes and not is_group))


def _is_group(members: list[Any]) -> bool:
    """Whether these look like several batches of one size, or like a few batches and flags."""
    firsts = {next(iter(sizes.values())) for member in members if (sizes := sizes_of(member))}
    return len(members) <= _SHORT and len(firsts) == 1
