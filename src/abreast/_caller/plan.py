"""What a rehearsal has learned about one kind of call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._batch.arguments import Batch
from .._batch.joins import Join, Misfit
from .._batch.tree import Structure, leaf_paths
from .._errors import CannotSplit
from .._replica.messages import Forwarded
from .ensemble import Graph


class Surprise(CannotSplit):
    """The replicas' outputs are not what the plan expects."""


class Plan(NamedTuple):
    structure: Structure
    joins: tuple[Join, ...]
    """For each leaf of the output."""
    pooled: bool
    uniform: frozenset[int] = frozenset()
    """The split arguments whose rows have all been alike in every rehearsal, such as a mask without padding."""
    saw_nan: bool = False

    def is_outgrown_by(self, batch: Batch) -> bool:
        """Whether this batch can show something that the rehearsed ones could not."""
        return any(batch.odd_row(index) is not None for index in self.uniform)

    def join(self, replies: Sequence[Forwarded], graph: Graph) -> list[Any]:
        """The whole batch's output leaves. Also tells `graph` how their gradients are to be spread."""
        if any(reply.structure != self.structure for reply in replies):
            raise Surprise("the structure of the output depends on the rows", _SAME_OUTPUTS, passing=True)
        leaves = []
        for index, join in enumerate(self.joins):
            parts = [reply.leaves[index] for reply in replies]
            try:
                leaves.append(join(parts, graph.shares))
            except Misfit:
                name = leaf_paths(self.structure, "output")[index]
                raise Surprise(
                    f"the replicas' parts of {name} do not fit together", _SAME_OUTPUTS, passing=True
                ) from None
            if any(reply.differentiable[index] for reply in replies):
                graph.output_seams[index] = join.seam(parts, graph.shares)
        return leaves


_SAME_OUTPUTS = "Return per-row tensors of one shape, padded if need be, and count or select outside the model."
