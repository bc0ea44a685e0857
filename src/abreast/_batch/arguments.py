"""This module describes the arguments of one call, and how they are scattered into shares."""

from collections.abc import Sequence
from typing import Any, Final, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._errors import CannotSplit
from .._integrations.torch_geometric import count_rows, is_graph
from . import packed
from .leaves import describe, is_portable
from .library_batches import cannot_scatter, refuse_untracked
from .placements import IndexedShard, Partial, Shard, Sharding, TensorPlacement, spans
from .tree import Branch, Key, KeyPath, Met, TreeSpec, flatten, follow, is_branch, unflatten, walk

ITEMS: Final = "items"
Axis: TypeAlias = int | Literal["items"]
"""A `PackedSequence` has its rows on axis 0, and so has a graph or a batch of graphs."""

RowAxes: TypeAlias = tuple[tuple[KeyPath, Axis], ...]
"""Row axes give the key path and axis of each argument that has rows. Every replica gets the others whole."""

PASS_ROWS = "Pass the batch as dense tensors on the model's device, NumPy arrays or lists with one item a row."


ARGS, KWARGS, STATE = map(Key, range(3))
"""These keys lead to the three parts of `Arguments.tree`."""


class Arguments(NamedTuple):
    """The arguments of one call include the state that the model carries from call to call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: dict[str, Any]
    """The values of the model's slots, by name."""
    parameters: tuple[str, ...] = ()
    """The names of `forward`'s positional parameters."""

    @property
    def tree(self) -> tuple[Any, ...]:
        """Return all that is sent to the replicas, as one nested value."""
        return self.args, self.kwargs, self.state

    def name_of(self, part: Key, key: Any) -> str:
        """Return what to call one member of a part of `tree` in a message."""
        if part == STATE:
            return str(key)
        return f"argument {self.parameters[key] if part == ARGS and key < len(self.parameters) else key!r}"

    def paths(self, tree_spec: TreeSpec) -> list[tuple[str, Branch | None]]:
        """Return each branch and leaf within the arguments, with what to call it in a message."""
        assert isinstance(tree_spec, Branch)
        return [
            node
            for part, group in zip(tree_spec.child_keys, tree_spec.children, strict=True)
            if isinstance(group, Branch)
            for key, child in zip(group.keys, group.children, strict=True)
            for node in walk(child, self.name_of(part, key))
        ]

    def refuse_unusual_leaves(self, device: torch.device) -> None:
        """Raise `CannotSplit` if a leaf cannot be sent to the replicas of a model on `device`."""
        leaves, tree_spec = flatten(self.tree)
        for index, leaf in enumerate(leaves):
            if not is_portable(leaf, device):
                name = [name for name, branch in self.paths(tree_spec) if branch is None][index]
                raise CannotSplit(f"{name} is {describe(leaf)}", PASS_ROWS)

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
        return {0: packed.rows_in(value)}
    if is_plain_list(value):
        return {ITEMS: len(value)}
    return {0: rows} if is_graph(value) and (rows := count_rows(value)) is not None else {}


class ReplicaArguments(NamedTuple):
    """These are the arguments that one replica gets, in flattened form."""

    tree_spec: TreeSpec
    leaves: list[Any]
    inputs: tuple[int | None, ...]
    """For each of the batch's inputs, the index of the leaf that is this share's part of it, if it has any."""
    containers: tuple[int, ...]
    """For each of the batch's containers, the number by which `tree_spec` refers to it."""
    on_host: tuple[int, ...] = ()
    """The leaves that must be on the CPU even if the transport has brought them to a GPU."""
    sharded: tuple[tuple[int, Sharding], ...] = ()
    """In a tracked call: the leaves that are local tensors of sharded ones."""


class ScatteredArguments(NamedTuple):
    """The arguments of one call have been scattered into shares, and are ready to be sent to the replicas."""

    arguments: Arguments
    rows: tuple[int, ...]
    """The number of rows that each replica gets."""
    shares: list[ReplicaArguments]
    inputs: list[Tensor]
    """The tensors that require grad."""
    placements: list[TensorPlacement]
    """The placement of each of `inputs`."""
    containers: list[Any]
    """The mutable branches, of which every replica has a copy."""


