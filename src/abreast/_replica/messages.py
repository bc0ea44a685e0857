"""What the caller asks of a replica, and what the replica answers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batch.arguments import Share
from .._batch.tree import Branch, Structure, leaf_paths
from .._links.arenas import Lodging
from .._links.parameters import Home
from .._links.sums import Contribution, SumRecipe
from .._mirror.snapshot import Recipe
from .._mirror.tensors import TensorSpec
from .._mirror.watch import Edits
from .._streams import Seeds
from .slots import Slot, Withheld
from .stage import Notes


class Copied(NamedTuple):
    """A storage of which each replica has its own."""

    contents: bytes
    is_with_weights: bool
    """Whether it belongs on the replica's device, and not on the CPU."""


class Load(NamedTuple):
    """Build a replica."""

    recipe: Recipe
    specs: list[TensorSpec]
    storages: dict[int, Home | Lodging | Copied]
    weights: list[int]
    summing: SumRecipe
    rehearsal: torch.dtype | None
    """For a throwaway replica, the least precision at which it computes."""


class Update(NamedTuple):
    """What has happened to the model since this replica last heard."""

    edits: Edits
    edited_tensors: set[int]


class Forward(NamedTuple):
    update: Update
    trainable: tuple[bool, ...]
    """For each of the model's weights, whether it requires grad."""
    share: Share
    slots: dict[str, Slot]
    """Where `forward` is known to store values, by name."""
    withheld: dict[str, Withheld]
    """The values of those slots that the share has none for."""
    traces_inputs: bool
    exempt: frozenset[str] | None
    """Unless it is `None`, BatchNorm, losses and padding are pooled, but for the calls on these lines."""
    random_seeds: Seeds | None
    """Unless it is `None`, restarts the replica's random streams."""


class Forwarded(NamedTuple):
    structure: Structure
    """Of the result: the output, what the slots hold now, and what was set in each mapping among the arguments.
    It refers to the share's containers as met already."""
    leaves: list[Any]
    differentiable: list[bool]
    contents: dict[int, bytes]
    """The buffers that `forward` edited. The replica has undone that, and gets it back in an `Update` if it counts."""
    drew: tuple[bool, ...]
    """Which random streams were used, if they were seeded."""
    reached: list[bool]
    """With `traces_inputs`: which inputs the graph leads to."""
    notes: Notes | None
    """In a rehearsal."""


def result_names(structure: Structure) -> list[str]:
    """What to call each leaf of a result."""
    assert isinstance(structure, Branch)
    output, slots, edits = structure.children
    assert isinstance(slots, Branch)
    assert isinstance(edits, Branch)
    named = [("output", output), *zip(slots.keys, slots.children, strict=True)]
    named += [("the argument's entry ", mapping) for mapping in edits.children]
    return [path for name, part in named for path in leaf_paths(part, name)]


class Backward(NamedTuple):
    update: Update
    seeds: list[Tensor | None]
    """The gradient for each output that requires grad in any replica."""
    outputs: tuple[int | None, ...]
    """Which of this replica's leaves each of those is, if it has a part in it."""
    keep_graph: bool
    create_graph: bool
    differentiable: tuple[int | None, ...]
    """With `create_graph`: the seeds that require grad, with `None` for those that this replica has no part in."""
    slot: int
    """Where the weights' gradients are summed."""


class Backwarded(NamedTuple):
    weights: Contribution
    inputs: list[Tensor | None]
    differentiable: list[bool]
    """With `create_graph`: whether each weight's gradient, then each input's, requires grad."""
    writes: Edits
