"""Gradients and large outputs are written straight into shared memory, which is then lent to the user's tensors.

A segment is on loan for as long as any tensor on it lives, and is written again only after that.
"""

import os
import weakref
from collections.abc import Sequence
from functools import cache, partial

from torch import Tensor

from .segment import Segment, address_of

_loans: dict[Segment, weakref.ref[memoryview]] = {}
"""The memory that each segment has lent out. An entry goes with the last tensor on it."""

_inherited: weakref.WeakSet[Segment] = weakref.WeakSet()
"""The segments that were on loan at a fork. The child may read them for as long as it lives."""


def first_free(segments: Sequence[Segment]) -> int | None:
    """Return the index of a segment that is not on loan."""
    return next((index for index, segment in enumerate(segments) if segment not in _loans), None)


def is_lent(segment: Segment) -> bool:
    return segment in _loans


def is_inherited(segment: Segment) -> bool:
    """Tell whether a forked child has tensors on a segment, so that it must be replaced and never written again."""
    return segment in _inherited


def lend(segment: Segment, size: int, gives_back: bool = False) -> memoryview:
    """Return memory to make the user's tensors on. With `gives_back`, the system gets it when they are gone."""
    _guard_forks()
    loan = segment.memory(size)[:size]
    _loans[segment] = weakref.ref(loan, partial(_end_loan, segment, size if gives_back else 0, os.getpid()))
    return loan


def _end_loan(segment: Segment, size: int, lender: int, _: object) -> None:
    if size and os.getpid() == lender and segment not in _inherited:
        segment.give_back(0, size)
    del _loans[segment]


def _live_loans() -> list[tuple[Segment, memoryview]]:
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
