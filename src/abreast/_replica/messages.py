"""The caller sends the replicas these requests, and gets these replies.

Until a replica calls `for_rank`, any field of a request, and any of its tensors, may be wrapped as in `per_rank.py`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._batch.arguments import ReplicaArguments
from .._batch.per_rank import own_parts
from .._batch.placements import Sharding
from .._batch.tree import Branch, TreeSpec, leaf_paths
from .._model.slots import Slot, Withheld
from .._model.snapshot import PickledModel
from .._model.tensors import TensorSpec
from .._model.watch import Edits
from .._sharding.work import WorkReport
from .._torch.compilers import Compiler
from .._torch.rng import RngState, Seeds
from .._transport.interface import Contribution, TensorLayout


class Copied(NamedTuple):
    """This is a storage of which each replica has its own copy, such as a buffer's."""

    contents: bytes
    is_with_weights: bool
    """Whether it belongs on the replica's device, and not on the CPU."""


class Load(NamedTuple):
    """This request has a worker build a replica from a snapshot."""

    number: int
    """It names the snapshot."""
    models: Sequence[PickledModel]
    """The pickle for the caller's process, and that for any other. A worker is given only the one for it."""
    specs: list[TensorSpec]
    locations: Mapping[int, Any]
    """The storages that lie in the transport's parameter buffer."""
    copies: Mapping[int, Copied]
    own_tensors: list[int]
    """The tensors that the model holds, and that are not reached only through a global."""
    weights: list[int]
    sparse: frozenset[int]
    """Those among `weights`, by position, that promise sparse gradients."""

    def for_this_process(self) -> "Load":
        return self._replace(models=self.models[:1])

    def for_workers(self) -> "Load":
        return self._replace(models=self.models[1:])


class Update(NamedTuple):
    """This is what has happened to the model since this replica last heard."""

    edits: Edits
    edited_tensors: set[int]


class Tracking(NamedTuple):
    """This says how a forward pass is to be tracked."""

    rows: tuple[int, ...]
    """How many each replica has."""
    other_batch_sizes: tuple[int, ...]
    own_dropout: bool
    imported: dict[tuple[str, str], str] | None
    """On a cluster: what the caller has in the globals and class attributes that the replicas import for themselves."""


class EntryPoint(NamedTuple):
    """This is the way in which the user has called the model: by which method, and under which compiler."""

    method: str
    compiler: Compiler | None


class Forward(NamedTuple):
    """This request has a replica run its share of a call."""

    entry: EntryPoint
    update: Update
    trainable: tuple[bool, ...]
    """For each of the model's weights, whether it requires grad."""
    arguments: ReplicaArguments
    slots: dict[str, Slot]
    """Where `forward` is known to store values, by name."""
    withheld: dict[str, Withheld]
    """The values of those slots that the share has none for."""
    traces_inputs: bool
    tracking: Tracking | None
    rng: RngState | Seeds | None
    """What the replica's random generators start from, unless they are the caller's own."""
    buffer: int | None
    """The output buffer, if the replicas are to write the sharded results there."""

    def for_rank(self, rank: int) -> "Forward":
        own = Forward._make(own_parts(self, rank))
        return own._replace(arguments=own.arguments._replace(leaves=own_parts(own.arguments.leaves, rank)))


class Forwarded(NamedTuple):
    """This is a replica's reply to `Forward`."""

    tree_spec: TreeSpec
    """It describes the output, what the slots hold now, and what was set in each mapping among the arguments.
    It refers to the share's containers as met already."""
    leaves: list[Any]
    """Those of the result, and then the survivors: the tensors that `forward` has left outside the model."""
    differentiable: list[bool]
    edits: Edits
    """The replica has undone these writes to buffers and generators. If they count, an `Update` brings them back."""
    reached: list[bool]
    """With `traces_inputs`: which inputs the graph leads to."""
    returned: dict[int, int]
    """In a tracked pass: the leaves that are arguments, each with its index among the arguments' leaves."""
    retained: list[bool]
    """For each leaf, whether `forward` has asked to keep its gradient in `.grad`."""
    hooked: list[bool]
    dependencies: dict[int, frozenset[int]]
    """For a leaf, the others that it was computed from."""
    drew: tuple[bool, ...] = ()
    """Which random generators were used, if they were given seeds."""
    rng: RngState | None = None
    """From replica 0: where its random generators have got to, if they were given states."""
    tracked: "Tracked | None" = None
    collectives: int = 0
    """How many the pass has made."""


class Tracked(NamedTuple):
    """Only replica 0 reports this of a tracked pass, since it is the same in all."""

    shardings: dict[int, Sharding]
    """For the leaves that are sharded."""
    layouts: dict[int, TensorLayout]
    survivors: list[Tensor]
    """The very objects that were left outside the model. There are none unless replica 0 is in the caller."""
    report: WorkReport
    has_backward_code: bool


def result_names(tree_spec: TreeSpec) -> list[str]:
    """Return what to call each leaf of a result in a message."""
    assert isinstance(tree_spec, Branch)
    output, slots, edits = tree_spec.children
    assert isinstance(slots, Branch)
    assert isinstance(edits, Branch)
    named = [("output", output), *zip(slots.keys, slots.children, strict=True)]
    named += [("the argument's entry ", mapping) for mapping in edits.children]
    return [path for name, part in named for path in leaf_paths(part, name)]


class Backward(NamedTuple):
    """This request has a replica run a backward pass through one of its tapes."""

    update: Update
    output_gradients: list[Any]
    outputs: tuple[int | None, ...]
    """Which of this replica's leaves each of those is, if it has a part in it."""
    first_total: int
    """From this position on, a gradient replaces its output's own."""
    wanted: tuple[int | None, ...]
    """If this holds a leaf, that one's total gradient is all that the pass is for."""
    before_hooks: bool
    stops: tuple[int, ...]
    """The earlier roots at which the pass stops."""
    part_of: int | None
    """The number of the user's backward pass, if that may make several through the same graph."""
    keep_graph: bool
    create_graph: bool
    differentiable: tuple[int | None, ...]
    """With `create_graph`: the gradients that require grad, with `None` for those that this replica has no part in."""
    roots: tuple[int | None, ...]
    """With `create_graph`: the leaves that become earlier roots of the new graph."""
    buffer: int | None
    """Where the weights' gradients are summed, unless they are not wanted."""
    rng: RngState | None
    """For a pass that runs code of the user's, which may draw."""

    def for_rank(self, rank: int) -> "Backward":
        own = Backward._make(own_parts(self, rank))
        pairs = zip(own.output_gradients, own.outputs, strict=True)
        return own._replace(output_gradients=own_parts([None if at is None else it for it, at in pairs], rank))


class Backwarded(NamedTuple):
    """This is a replica's reply to `Backward`."""

    weights: Contribution
    inputs: list[Tensor | None]
    differentiable: list[bool]
    """With `create_graph`: whether each weight's gradient, then each input's, requires grad."""
    writes: Edits
    stored: list[tuple[Slot, Any]]
    """From replica 0: what hooks and custom functions have stored. For a list, the items that they have added."""
    rng: RngState | None
