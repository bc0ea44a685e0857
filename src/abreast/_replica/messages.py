"""What the caller asks of a replica, and what the replica answers."""

from typing import Any, NamedTuple

from torch import Tensor

from .._batch.arguments import ReplicaArguments
from .._batch.placements import Sharding
from .._batch.tree import Branch, TreeSpec, leaf_paths
from .._model.snapshot import PickledModel
from .._model.tensors import TensorSpec
from .._model.watch import Edits
from .._sharding.work import WorkReport
from .._torch.compilers import Compiler
from .._torch.rng import RngState, Seeds
from .._transport.distributed.parameters import Lodging
from .._transport.interface import Contribution, SumRecipe
from .._transport.shared_memory.parameters import Home
from .slots import Slot, Withheld


class Copied(NamedTuple):
    """A storage of which each replica has its own."""

    contents: bytes
    is_with_weights: bool
    """Whether it belongs on the replica's device, and not on the CPU."""


class Load(NamedTuple):
    """Build a replica."""

    recipe: PickledModel
    specs: list[TensorSpec]
    storages: dict[int, Home | Lodging | Copied]
    own_tensors: list[int]
    """The tensors that the model holds, and that are not reached only through a global."""
    weights: list[int]
    summing: SumRecipe


class Update(NamedTuple):
    """What has happened to the model since this replica last heard."""

    edits: Edits
    edited_tensors: set[int]


class Tracking(NamedTuple):
    """How a forward pass is tracked."""

    rows: tuple[int, ...]
    """How many each replica has."""
    other_batch_sizes: tuple[int, ...]
    own_dropout: bool
    imported: dict[tuple[str, str], str] | None
    """On a cluster: what the caller has in the globals and class attributes that the replicas import for themselves."""


class EntryPoint(NamedTuple):
    """The way in which the user has called the model."""

    method: str
    compiler: Compiler | None


class Forward(NamedTuple):
    entry: EntryPoint
    update: Update
    trainable: tuple[bool, ...]
    """For each of the model's weights, whether it requires grad."""
    share: ReplicaArguments
    slots: dict[str, Slot]
    """Where `forward` is known to store values, by name."""
    withheld: dict[str, Withheld]
    """The values of those slots that the share has none for."""
    traces_inputs: bool
    tracking: Tracking | None
    random: RngState | Seeds | None
    """What the replica's random generators start from, unless they are the caller's own."""


class Forwarded(NamedTuple):
    tree_spec: TreeSpec
    """Of the result: the output, what the slots hold now, and what was set in each mapping among the arguments.
    It refers to the share's containers as met already."""
    leaves: list[Any]
    """Those of the result, and then the survivors: the tensors that `forward` has left outside the model."""
    differentiable: list[bool]
    edits: Edits
    """Of buffers and generators. The replica has undone them, and gets them back in an `Update` if they count."""
    reached: list[bool]
    """With `traces_inputs`: which inputs the graph leads to."""
    returned: dict[int, int]
    """In a tracked pass: the leaves that are arguments, each with its index among the arguments' leaves."""
    retained: list[int]
    """The leaves whose gradient `forward` has asked to keep in `.grad`."""
    hooked: list[int]
    dependencies: dict[int, frozenset[int]]
    """For a leaf, the others that it was computed from."""
    drew: tuple[bool, ...] = ()
    """Which random generators were used, if they were given seeds."""
    random: RngState | None = None
    """From replica 0: where its random generators have got to, if they were given states."""
    tracked: "Tracked | None" = None


class Tracked(NamedTuple):
    """What only replica 0 reports of a tracked pass, since it is the same in all."""

    shardings: dict[int, Sharding]
    """For the leaves that are sharded."""
    survivors: int
    report: WorkReport
    has_backward_code: bool


def result_names(tree_spec: TreeSpec) -> list[str]:
    """What to call each leaf of a result."""
    assert isinstance(tree_spec, Branch)
    output, slots, edits = tree_spec.children
    assert isinstance(slots, Branch)
    assert isinstance(edits, Branch)
    named = [("output", output), *zip(slots.keys, slots.children, strict=True)]
    named += [("the argument's entry ", mapping) for mapping in edits.children]
    return [path for name, part in named for path in leaf_paths(part, name)]


class Backward(NamedTuple):
    update: Update
    seeds: list[Tensor | None]
    """Gradients for some of the outputs."""
    outputs: tuple[int | None, ...]
    """Which of this replica's leaves each of those is, if it has a part in it."""
    first_total: int
    """From this position on, a seed replaces its output's gradient."""
    wanted: tuple[int | None, ...]
    """If this holds a leaf, that one's total gradient is all that the pass is for."""
    before_hooks: bool
    stops: tuple[int, ...]
    """The earlier roots at which the pass stops."""
    keep_graph: bool
    create_graph: bool
    differentiable: tuple[int | None, ...]
    """With `create_graph`: the seeds that require grad, with `None` for those that this replica has no part in."""
    roots: tuple[int | None, ...]
    """With `create_graph`: the leaves that become earlier roots of the new graph."""
    slot: int
    """Where the weights' gradients are summed."""
    random: RngState | None
    """For a pass that runs code of the user's, which may draw."""


class Backwarded(NamedTuple):
    weights: Contribution
    inputs: list[Tensor | None]
    differentiable: list[bool]
    """With `create_graph`: whether each weight's gradient, then each input's, requires grad."""
    writes: Edits
    stored: list[tuple[Slot, Any]]
    """From replica 0: what hooks and custom functions have stored. For a list, the items that they have added."""
    random: RngState | None
