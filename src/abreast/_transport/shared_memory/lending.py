"""Weights, gradients and large outputs lie in shared memory that is lent to the user's tensors.

A stretch of a segment is on loan for as long as any tensor on it lives, and is written again only after that.
"""

import os
import weakref
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from torch import Tensor

from ..._system.lifetimes import OnDrop, WeakIdentitySet
from .segment import SharedSegment, address_of


class _Loan(NamedTuple):
    """A stretch of a segment that tensors lie on."""

    memory: weakref.ref[memoryview]
    giving_back: OnDrop
    is_for_weights: bool


_loans: dict[tuple[SharedSegment, int], _Loan] = {}
"""By their segment and offset. An entry goes with the last tensor on it."""

_inherited = WeakIdentitySet[SharedSegment]()
"""The segments that were on loan at a fork. The child may read them for as long as it lives."""


def first_free(segments: Sequence[SharedSegment]) -> int | None:
    """Return the index of a segment that is not on loan."""
    return next((index for index, segment in enumerate(segments) if not is_lent(segment)), None)


def is_lent(segment: SharedSegment) -> bool:
    return (segment, 0) in _loans


def is_inherited(segment: SharedSegment) -> bool:
    """Tell whether a forked child has tensors on a segment, so that it must be replaced and never written again."""
    return segment in _inherited


def lend(segment: SharedSegment, size: int, gives_back: bool = False, weights_offset: int | None = None) -> memoryview:
    """Return memory to make the user's tensors on. With `gives_back`, the system gets it when they are gone.

    It is the start of the segment, unless it is for a weight. A forked child shares those with its parent.
    """
    _guard_forks()
    key = segment, (offset := weights_offset or 0)
    memory = segment.memory(offset + size)[offset : offset + size]
    giving_back = OnDrop(segment.giving_back(offset, size * gives_back))
    _loans[key] = _Loan(weakref.ref(memory, partial(_loans.pop, key)), giving_back, weights_offset is not None)
    return memory


def lent_at(segment: SharedSegment, offset: int) -> memoryview | None:
    """Return the memory of the loan that starts there, if there is one. Holding it keeps the loan up."""
    return None if (loan := _loans.get((segment, offset))) is None else loan.memory()


def never_give_back(segment: SharedSegment, offset: int) -> None:
    """Leave a loan's memory as it is when it ends, since another process has it too."""
    if (loan := _loans.get((segment, offset))) is not None:
        loan.giving_back.cancel()


def _results() -> list[tuple[SharedSegment, memoryview]]:
    loans = [(segment, it.memory()) for (segment, _), it in _loans.copy().items() if not it.is_for_weights]
    return [(segment, memory) for segment, memory in loans if memory]


def is_on_loan(tensor: Tensor) -> bool:
    """Tell whether a gradient or an output lies in shared memory."""
    return not tensor.is_sparse and any(0 <= tensor.data_ptr() - address_of(it) < len(it) for _, it in _results())


def _before_fork() -> None:
    for segment, offset in _loans.copy():
        _inherited.add(segment)
        never_give_back(segment, offset)


def _keep_writes_from_parent() -> None:
    """A forked child's writes to its tensors must stay its own, as they would in ordinary memory."""
    for segment, memory in _results():
        segment.copy_on_write(memory)


@cache
def _guard_forks() -> None:
    os.register_at_fork(before=_before_fork, after_in_child=_keep_writes_from_parent)
