"""Says which replica is to get which rows of each tensor among a call's arguments."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._integrations.torch_geometric import features_of, is_graph
from .._sharding.placement import Partition, Placement, share_sizes
from .arguments import ITEMS, Batch
from .tree import flatten


def placements_of(batch: Batch, rows: Partition) -> Iterator[tuple[Tensor, Placement]]:
    """Yield each tensor that has rows, with its placement.

    A tensor within a list of one item for each row goes to that row's replica. The features of a batch of graphs are
    sharded between the graphs.
    """
    for leaf, axis in zip(batch.leaves, batch.axes, strict=True):
        if axis == ITEMS:
            for item, owner in zip(leaf, rows.owners().tolist(), strict=True):
                yield from ((part, Placement.on(owner)) for part in flatten(item)[0] if isinstance(part, Tensor))
        elif isinstance(axis, int) and isinstance(leaf, Tensor):
            yield leaf, Placement(axis, rows)
        elif axis is not None and is_graph(leaf):
            yield from ((tensor, Placement(0, partition)) for tensor, partition in _graph_partitions(leaf, rows))


def _graph_partitions(graph: Any, rows: Partition) -> Iterator[tuple[Tensor, Partition]]:
    owners, ranks = rows.owners().tolist(), [rank for rank, _ in rows.runs]
    for tensor, lengths in features_of(graph):
        if lengths is not None and len(lengths) == rows.size:
            yield tensor, Partition.of_runs(zip(owners, lengths, strict=True))
        elif len(tensor):
            yield tensor, Partition.of_runs(zip(ranks, share_sizes(len(tensor), len(ranks)), strict=False))
