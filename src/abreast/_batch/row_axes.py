"""Guesses on which axis each argument has the batch's rows. Only sizes count, never names.

In a tracked call, a wrong guess costs time and never correctness.
"""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .._errors import CannotSplit
from .._integrations.torch_geometric import is_graph, is_graph_batch
from .._system.caches import BoundedCache
from .arguments import ITEMS, PASS_ROWS, Arguments, Axis, Batch, sizes_of
from .dims import Dims, stated_axes
from .library_batches import is_library_batch
from .tree import SCALARS, KeyPath, Met, flatten, is_branch, members_of

_SHORT = 4
"""A list this short is more often a group of batches, like `(h, c)`, than a batch."""

_MOST_LEARNED = 64
_MOST_REMEMBERED_BYTES = 1 << 20
_SHAPELESS = frozenset([type(None), bool, int, float, str])
_NONE = Arguments((), {})


class _Node(NamedTuple):
    """A node is a tensor, an array, a graph or a list among the arguments, and so a candidate for having rows."""

    key_path: KeyPath
    sizes: dict[Axis, int]
    is_tensor: bool
    common_size: int | None
    """For a list, this is the first size of its members, if they all have the same."""
    penalty: int
    """The higher this is, the less likely the node's first size is to be the number of rows."""


class Guess(NamedTuple):
    """A guess holds the batch as it is to be sharded, and what is needed to correct the choice of axis later."""

    batch: Batch
    kind: Hashable
    """A key that tells these arguments from others that are nested in another way."""
    alternatives: dict[int, tuple[KeyPath, int]]
    """The other axes on which the rows could be, by size. It is empty once the axis is stated or learned."""


class RowAxisGuesser:
    """The guesser finds the rows of each call, and remembers the axes that the model's layers have shown it to use."""

    def __init__(self, in_dims: Dims, is_tracked: bool) -> None:
        self._in_dims = in_dims
        self._is_tracked = is_tracked
        self._learned: dict[Hashable, tuple[KeyPath, int]] = {}
        self._recent = BoundedCache[Hashable, Guess](_MOST_REMEMBERED_BYTES)
        """Guesses by the nesting and the shapes of their arguments, without those arguments."""

    def guess(self, arguments: Arguments) -> Guess:
        """Choose the row axes: by `in_dims`, else by what `learn` was told, else by the arguments' sizes."""
        try:
            leaves, tree_spec = flatten(arguments.tree, met=(met := Met()))
        except (RecursionError, NotImplementedError):  # An object that cannot be walked gives no clue.
            args = tuple([it if isinstance(it, Tensor) else None for it in arguments.args])
            kwargs = {name: it for name, it in arguments.kwargs.items() if isinstance(it, Tensor)}
            return self.guess(arguments._replace(args=args, kwargs=kwargs))
        if not all((not leaf.is_nested if type(leaf) is Tensor else type(leaf) in _SHAPELESS) for leaf in leaves):
            return self._guess_anew(arguments)
        key = tree_spec, *[getattr(leaf, "shape", None) for leaf in leaves]
        if (known := self._recent.get(key)) is not None:
            batch = known.batch._replace(arguments=arguments, tree_spec=tree_spec, leaves=leaves, met=met)
            return known._replace(batch=batch)
        guess = self._guess_anew(arguments)
        # The rows of other libraries' batches, of lists and of packed sequences do not follow from shapes alone.
        if guess.batch.tree_spec == tree_spec and not any(map(is_library_batch, guess.batch.containers)):
            bare = guess._replace(batch=guess.batch._replace(arguments=_NONE, leaves=[], met={}))
            self._recent.put(key, bare, 2048 + 256 * len(leaves))
        return guess

    def _guess_anew(self, arguments: Arguments) -> Guess:
        stated, met = stated_axes(self._in_dims, arguments), set[int]()
        nodes = [
            node
            for group, members in members_of(arguments.tree).items()
            for step, member in members_of(members).items()
            for node in _nodes_in(member, (group, step), met)
        ]
        kind = tuple([(node.key_path, len(node.sizes)) for node in nodes if len(node.key_path) == 2])
        rows, preferred = _stated_rows(nodes, stated, arguments), None
        is_settled = rows is not None or kind in self._learned
        if rows is None and kind in self._learned:
            key_path, preferred = self._learned[kind]
            rows = next((node.sizes.get(preferred) for node in nodes if node.key_path == key_path), None)
        if rows is None:
            rows = _likeliest_rows([node for node in nodes if node.key_path not in stated])

        sharded = list(self._sharded(nodes, stated, rows, preferred))
        batch = Batch.along(tuple([(node.key_path, axis) for node, axis in sharded]), arguments)
        assert batch is not None
        return Guess(batch, kind, {} if is_settled else _alternatives(sharded))

    def learn(self, guess: Guess, size: int) -> None:
        """From now on, shard such arguments on the alternative axis that has `size` indices in this call."""
        if len(self._learned) == _MOST_LEARNED:
            self._learned.clear()
        self._recent.clear()
        self._learned[guess.kind] = guess.alternatives[size]

    def alternative(self, guess: Guess, size: int) -> Batch:
        """Return a call's batch as it would be after `learn`."""
        taught = RowAxisGuesser(self._in_dims, self._is_tracked)
        taught.learn(guess, size)
        return taught.guess(guess.batch.arguments).batch

    def _sharded(
        self, nodes: list[_Node], stated: Mapping[KeyPath, Any], rows: int, preferred: int | None
    ) -> Iterator[tuple[_Node, Axis]]:
        closed: KeyPath | None = None
        for node in nodes:  # Each comes right before its members.
            if closed is not None and node.key_path[: len(closed)] == closed:
                continue
            fitting = [axis for axis, size in node.sizes.items() if size == rows]
            if self._is_tracked and node.common_size == rows:  # Its members can be sharded themselves.
                fitting = []
            axis = stated.get(node.key_path, preferred if preferred in fitting else next(iter(fitting), None))
            closed = node.key_path if axis == ITEMS else None
            if axis is not None:
                yield node, axis


