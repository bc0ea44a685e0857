"""Putting the whole batch's result together from the replies to a tracked pass."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._batch.arguments import ScatteredArguments
from .._batch.placements import Partial
from .._batch.tree import flatten, unflatten
from .._errors import USE_A_SUBMODULE, CannotSplit
from .._model.record import ModelRecord
from .._model.watch import Edits
from .._replica.messages import Forwarded
from .._sharding.placement import partial_weights
from .group import Graph, OutputPlacement


class Result(NamedTuple):
    """What the plain model's call would have returned and written."""

    value: Any
    """The output, the values of the slots, and the entries that were set in each mapping among the arguments."""
    differentiable: list[Tensor]
    """The tensors that need a `grad_fn`, one for each of the graph's joints."""
    edits: Edits
    survivors: Sequence[Tensor] = ()
    """The whole tensors for those that replica 0 has left outside the model."""


class OutputEdges(NamedTuple):
    """How the outputs that require grad hang together, by the indices of their joints."""

    parents: dict[int, set[int]]
    """For an output, the others that it was computed from."""
    retained: Collection[int]
    """Those that are to get a `.grad`."""
    hooked: Collection[int]
    """Those on which `forward` has registered a hook."""

    @classmethod
    def of(cls, replies: Sequence[Forwarded], graph: Graph) -> "OutputEdges":
        parents, retained, hooked = dict[int, set[int]](), set[int](), set[int]()
        for rank, reply in enumerate(replies):
            if reply.dependencies or reply.retained or reply.hooked:
                joints = {joint.leaves[rank]: index for index, joint in enumerate(graph.joints)}
                for leaf in reply.dependencies.keys() & joints:
                    own = parents.setdefault(joints[leaf], set())
                    own.update(joints[it] for it in reply.dependencies[leaf] if it in joints)
                retained.update(joints[leaf] for leaf in reply.retained if leaf in joints)
                hooked.update(joints[leaf] for leaf in reply.hooked if leaf in joints)
        return cls(parents, retained, hooked)


def gather_result(
    scattered: ScatteredArguments, replies: Sequence[Forwarded], graph: Graph, original: ModelRecord
) -> Result:
    """Gather the sharded tensors, take everything else from replica 0, and enter the graph's joints."""
    first, replicas = replies[0], len(replies)
    assert first.tracked is not None
    for index in {index for reply in replies for index in reply.edits.contents}:
        if any(reply.edits.contents.get(index) != first.edits.contents.get(index) for reply in replies):
            name = original.name_of_tensor(original.tensors[index])
            raise CannotSplit(f"the replicas have written different values to {name}", USE_A_SUBMODULE)

    leaves, differentiable, given = [], [], flatten(scattered.arguments.tree)[0] if first.returned else []
    for index, leaf in enumerate(first.leaves):
        sharding = first.tracked.shardings.get(index)
        if index in first.returned:
            leaf = given[first.returned[index]]
        elif sharding is not None:
            leaf = sharding.gather([reply.leaves[index] for reply in replies])
        elif isinstance(leaf, Tensor | np.ndarray):  # It may be a view of a weight, or of memory that is reused.
            leaf = leaf.clone() if isinstance(leaf, Tensor) else leaf.copy("K")
        leaves.append(leaf)
        if any(reply.differentiable[index] for reply in replies):
            graph.joints.append(OutputPlacement(sharding or Partial(partial_weights(replicas)), (index,) * replicas))
            differentiable.append(leaf)
    end = len(leaves) - first.tracked.survivors
    value = unflatten(leaves[:end], first.tree_spec, list(scattered.containers))
    return Result(value, differentiable, first.edits, leaves[end:])