class Batch(NamedTuple):
    """A batch is the flattened arguments of one call, together with the axis on which each leaf has its rows."""

    arguments: Arguments
    row_axes: RowAxes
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
        return cls(arguments, row_axes, rows, tree_spec, leaves, tuple([axes.get(id(leaf)) for leaf in leaves]), met)

    @property
    def containers(self) -> list[Any]:
        """Return the mutable branches, of which every replica has a copy."""
        return [value for _, value in self.met.values() if not isinstance(value, Tensor)]

    def inputs(self) -> list[tuple[int, Tensor]]:
        """Return the tensors that require grad, each with the index of the leaf that is it, or holds it."""
        return [
            (index, tensor)
            for index, leaf in enumerate(self.leaves)
            for tensor in (flatten(leaf)[0] if is_branch(leaf) else (leaf,))
            if isinstance(tensor, Tensor) and tensor.requires_grad
        ]

    def names(self) -> list[str]:
        """Return what to call each leaf in a message."""
        return [name for name, branch in self.arguments.paths(self.tree_spec) if branch is None]

    def scatter_untracked(self, shares: tuple[int, ...]) -> ScatteredArguments:
        """Give each replica plain views of its rows, without a graph. This is how `verify=False` scatters."""
        for container in self.containers if len(shares) > 1 else ():
            refuse_untracked(container)
        pairs = [_scatter_leaf(leaf, axis, shares) for leaf, axis in zip(self.leaves, self.axes, strict=True)]
        inputs = self.inputs()
        rows = [[pieces[rank] for pieces, _ in pairs] for rank in range(len(shares))]
        if any(map(is_branch, self.leaves)):
            scattered = [self._opened(pieces, inputs) for pieces in rows]
        else:
            indices = tuple([index for index, _ in inputs])
            numbers = tuple([number for number, value in self.met.values() if not isinstance(value, Tensor)])
            scattered = [ReplicaArguments(self.tree_spec, pieces, indices, numbers) for pieces in rows]
        placements = [pairs[index][1] for index, _ in inputs]
        return ScatteredArguments(
            self.arguments, shares, scattered, [tensor for _, tensor in inputs], placements, self.containers
        )

    def _opened(self, pieces: list[Any], inputs: list[tuple[int, Tensor]]) -> ReplicaArguments:
        """Flatten one share with its lists and packed sequences as branches, which gives it a tree spec of its own."""
        built: list[Any] = []
        met: Met = {}
        leaves, tree_spec = flatten(unflatten(pieces, self.tree_spec, built), met=met)
        positions = {id(leaf): position for position, leaf in enumerate(leaves)}
        found: list[int | None] = []
        for index, tensor in inputs:
            piece = pieces[index]
            own = piece.data if isinstance(piece, PackedSequence) else tensor if is_branch(piece) else piece
            # A tensor that is in two lists is one leaf here, and its gradient must count once.
            found.append(positions.pop(id(own), None))
        numbers = tuple([met[id(value)][0] for value in built if not isinstance(value, Tensor)])
        packs = [
            it for piece in pieces for it in flatten(piece, _opens_up_to_packs)[0] if isinstance(it, PackedSequence)
        ]
        on_host = tuple([positions[id(pack.batch_sizes)] for pack in packs])
        detached = [x.detach() if isinstance(x, Tensor) else x for x in leaves]
        return ReplicaArguments(tree_spec, detached, tuple(found), numbers, on_host)


def _scatter_leaf(leaf: Any, axis: Axis | None, shares: tuple[int, ...]) -> tuple[Sequence[Any], TensorPlacement]:
    placement: TensorPlacement = Partial.sum(shares)
    if isinstance(leaf, Tensor):
        placement = Shard(axis, shares) if isinstance(axis, int) else placement
        return placement.scatter(leaf.detach()), placement
    if axis is None:
        return [leaf] * len(shares), placement
    if is_graph(leaf):
        if len(shares) > 1:
            raise cannot_scatter(leaf)
        return [leaf], placement
    if isinstance(leaf, PackedSequence):
        pieces, indices = zip(*(packed.take(leaf, span) for span in spans(shares)), strict=True)
        return pieces, IndexedShard(0, indices)
    if isinstance(axis, int):
        return np.split(leaf, np.cumsum(shares[:-1], dtype=int), axis), placement
    # A tensor in a list reaches only its row's replica. The others' gradients are missing, so the sum is that one's.
    return [leaf[span.start : span.stop] for span in spans(shares)], placement
