"""The replicas sum their gradients in shared memory, and each of them adds up a part.

The gradients are divided into one range of bytes for each replica, its owner. Every replica first copies out what
it has for the others' ranges: the owner's neighbour straight into the total, the rest into scratch memory. After a
barrier, each owner adds up its range, always in the same order. With two replicas that is one copy and one addition
of half the gradients each. The total becomes the parameters' `.grad` without another copy.
"""

import os
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch.private import add_each, copy_each
from ..._torch.storage import aligned, strides_of_clone
from ..interface import Contribution
from ..peers import Peers
from .segment import Segment, address_of, tensor_in

_LENDABLE = 2
"""One total stays in `.grad` while gradients accumulate, and a second is added to it. A third is only copied from."""

_SMALLEST_CUT = 1 << 16
"""Bytes of a tensor below which slicing it between two owners costs more than it evens out."""


class GradientBuffers:
    """These are the segments that sums are made in. A segment takes up no memory until it is used."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        *self.totals, self.scratch = segments

    @classmethod
    def create(cls) -> "GradientBuffers":
        _guard_forks()
        return cls([Segment() for _ in range(_LENDABLE + 2)])


# The memory under the gradients that each segment has handed out. An entry goes with the last of them.
_loans: dict[Segment, weakref.ref[memoryview]] = {}


def _live_loans() -> list[tuple[Segment, memoryview]]:
    return [(segment, loan) for segment, reference in _loans.copy().items() if (loan := reference()) is not None]


def is_on_loan(gradient: Tensor) -> bool:
    """Tell whether a gradient lies in one of the gradient buffers."""
    loans = [loan for _, loan in _live_loans() if loan]
    return not gradient.is_sparse and any(0 <= gradient.data_ptr() - address_of(loan) < len(loan) for loan in loans)


def _keep_loans_from_child() -> None:
    """A forked child's writes to `.grad` must stay its own, as they would in ordinary memory."""
    for segment, loan in _live_loans():
        segment.copy_on_write(loan)


@cache
def _guard_forks() -> None:
    os.register_at_fork(after_in_child=_keep_loans_from_child)


class _Entry(NamedTuple):
    """This says where one gradient lies in a buffer."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Piece(NamedTuple):
    """This is the part of one gradient that one replica adds up."""

    parameter: int
    owner: int
    cut: tuple[int, int, int] | None
    """The axis, start and length within the gradient, unless the piece is all of it."""

    def of(self, gradient: Tensor) -> Tensor:
        return gradient if self.cut is None else gradient.narrow(*self.cut)


class SharedGradientSum:
    """This is the shared-memory transport's `GradientSum`."""

    def __init__(self, buffers: GradientBuffers, parameters: Sequence[Tensor], replicas: int) -> None:
        self._buffers = buffers
        self._replicas = replicas
        self._places: list[_Entry] = []
        self._size = 0
        for parameter in parameters:
            self._places.append(
                _Entry(self._size, parameter.dtype, tuple(parameter.shape), strides_of_clone(parameter))
            )
            self._size += aligned(parameter.nbytes)
        self._pieces = [piece for index in range(len(parameters)) for piece in self._divide(index)]
        self._views: dict[tuple[Segment, int], list[Tensor]] = {}

    def _divide(self, index: int) -> list[_Piece]:
        offset, dtype, shape, strides = self._places[index]
        size = torch.Size(shape).numel() * dtype.itemsize
        range_size = self._size // self._replicas + 1
        first, last = offset // range_size, (offset + size - 1) // range_size
        if size < _SMALLEST_CUT or first == last:
            return [_Piece(index, (offset + size // 2) // range_size, None)]
        axis = max(range(len(shape)), key=lambda axis: strides[axis] * (shape[axis] > 1))
        starts = [(owner * range_size - offset) * shape[axis] // size for owner in range(first + 1, last + 1)]
        bounds = zip(range(first, last + 1), [0, *starts], [*starts, shape[axis]], strict=True)
        return [_Piece(index, owner, (axis, start, stop - start)) for owner, start, stop in bounds if stop > start]

    def reserve(self) -> int:
        """In the caller, before the replicas `contribute`: choose a total that no live gradient uses."""
        buffer = next(buffer for buffer, segment in enumerate(self._buffers.totals) if segment not in _loans)
        self._buffers.totals[buffer].grow(self._size)
        self._buffers.scratch.grow(self._size * (self._replicas - 2))
        return buffer

    def reducing(self, weights: Sequence[Tensor]) -> AbstractContextManager[None]:
        return nullcontext()

    def contribute(self, gradients: Sequence[Tensor | None], buffer: int, peers: Peers, are_own: bool) -> Contribution:
        sparse = {index: it.detach() for index, it in enumerate(gradients) if it is not None and it.is_sparse}
        dense = [None if index in sparse else gradient for index, gradient in enumerate(gradients)]
        return Contribution(self._add(dense, buffer, peers), sparse)

    def _add(self, gradients: Sequence[Tensor | None], buffer: int, peers: Peers) -> list[bool]:
        """Returns which parameters any replica has a gradient for."""
        rank, size = peers.rank, self._replicas
        # By distance from the owner: distance 1 writes into the total itself.
        views = [self._views_in(self._buffers.totals[buffer], 0)]
        views += [self._views_in(self._buffers.scratch, block * self._size) for block in range(size - 2)]

        targets, sources = [], []
        for number, piece in enumerate(self._pieces):
            if piece.owner != rank and (gradient := gradients[piece.parameter]) is not None:
                targets.append(views[(rank - piece.owner) % size - 1][number])
                sources.append(piece.of(gradient))
        copy_each(targets, sources)

        has = peers.exchange("gradients", bytes([gradient is not None for gradient in gradients]))

        targets, sources = [], []
        for number, piece in enumerate(self._pieces):
            if piece.owner != rank:
                continue
            others = [(rank + distance) % size for distance in range(1, size)]
            terms = [views[block][number] for block, other in enumerate(others) if has[other][piece.parameter]]
            if (gradient := gradients[piece.parameter]) is not None:
                terms.append(piece.of(gradient))
            total = views[0][number]
            if terms and terms[0] is not total:
                total.copy_(terms[0])
            targets += [total] * (len(terms) - 1)
            sources += terms[1:]
        add_each(targets, sources)
        return list(map(any, zip(*has, strict=True)))

    def collect(self, buffer: int, present: Sequence[bool]) -> list[Tensor | None]:
        """In the caller, once every replica has contributed: the totals, which nothing will overwrite."""
        segment = self._buffers.totals[buffer]
        loan = segment.memory(self._size)[:]
        totals = [
            tensor_in(loan, *place) if wanted else None for place, wanted in zip(self._places, present, strict=True)
        ]
        if buffer == _LENDABLE:
            return [None if total is None else total.clone() for total in totals]
        _loans[segment] = weakref.ref(loan, partial(_loans.pop, segment))
        return totals

    def _views_in(self, segment: Segment, start: int) -> list[Tensor]:
        if (segment, start) not in self._views:
            memory = segment.memory(start + self._size)[start:]
            wholes = [tensor_in(memory, *place) for place in self._places]
            self._views[segment, start] = [piece.of(wholes[piece.parameter]) for piece in self._pieces]
        return self._views[segment, start]
