"""Choosing the few rows of a rehearsal, so that they show as much as they can."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._batch.arguments import Axis, Batch
from .._batch.packed import lengths_of
from .._batch.tree import flatten

ROWS = 5
_PADDING = (0, 0, 1, 2, 3)
"""What `roughened` takes from each row. Only the first share keeps a full one, and lengths stay in falling order."""


def sample_of(batch: Batch) -> tuple[Batch, frozenset[int]]:
    """Rows from all over the batch, in order, that differ in every argument that they can. And the other arguments."""
    rows = [round(step * (batch.rows - 1) / (ROWS - 1)) for step in range(ROWS)]
    odd_rows = {index: odd_row(batch, index) for index, axis in enumerate(batch.axes) if axis is not None}
    sample = batch.select(rows)
    for turn, (index, row) in enumerate(odd_rows.items()):
        if row is not None and odd_row(sample, index) is None:
            rows[ROWS - 1 - turn % (ROWS - 1)] = row
            sample = batch.select(sorted(rows))
    return sample, frozenset(index for index, row in odd_rows.items() if row is None)


def odd_row(batch: Batch, index: int) -> int | None:
    """A row of a split leaf that differs from its first, if any does. Of sequences, only the lengths count."""
    leaf, axis = batch.leaves[index], batch.axes[index]
    odd: Any
    if isinstance(leaf, PackedSequence):
        leaf = lengths_of(leaf)
    if isinstance(leaf, Tensor | np.ndarray):
        assert isinstance(axis, int)
        rows: Any = leaf.detach().movedim(axis, 0) if isinstance(leaf, Tensor) else np.moveaxis(leaf, axis, 0)
        odd = (rows != rows[:1]).reshape(batch.rows, int(np.prod(rows.shape[1:]))).any(1).tolist()
    else:
        first = _outline(leaf[0])
        odd = [_outline(item) != first for item in leaf]
    return int(np.flatnonzero(odd)[-1]) if np.any(odd) else None


def _outline(item: Any) -> Hashable:
    leaves, structure = flatten(item)
    return structure, tuple(leaf.shape if isinstance(leaf, Tensor | np.ndarray) else leaf for leaf in leaves)


def roughened(sample: Batch) -> Batch | None:
    """The sample with more padding in the second share than in the first, wherever an argument could express that.

    A first batch without any would hide a mean over the mask, or a cut to the longest row. What is a mask or a length
    is only a guess. A wrong one does no harm: the whole and the split get the same rows, and may both reject them.
    """
    leaves = [
        leaf if axis is None else _rough(leaf, axis) for leaf, axis in zip(sample.leaves, sample.axes, strict=True)
    ]
    return None if all(new is old for new, old in zip(leaves, sample.leaves, strict=True)) else sample.around(leaves)


def _rough(leaf: Any, axis: Axis) -> Any:
    if isinstance(leaf, list | tuple) and all(type(item) is int and abs(item) < 2**62 for item in leaf):
        return leaf if (rough := _rough(plain := torch.tensor(leaf), 0)) is plain else type(leaf)(rough.tolist())
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "bif":
        return leaf if (rough := _rough(plain := torch.tensor(leaf), axis)) is plain else rough.numpy()
    if not isinstance(leaf, Tensor) or not leaf.numel() or leaf.requires_grad or leaf.is_complex():
        return leaf
    assert isinstance(axis, int)
    is_whole_numbers = leaf.dtype in (torch.int32, torch.int64)
    if leaf.ndim == 1:
        if not is_whole_numbers or leaf.min() < 1 or (longest := int(leaf.max())) < 2:
            return leaf
        return torch.minimum(leaf, (longest - torch.tensor(_PADDING)).clamp(min=1).to(leaf))

    if leaf.dtype == torch.bool and not leaf.any():
        padding = True
    elif is_whole_numbers or bool((leaf == 1).all()):
        padding = False
    else:
        return leaf
    rough = leaf.clone()
    for row, count in zip(rough.movedim(axis, 0), _PADDING, strict=True):
        row[..., max(row.shape[-1] - count, 1) :] = padding
    return leaf if rough.equal(leaf) else rough
