"""Describes the arguments of one call, and where they have their rows."""

from typing import Any, Final, Literal, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._integrations.torch_geometric import count_rows, is_graph
from .tree import Branch, Key, KeyPath, Met, TreeSpec, flatten, follow, is_branch, leaf_paths

ITEMS: Final = "items"
Axis: TypeAlias = int | Literal["items"]
"""A `PackedSequence` has its rows on axis 0, and so has a graph or a batch of graphs."""

RowAxes: TypeAlias = tuple[tuple[KeyPath, Axis], ...]
"""Row axes give the key path and axis of each argument that has rows. """

PASS_ROWS = "Pass the batch as tensors, NumPy arrays or lists with one item a row."


ARGS, KWARGS = map(Key, range(2))
"""The keys that lead to the two parts of `Arguments.tree`."""


class Arguments(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parameters: tuple[str, ...] = ()
    """The names of `forward`'s positional parameters."""

    @property
    def tree(self) -> tuple[Any, ...]:
        """The arguments as one nested value."""
        return self.args, self.kwargs

    def name_of(self, part: Key, key: Any) -> str:
        """Return what to call one member of a part of `tree` in a message."""
        return f"argument {self.parameters[key] if part == ARGS and key < len(self.parameters) else key!r}"

    def may_have_one_row(self) -> bool:
        """Tell whether the first tensor has at most one row. Then a larger size may be that of a mask or the like."""
        leaves, _ = flatten((self.args, self.kwargs), _opens_up_to_packs)
        tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor | np.ndarray | PackedSequence))
        return next((sizes[0] < 2 for sizes in map(sizes_of, tensors) if sizes), False)


def is_plain_list(value: object) -> bool:
    return type(value) in (list, tuple)


def _opens_up_to_packs(value: object) -> bool:
    return is_branch(value) and not isinstance(value, PackedSequence)


def sizes_of(value: Any) -> dict[Axis, int]:
    """Return each axis on which a value could have rows, with its size."""
    if isinstance(value, Tensor | np.ndarray):
        return {} if getattr(value, "is_nested", False) else dict(enumerate(value.shape))
    if isinstance(value, PackedSequence):
        return {0: int(value.batch_sizes[0])}
    if is_plain_list(value):
        return {ITEMS: len(value)}
    return {0: rows} if is_graph(value) and (rows := count_rows(value)) is not None else {}


class Batch(NamedTuple):
    """A batch is the flattened arguments of one call, together with the axis on which each leaf has its rows."""

    arguments: Arguments
    rows: int
    tree_spec: TreeSpec
    leaves: list[Any]
    """A `PackedSequence` is a leaf, and so are a list with one item for each row and a graph that is sharded."""
    axes: tuple[Axis | None, ...]
    """The row axis of each leaf, or `None` for one that is replicated."""
    met: Met

    @classmethod
    def along(cls, row_axes: RowAxes, arguments: Arguments) -> "Batch | None":
        """Return the batch that has its rows on `row_axes`, or `None` if those do not fit these arguments."""
        axes: dict[int, Axis] = {}
        counts = set()
        for key_path, axis in row_axes:
            node = follow(arguments.tree, key_path)
            counts.add(sizes_of(node).get(axis))
            axes[id(node)] = axis
        rows = counts.pop()
        if rows is None or counts:
            return None
        met: Met = {}
        leaves, tree_spec = flatten(arguments.tree, lambda it: id(it) not in axes and _opens_up_to_packs(it), met)
        return cls(arguments, rows, tree_spec, leaves, tuple([axes.get(id(leaf)) for leaf in leaves]), met)

    @property
    def containers(self) -> list[Any]:
        """The mutable branches."""
        return [value for _, value in self.met.values() if not isinstance(value, Tensor)]

    def names(self) -> list[str]:
        """Return what to call each leaf in a message."""
        assert isinstance(self.tree_spec, Branch)
        return [
            name
            for part, group in zip(self.tree_spec.child_keys, self.tree_spec.children, strict=True)
            if isinstance(group, Branch)
            for key, child in zip(group.keys, group.children, strict=True)
            for name in leaf_paths(child, self.arguments.name_of(part, key))
        ]
