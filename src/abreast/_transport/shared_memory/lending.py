"""Gradients and large outputs are written straight into shared memory, which is then lent to the user's tensors.

A segment is on loan for as long as any tensor on it lives, and is written again only after that.
"""

import os
import weakref
from collections.abc import Sequence
from functools import cache, partial

from torch import Tensor

from .segment import SharedSegment, address_of

_loans: dict[SharedSegment, weakref.ref[memoryview]] = {}
"""The memory that each segment has lent out. An entry goes with the last tensor on it."""

_inherited: weakref.WeakSet[SharedSegment] = weakref.WeakSet()
"""The segments that were on loan at a fork. The child may read them for as long as it lives."""


def first_free(segments: Sequence[SharedSegment]) -> int | None:
    """Return the index of a segment that is not on loan."""
    return next((index for index, segment in enumerate(segments) if segment not in _loans), None)


def is_lent(segment: SharedSegment) -> bool:
    return segment in _loans


def is_inherited(segment: SharedSegment) -> bool:
    """Tell whether a forked child has tensors on a segment, so that it must be replaced and never written again."""
    return segment in _inherited


def lend(segment: SharedSegment, size: int, gives_back: bool = False) -> memoryview:
    """Return memory to make the user's tensors on. With `gives_back`, the system gets it when they are gone."""
    _guard_forks()
    loan = segment.memory(size)[:size]
    # Where it can, the callback runs no Python, in which a Ctrl-C would be lost.
    end = partial(_give_back, segment, size, os.getpid()) if gives_back else partial(_loans.pop, segment)
    _loans[segment] = weakref.ref(loan, end)
    return loan


def _give_back(segment: SharedSegment, size: int, lender: int, _: object) -> None:
    if os.getpid() == lender and segment not in _inherited:
        segment.give_back(0, size)
    del _loans[segment]


def _live_loans() -> list[tuple[SharedSegment, memoryview]]:
    return [(segment, loan) for segment, reference in _loans.copy().items() if (loan := reference()) is not None]


def is_on_loan(tensor: Tensor) -> bool:
    loans = [loan for _, loan in _live_loans() if loan]
    return not tensor.is_sparse and any(0 <= tensor.data_ptr() - address_of(loan) < len(loan) for loan in loans)


def _keep_writes_from_parent() -> None:
    """A forked child's writes to its tensors must stay its own, as they would in ordinary memory."""
    for segment, loan in _live_loans():
        segment.copy_on_write(loan)


@cache
def _guard_forks() -> None:
    os.register_at_fork(before=lambda: _inherited.update(_loans.copy()), after_in_child=_keep_writes_from_parent)
