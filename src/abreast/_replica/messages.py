"""What the caller asks of a replica, and what the replica answers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batch.tree import Structure
from .._links.gradients import Board
from .._links.parameters import Home
from .._mirror.snapshot import Recipe
from .._mirror.tensors import TensorSpec
from .._mirror.watch import Edits
from .._streams import Seeds
from .mixing import Sighting


class Load(NamedTuple):
    """Build a replica."""

    recipe: Recipe
    specs: list[TensorSpec]
    storages: dict[int, Home | bytes]
    weights: list[int]
    board: Board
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
    structure: Structure
    leaves: list[Any]
    """The share of `(args, kwargs)`."""
    differentiable: tuple[int, ...]
    """The leaves that require grad."""
    pooled: bool
    """Whether BatchNorm and losses are to be pooled."""
    random_seeds: Seeds | None
    """Unless it is `None`, restarts the replica's random streams."""


class Forwarded(NamedTuple):
    structure: Structure
    leaves: list[Any]
    differentiable: list[bool]
    writes: Edits
    """What `forward` wrote to the model. The replica has undone it, and gets it back in an `Update` if it counts."""
    drew: tuple[bool, ...]
    """Which random streams were used, if they were seeded."""
    could_pool: bool
    """In a rehearsal: whether BatchNorm or a loss ran."""
    sightings: list[Sighting]
    """In a rehearsal: where rows may have been mixed."""


class Backward(NamedTuple):
    update: Update
    seeds: list[Tensor | None]
    """The gradient for each output that requires grad in any replica."""
    outputs: tuple[int, ...]
    """Which outputs those are."""
    keep_graph: bool
    create_graph: bool
    differentiable: tuple[int, ...]
    """With `create_graph`: the seeds that require grad."""
    slot: int
    """Where on the board the weights' gradients are summed."""


class Backwarded(NamedTuple):
    summed: list[bool]
    """For each trainable weight, whether the board holds a gradient."""
    sparse: dict[int, Tensor]
    """This replica's sparse gradients, which the board cannot hold."""
    inputs: list[Tensor | None]
    differentiable: list[bool]
    """With `create_graph`: whether each weight's gradient, then each input's, requires grad."""
    writes: Edits
