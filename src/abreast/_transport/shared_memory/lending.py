"""Weights, gradients and large outputs lie in shared memory that is lent to the user's tensors.

A stretch of a segment is on loan for as long as any tensor on it lives, and is written again only after that.
"""

import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from torch import Tensor

from ..._system.lifetimes import OnDrop, WeakMap, WeakValueMap, keeping_signals
from .segment import SharedSegment, address_of


class _Lender:
    """An object that all loans of one segment hold, and nothing else."""


@dataclass(slots=True)
class _Loan:
    """A stretch of a segment that tensors lie on."""

    memory: weakref.ref[memoryview]
    size: int
    lender: _Lender
    is_for_weights: bool
    giving_back: OnDrop | None = None


_loans: dict[tuple[SharedSegment, int], _Loan] = {}
"""By their segment and offset. An entry goes with the last tensor on it."""
_lenders = WeakValueMap[SharedSegment, _Lender]()

_inherited = WeakMap[SharedSegment, bool]()
"""The segments that were on loan at a fork, each with whether its lock tells when all those children have ended."""
_for_next_child: list[object] = []
_from_parent: list[object] = []


def first_free(segments: Sequence[SharedSegment]) -> int | None:
    """Return the index of a segment that is not on loan."""
    return next((index for index, segment in enumerate(segments) if not is_lent(segment)), None)


def is_lent(segment: SharedSegment) -> bool:
    return _lenders.get(segment) is not None


def is_inherited(segment: SharedSegment) -> bool:
    """Tell whether a forked child may have tensors on a segment, so that it must be replaced and not written again."""
    return segment in _inherited and (not _inherited.get(segment) or segment.is_locked())


def lend(
    segment: SharedSegment, offset: int, size: int, gives_back: bool = False, is_for_weights: bool = False
) -> memoryview:
    """Return memory to make the user's tensors on. With `gives_back`, the system gets it when they are gone.

    A forked child shares the weights with its parent, and keeps its writes to anything else to itself.
    """
    _guard_forks()
    key, memory = (segment, offset), segment.memory(offset + size)[offset : offset + size]
    lender = _lenders.setdefault(segment, _Lender())
    _loans[key] = loan = _Loan(weakref.ref(memory, partial(_loans.pop, key)), size, lender, is_for_weights)
    if gives_back:
        _give_back_at_the_end(segment, offset, loan)
    return memory


def lent_at(segment: SharedSegment, offset: int) -> memoryview | None:
    """Return the memory of the loan that starts there, if there is one. Holding it keeps the loan up."""
    return None if (loan := _loans.get((segment, offset))) is None else loan.memory()


def retire(segment: SharedSegment) -> None:
    """Have a segment that will not be written again take only the memory of its loans, for as long as each lasts."""
    loans = sorted((offset, loan) for (it, offset), loan in _loans.copy().items() if it is segment)
    starts = [0, *(offset + loan.size for offset, loan in loans)]
    ends = [*(offset for offset, _ in loans), len(segment.memory(0))]
    for start, end in zip(starts, ends, strict=True) if loans else ():
        _give_back(segment, start, end - start)
    for offset, loan in loans:
        _give_back_at_the_end(segment, offset, loan)


def never_give_back(segment: SharedSegment, offset: int) -> None:
    """Leave a loan's memory as it is when it ends, since another process has it too."""
    if (loan := _loans.get((segment, offset))) is not None and loan.giving_back is not None:
        loan.giving_back.cancel()
        loan.giving_back = None


def _give_back_at_the_end(segment: SharedSegment, offset: int, loan: _Loan) -> None:
    never_give_back(segment, offset)
    if segment in _inherited:
        loan.giving_back = OnDrop(partial(keeping_signals(partial(_give_back, segment, offset, loan.size)), None))
    else:
        loan.giving_back = OnDrop(segment.giving_back(offset, loan.size))


def _give_back(segment: SharedSegment, offset: int, size: int) -> None:
    if not is_inherited(segment):
        segment.give_back(offset, size)


def _results() -> list[tuple[SharedSegment, memoryview]]:
    loans = [(segment, it.memory()) for (segment, _), it in _loans.copy().items() if not it.is_for_weights]
    return [(segment, memory) for segment, memory in loans if memory]


def is_on_loan(tensor: Tensor) -> bool:
    """Tell whether a gradient or an output lies in shared memory."""
    return not tensor.is_sparse and any(0 <= tensor.data_ptr() - address_of(it) < len(it) for _, it in _results())


def _before_fork() -> None:
    loans = _loans.copy()
    for segment in {segment for segment, _ in loans}:
        _for_next_child.append(lock := segment.lock())
        _inherited[segment] = lock is not None and _inherited.get(segment) is not False
    for (segment, offset), loan in loans.items():
        if loan.giving_back is not None:
            _give_back_at_the_end(segment, offset, loan)


def _in_child() -> None:
    """A forked child's writes to its tensors must stay its own, as they would in ordinary memory."""
    _from_parent.extend(_for_next_child)
    for segment, mapping in {(segment, memory.obj) for segment, memory in _results()}:
        segment.copy_on_write(memoryview(mapping))


@cache
def _guard_forks() -> None:
    os.register_at_fork(before=_before_fork, after_in_parent=_for_next_child.clear, after_in_child=_in_child)