def _stated_rows(nodes: list[_Node], stated: Mapping[KeyPath, Any], arguments: Arguments) -> int | None:
    given = [node for node in nodes if stated.get(node.key_path) is not None]
    counts = [node.sizes[stated[node.key_path]] for node in given]
    for node, count in zip(given, counts, strict=True):
        if count != counts[0]:
            first, odd = (arguments.name_of(n.key_path[0], n.key_path[1].name) for n in (given[0], node))
            raise ValueError(
                f"By in_dims, {first} has {counts[0]} rows, but {odd} has {count}. Give the axis on which each "
                "has the batch, or None for what every replica needs whole."
            )
    return counts[0] if counts else None


def _likeliest_rows(nodes: list[_Node]) -> int:
    sizes = [
        (node.penalty + position, size, node) for node in nodes for position, size in enumerate(node.sizes.values())
    ]
    leading = [(size, node) for penalty, size, node in sizes if not penalty]
    # After an argument with one row, a square one is more likely to be a mask than to be the batch.
    if (
        leading
        and all(size < 2 or [*node.sizes.values()] == [size, size] for size, node in leading)
        and leading[0][0] < 2
    ):
        return leading[0][0]
    for _, size, _ in sorted(sizes, key=lambda it: it[0]):
        if size > 1:
            return size
    raise CannotSplit("no argument has a batch axis", PASS_ROWS)


def _alternatives(sharded: list[tuple[_Node, Axis]]) -> dict[int, tuple[KeyPath, int]]:
    """Return the other leading axes of the largest tensor that is sharded. Its last axis is taken for features."""
    tensors = [(node, axis) for node, axis in sharded if node.is_tensor]
    if not tensors:
        return {}
    node, taken = max(tensors, key=lambda pair: math.prod(pair[0].sizes.values()))
    axes = [axis for axis in range(max(len(node.sizes) - 1, 2)) if axis != taken and axis in node.sizes]
    return {node.sizes[axis]: (node.key_path, axis) for axis in reversed(axes)}


def _nodes_in(value: Any, key_path: KeyPath, met: set[int], penalty: int = 0) -> Iterator[_Node]:
    if id(value) in met:
        return
    sizes = sizes_of(value)
    members = members_of(value) if is_branch(value) and 0 not in sizes else {}
    if sizes or members:
        met.add(id(value))
    count, members = len(members), {step: it for step, it in members.items() if type(it) not in SCALARS}
    firsts = {next(iter(own.values())) for member in members.values() if (own := sizes_of(member))}
    common_size = firsts.pop() if ITEMS in sizes and len(firsts) == 1 and not _are_samples(value) else None
    is_group = common_size is not None and count <= _SHORT
    if sizes and sizes != {ITEMS: 0}:
        yield _Node(key_path, sizes, isinstance(value, Tensor), common_size, penalty + is_group)
    for step, member in members.items():
        yield from _nodes_in(member, (*key_path, step), met, penalty + 2 * (ITEMS in sizes and not is_group))


def _are_samples(items: Any) -> bool:
    """Tell whether these are graphs or images, whose nodes or channels would pass for the rows of several batches."""
    if all(is_graph(item) and not is_graph_batch(item) for item in items):
        return True
    return type(items) is list and all(len(sizes := sizes_of(item)) == 3 and sizes[0] in (1, 3) for item in items)
