"""The arguments of one call, and how they divide into shares."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._errors import CannotSplit
from .leaves import describe, is_portable
from .seams import Blend, Cut, Seam
from .tree import Branch, Structure, flatten, walk

_PASS_TENSORS = "Pass the batch as dense CPU tensors with the rows on axis 0, in any nesting of containers."


class Batch(NamedTuple):
    structure: Structure
    leaves: list[Any]
    """Of `(args, kwargs)`."""
    rows: int
    axes: tuple[int | None, ...]
    """Each leaf's batch axis, or `None` if every replica gets all of it."""
    may_have_one_row: bool
    """Whether the first tensor has at most one row. Then `rows` may be the size of something else, like a mask."""

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Batch":
        """A guess, for the rehearsal to test: the rows are the first axis of the first tensor that has several."""
        leaves, structure = flatten((args, kwargs))
        sizes = [
            len(leaf) if isinstance(leaf, Tensor) and leaf.ndim and not leaf.is_nested else None for leaf in leaves
        ]
        known = [size for size in sizes if size is not None]
        if not known:
            raise CannotSplit("no argument is a tensor with a batch axis", _PASS_TENSORS)
        rows = next((size for size in known if size != 1), 1)
        return cls(structure, leaves, rows, tuple([0 if size == rows else None for size in sizes]), known[0] < 2)

    @property
    def differentiable(self) -> tuple[int, ...]:
        return tuple([i for i, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor) and leaf.requires_grad])

    def seam(self, index: int, shares: tuple[int, ...]) -> Seam:
        axis = self.axes[index]
        return Blend.sum(shares) if axis is None else Cut(axis, shares)

    def split(self, shares: tuple[int, ...]) -> list[list[Any]]:
        """Each replica's leaves. They are views, without a graph."""
        columns = [
            self.seam(index, shares).spread(leaf.detach()) if isinstance(leaf, Tensor) else [leaf] * len(shares)
            for index, leaf in enumerate(self.leaves)
        ]
        return list(map(list, zip(*columns, strict=True)))

    def select(self, rows: Sequence[int]) -> "Batch":
        """A batch of some of the rows, which may repeat, cut off from the user's graph."""
        leaves = list(self.leaves)
        for index, (leaf, axis) in enumerate(zip(self.leaves, self.axes, strict=True)):
            if isinstance(leaf, Tensor):
                picked = leaf.detach() if axis is None else leaf.detach()[(slice(None),) * axis + (list(rows),)]
                leaves[index] = picked.clone().requires_grad_(leaf.requires_grad)
        return self._replace(leaves=leaves, rows=len(rows))

    def odd_row(self, index: int) -> int | None:
        """A row of a split leaf that differs from its first, if any does."""
        rows = self.leaves[index].detach().movedim(self.axes[index], 0)
        odd = (rows != rows[:1]).reshape(self.rows, rows[0].numel()).any(1).nonzero()
        return int(odd[-1]) if len(odd) else None

    def names(self) -> list[str]:
        """What to call each leaf."""
        return [name for name, branch in self._nodes() if branch is None]

    def refuse_per_row_containers(self) -> None:
        """These would reach every replica whole, and a rehearsal on their first few items might not notice."""
        axes = iter(self.axes)
        unsplit = {name for name, branch in self._nodes() if branch is None and next(axes) is None}
        for name, branch in self._nodes():
            if branch is not None and issubclass(branch.cls, PackedSequence):
                raise CannotSplit(f"{name} is a PackedSequence", "Pass padded rows and lengths, and pack in forward().")
            if branch is not None and issubclass(branch.cls, list | tuple) and len(branch.keys) == self.rows:
                inside = [leaf for leaf, child in walk(branch, name) if child is None]
                if unsplit.issuperset(inside):
                    raise CannotSplit(f"{name} seems to be a list with one item for each row", _PASS_TENSORS)

    def _nodes(self) -> list[tuple[str, Branch | None]]:
        assert isinstance(self.structure, Branch)
        return [
            node
            for group in self.structure.children
            if isinstance(group, Branch)
            for key, child in zip(group.keys, group.children, strict=True)
            for node in walk(child, f"argument {key!r}")
        ]

    def refuse_unusual_leaves(self) -> None:
        for index, leaf in enumerate(self.leaves):
            if not is_portable(leaf):
                raise CannotSplit(f"{self.names()[index]} is {describe(leaf)}", _PASS_TENSORS)
