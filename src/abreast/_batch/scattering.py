"""This module scatters the arguments of a tracked call, in which the replicas get sharded tensors."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._integrations.torch_geometric import features_of, is_graph
from .._sharding.placement import Partition, Placement, dense_strides, share_sizes
from .arguments import ITEMS, Batch, ReplicaArguments, ScatteredArguments
from .per_rank import Scattered
from .placements import Partial, Sharding, TensorPlacement
from .tree import Met, flatten, is_branch


def scatter_tracked(batch: Batch, rows: tuple[int, ...]) -> ScatteredArguments:
    """Give every replica all of the arguments, but of a tensor with rows only its own part.

    A tensor within a list of one item for each row goes to that row's replica. Arrays, strings and packed sequences go
    to all, since Python code reads them. The features of a batch of graphs are sharded between the graphs.
    """
    placements, leaves, tree_spec, met = _placements(batch, _partition(rows)), batch.leaves, batch.tree_spec, batch.met
    if any(map(is_branch, leaves)):
        leaves, tree_spec = flatten(batch.arguments.tree, met=(met := Met()))
    leaf_placements: dict[int, TensorPlacement] = {}
    for index, leaf in enumerate(leaves):
        if (placement := placements.get(id(leaf))) is not None:
            leaf_placements[index] = _sharding(placement, leaf.shape, leaf.stride(), len(rows))
        elif isinstance(leaf, Tensor):
            leaf_placements[index] = Partial.sum(rows)
    sent = [
        leaf if (own := leaf_placements.get(at)) is None else _for_replicas(leaf.detach(), own)
        for at, leaf in enumerate(leaves)
    ]

    inputs = tuple([index for index in leaf_placements if leaves[index].requires_grad])
    containers: dict[int, Any] = {number: value for number, value in met.values() if not isinstance(value, Tensor)}
    sizes = {id(leaf.batch_sizes) for leaf in batch.leaves if isinstance(leaf, PackedSequence)}
    on_host = tuple([index for index in leaf_placements if id(leaves[index]) in sizes])
    sharded = tuple([(index, own) for index, own in leaf_placements.items() if isinstance(own, Sharding)])
    shares = [ReplicaArguments(tree_spec, sent, inputs, tuple(containers), on_host, sharded)] * len(rows)
    return ScatteredArguments(
        batch.arguments,
        rows,
        shares,
        [leaves[it] for it in inputs],
        [leaf_placements[it] for it in inputs],
        [*containers.values()],
    )


_partition = lru_cache(maxsize=256)(Partition.of_shares)


@lru_cache(maxsize=1024)
def _sharding(placement: Placement, shape: Sequence[int], strides: Sequence[int], replicas: int) -> Sharding:
    return Sharding(placement, tuple(shape), dense_strides(shape, strides), replicas)


def _for_replicas(tensor: Tensor, placement: TensorPlacement) -> Tensor | Scattered:
    return Scattered(tensor, placement) if isinstance(placement, Sharding) else tensor


def _placements(batch: Batch, partition: Partition) -> dict[int, Placement]:
    """Return the placement of each tensor that is sharded, by its `id`."""
    placements: dict[int, Placement] = {}
    for leaf, axis in zip(batch.leaves, batch.axes, strict=True):
        if axis == ITEMS:
            for item, owner in zip(leaf, partition.owners().tolist(), strict=True):
                tensors = [part for part in flatten(item)[0] if isinstance(part, Tensor)]
                placements |= {id(tensor): Placement.on(owner) for tensor in tensors if id(tensor) not in placements}
        elif isinstance(axis, int) and isinstance(leaf, Tensor):
            placements[id(leaf)] = Placement(axis, partition)
        elif axis is not None and is_graph(leaf):
            placements |= {id(it): Placement(0, own) for it, own in _graph_partitions(leaf, partition)}
    return placements


def _graph_partitions(graph: Any, rows: Partition) -> Iterator[tuple[Tensor, Partition]]:
    owners = rows.owners().tolist()
    for tensor, lengths in features_of(graph):
        if lengths is not None and len(lengths) == rows.size:
            yield tensor, Partition.of_runs(zip(owners, lengths, strict=True))
        elif len(tensor):
            yield tensor, Partition.of_shares(share_sizes(len(tensor), len(rows.runs)))
