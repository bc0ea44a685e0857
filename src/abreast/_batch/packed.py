"""Taking rows out of a `PackedSequence` and putting them together again. Its data holds them step by step."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .placements import IndexedShard, spans


def rows_in(packed: PackedSequence) -> int:
    return int(packed.batch_sizes[0])


def lengths_of(packed: PackedSequence) -> Tensor:
    """In the order of the batch."""
    return (_ranks(packed)[:, None] < packed.batch_sizes).sum(1)


def take(packed: PackedSequence, rows: Sequence[int]) -> tuple[PackedSequence, Tensor]:
    """Some rows, in rising order, and where in `packed.data` their data is from."""
    ranks, order = _ranks(packed)[list(rows)].sort(stable=True)
    index = _positions(packed.batch_sizes, ranks)
    sizes = (ranks < packed.batch_sizes[:, None]).sum(1)
    data = packed.data.detach()[index].requires_grad_(packed.data.requires_grad)
    return PackedSequence(
        data, sizes[sizes > 0], None if packed.sorted_indices is None else order.to(data.device)
    ), index


def gather(
    parts: Sequence[PackedSequence], inputs: Sequence[PackedSequence]
) -> tuple[PackedSequence, IndexedShard] | None:
    """The parts as one, if they can be. Rows of equal length are in the order of one of `inputs`, or else torch's."""
    lengths = torch.cat(list(map(lengths_of, parts)))
    is_sorted = parts[0].sorted_indices is None
    if is_sorted and (lengths[1:] > lengths[:-1]).any():
        return None
    alike = (it for it in inputs if (it.sorted_indices is None) == is_sorted and lengths_of(it).equal(lengths))
    if (whole := next(alike, None)) is None:
        sizes = (torch.arange(int(lengths.max()))[:, None] < lengths).sum(1)
        order = lengths.sort(descending=True).indices.to(parts[0].data.device)
        whole = PackedSequence(torch.empty(0), sizes, None if is_sorted else order)
    ranks = _ranks(whole)
    indices = []
    for part, span in zip(parts, spans(list(map(rows_in, parts))), strict=True):
        own = ranks[span.start : span.stop]
        in_order = own if part.sorted_indices is None else own[part.sorted_indices.cpu()]
        indices.append(_positions(whole.batch_sizes, in_order))
    placement = IndexedShard(0, tuple(indices))
    data = placement.gather([part.data for part in parts])
    assert data is not None
    return whole._replace(data=data), placement


def _ranks(packed: PackedSequence) -> Tensor:
    """Each row's place among those of a step."""
    return torch.arange(rows_in(packed)) if packed.unsorted_indices is None else packed.unsorted_indices.cpu()


def _positions(batch_sizes: Tensor, ranks: Tensor) -> Tensor:
    starts = batch_sizes.cumsum(0) - batch_sizes
    return (starts[:, None] + ranks)[ranks < batch_sizes[:, None]]
