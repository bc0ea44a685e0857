"""A graph is the caller's description of a pass that the replicas have run, and can run backward."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._batch.placements import Partial, TensorPlacement
from .._model.slots import Slot
from .._model.watch import Edits
from .._replica.messages import Forwarded
from .._workers.jobs import Handle


class OutputPlacement(NamedTuple):
    """This says how an output that requires grad relates to the replicas' parts of it."""

    placement: TensorPlacement
    leaves: tuple[int | None, ...]
    """Which of each replica's results its part is, if it has one that requires grad."""

    @property
    def of_gradient(self) -> TensorPlacement:
        """The placement that undoes `placement.scatter`, and so gathers the gradients of the parts."""
        if isinstance(self.placement, Partial):
            return Partial((1 / sum(self.placement.weights),) * len(self.leaves))
        return self.placement


class Graph(NamedTuple):
    """A graph has the replicas' tapes of one pass, and says how its inputs and outputs relate to their parts."""

    tapes: Handle
    trainable: tuple[bool, ...]
    shares: tuple[int, ...]
    inputs: Sequence[TensorPlacement]
    """The placements of the inputs besides the trainable weights."""
    outputs: Sequence[OutputPlacement]
    kind: int
    """Graphs of one kind are likely to make the same collectives."""
    has_backward_code: bool = False
    """Whether a backward pass runs code of the user's."""
    earlier: Sequence[OutputPlacement] = ()
    """In a graph of gradients, the outputs of the passes that it was taken from."""


class OutputEdges(NamedTuple):
    """This says how a graph's outputs hang together, by their indices."""

    parents: dict[int, set[int]]
    """For an output, the others that it was computed from."""
    retained: Collection[int]
    """Those that are to get a `.grad`."""
    hooked: Collection[int]
    """Those on which `forward` has registered a hook."""

    @classmethod
    def of(cls, replies: Sequence[Forwarded], outputs: Sequence[OutputPlacement]) -> "OutputEdges":
        parents, retained, hooked = dict[int, set[int]](), set[int](), set[int]()
        for rank, reply in enumerate(replies):
            indices = {leaf: index for index, output in enumerate(outputs) if (leaf := output.leaves[rank]) is not None}
            for leaf in reply.dependencies.keys() & indices:
                own = parents.setdefault(indices[leaf], set())
                own.update(indices[it] for it in reply.dependencies[leaf] if it in indices)
            retained.update(index for leaf, index in indices.items() if reply.retained[leaf])
            hooked.update(index for leaf, index in indices.items() if reply.hooked[leaf])
        return cls(parents, retained, hooked)


class Differentiation(NamedTuple):
    """This says what a backward pass through a graph is to do. Outputs are named by their indices."""

    output_gradients: Sequence[tuple[int, Tensor]]
    first_total: int
    """From this position on, a gradient replaces its output's own. The others are added to it."""
    wanted: int | None
    """An output whose total gradient is all that is wanted."""
    before_hooks: bool
    """Whether it is wanted as it is before the hooks that `forward` has put on that output."""
    stops: tuple[int, ...]
    """Those of `Graph.earlier` at which the pass is to stop, and return the gradient."""
    part_of: int | None
    """The number of the user's backward pass, if that may make several through the same graph."""
    keep_graph: bool
    create_graph: bool
    with_weights: bool
    """Whether the weights' gradients are wanted."""


class Gradients(NamedTuple):
    """This is the result of a backward pass through a graph."""

    values: list[Tensor | None]
    """They are for the trainable weights, the other inputs and the earlier outputs, or for the wanted output."""
    writes: Edits
    stored: list[tuple[Slot, Any]]
    graph: Graph | None
    """With `create_graph`, it leads from the same inputs, and the output gradients that require grad, to `values`."""
