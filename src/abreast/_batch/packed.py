"""This module scatters and gathers the rows of a `PackedSequence`, whose data is ordered by time step."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .placements import IndexedShard, spans


def rows_in(packed: PackedSequence) -> int:
    return int(packed.batch_sizes[0])


def lengths_of(packed: PackedSequence) -> Tensor:
    """Return the length of each row, in the order of the batch."""
    return (_sorted_positions(packed)[:, None] < packed.batch_sizes).sum(1)


def take(packed: PackedSequence, rows: Sequence[int]) -> tuple[PackedSequence, Tensor]:
    """Return some rows, given in rising order, as a packed sequence, and the indices of their data in `packed.data`."""
    positions, order = _sorted_positions(packed)[list(rows)].sort(stable=True)
    index = _data_indices(packed.batch_sizes, positions)
    sizes = (positions < packed.batch_sizes[:, None]).sum(1)
    data = packed.data.detach()[index.to(packed.data.device, non_blocking=True)].requires_grad_(
        packed.data.requires_grad
    )
    return PackedSequence(
        data, sizes[sizes > 0], None if packed.sorted_indices is None else order.to(data.device, non_blocking=True)
    ), index


def gather(
    parts: Sequence[PackedSequence], inputs: Sequence[PackedSequence]
) -> tuple[PackedSequence, IndexedShard] | None:
    """Return the parts as one packed sequence, with the placement of its data, or `None` if they do not make one.

    Rows of equal length are ordered as in one of `inputs` that has the same lengths, or else as torch would pack them.
    """
    lengths = torch.cat(list(map(lengths_of, parts)))
    is_sorted = parts[0].sorted_indices is None
    if is_sorted and (lengths[1:] > lengths[:-1]).any():
        return None
    alike = (it for it in inputs if (it.sorted_indices is None) == is_sorted and lengths_of(it).equal(lengths))
    if (whole := next(alike, None)) is None:
        sizes = (torch.arange(int(lengths.max()), device="cpu")[:, None] < lengths).sum(1)
        order = lengths.sort(descending=True).indices.to(parts[0].data.device, non_blocking=True)
        whole = PackedSequence(torch.empty(0, device="cpu"), sizes, None if is_sorted else order)
    positions = _sorted_positions(whole)
    indices = []
    for part, span in zip(parts, spans(list(map(rows_in, parts))), strict=True):
        own = positions[span.start : span.stop]
        in_order = own if part.sorted_indices is None else own[part.sorted_indices.cpu()]
        indices.append(_data_indices(whole.batch_sizes, in_order))
    placement = IndexedShard(0, tuple(indices))
    data = placement.gather([part.data for part in parts])
    assert data is not None
    return whole._replace(data=data), placement


def _sorted_positions(packed: PackedSequence) -> Tensor:
    """Return each row's position among the rows of a time step."""
    positions = packed.unsorted_indices
    return torch.arange(rows_in(packed), device="cpu") if positions is None else positions.cpu()


def _data_indices(batch_sizes: Tensor, positions: Tensor) -> Tensor:
    starts = batch_sizes.cumsum(0) - batch_sizes
    return (starts[:, None] + positions)[positions < batch_sizes[:, None]]
