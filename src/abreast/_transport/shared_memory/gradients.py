"""The weights' gradients exist once, in shared memory, where the replicas add theirs as they appear.

The total is divided into pieces. Each piece goes round the replicas in a fixed order, which makes the sum repeatable,
and different pieces start at different replicas, so that all can add at once. A replica keeps a gradient only until it
has had its turn at every piece of it. Large layers with few rows make no gradient of their own at all: see
`factors.py`. The total becomes the parameters' `.grad` without a copy, and only if the whole pass has succeeded.
"""

import marshal
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._torch.modes import without_function_modes
from ..._torch.operators import add_each, copy_each
from ..._torch.storage import aligned, strides_of_clone
from ..interface import Contribution, FactorRows, WorkerEnds
from . import lending
from .collectives import SharedPeers, fence
from .factors import SMALLEST_FACTORED_BYTES, Factors, FactorWriter, add_own_slice, is_worth_factoring
from .scratch import Region
from .segment import SharedSegment, tensor_in

TOTALS = 3
"""One total stays in `.grad` while gradients accumulate, and a second is added to it. A third is only copied from."""

_PIECE_BYTES = 1 << 18
_SMALLEST_HOOKED_BYTES = 1 << 16
_SMALLEST_LENT_BYTES = 1 << 14
_LEAST_BUDGET = 4 << 20


class _Entry(NamedTuple):
    """Where one gradient lies in the total."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Piece(NamedTuple):
    """A part of one gradient, which the replicas take turns to add to."""

    weight: int
    first: int
    """The replica whose turn comes first."""
    bounds: tuple[int, int, int] | None
    """The axis, start and length within the gradient, unless the piece is all of it."""

    def of(self, gradient: Tensor) -> Tensor:
        return gradient if self.bounds is None else gradient.narrow(*self.bounds)


class SharedGradientSum:
    """The shared-memory transport's `GradientSum`."""

    def __init__(
        self,
        totals: Sequence[SharedSegment],
        peers: SharedPeers,
        factors: Region,
        weights: Sequence[Tensor],
        workers: WorkerEnds | None,
    ) -> None:
        replicas, self._workers = peers.size, workers
        self._totals, self._peers, self._region, self._replicas = totals, peers, factors, replicas
        self._entries: list[_Entry] = []
        self._sizes = [weight.nbytes for weight in weights]
        self._size = 0
        for weight in weights:
            self._entries.append(_Entry(self._size, weight.dtype, tuple(weight.shape), strides_of_clone(weight)))
            self._size += aligned(weight.nbytes)
        self._pieces: list[_Piece] = []
        self._pieces_of: list[slice] = []
        for index in range(len(weights)):
            self._pieces_of.append(slice(len(self._pieces), len(self._pieces) + len(own := self._divide(index))))
            self._pieces += own
        self._positions = np.array([(peers.rank - piece.first) % replicas for piece in self._pieces], np.int64)
        self._budget = max(_LEAST_BUDGET, self._size // (2 * replicas))
        """A replica that holds more bytes of gradients than this waits for its turns before it makes more."""
        self.factorable = frozenset(
            index
            for index, it in enumerate(weights)
            if it.ndim == 2 and it.dtype in (torch.float32, torch.float64) and it.nbytes >= SMALLEST_FACTORED_BYTES
        )
        self._views: dict[int, tuple[SharedSegment, list[Tensor], list[Tensor]]] = {}

    def _divide(self, index: int) -> list[_Piece]:
        (offset, _, shape, strides), size = self._entries[index], self._sizes[index]
        first, count = offset // _PIECE_BYTES, min(size // _PIECE_BYTES, self._replicas)
        if count < 2:
            return [_Piece(index, first % self._replicas, None)]
        axis = max(range(len(shape)), key=lambda axis: strides[axis] * (shape[axis] > 1))
        ends = [shape[axis] * at // count for at in range(count + 1)]
        return [
            _Piece(index, (first + at) % self._replicas, (axis, ends[at], ends[at + 1] - ends[at]))
            for at in range(count)
        ]

    def _turns_in(self, buffer: int) -> "np.ndarray[tuple[int], np.dtype[np.int64]]":
        """Return, for each piece, twice the number of turns that have been taken, plus one once it has been written."""
        memory = self._totals[buffer].memory(self._size + 8 * len(self._pieces))
        return np.frombuffer(memory, np.int64, len(self._pieces), self._size)

    def reserve(self) -> int:
        buffer = lending.first_free(self._totals) or 0
        if self._workers is not None and lending.is_inherited(self._totals[buffer]):
            self._workers.call_everywhere("replace_segment", "totals", buffer, SharedSegment())
        self._totals[buffer].grow(self._size + 8 * len(self._pieces))
        self._turns_in(buffer)[:] = 0
        return buffer

    @contextmanager
    def reducing(self, weights: Sequence[Tensor], buffer: int, is_uniform: bool) -> Iterator[None]:
        segment = self._totals[buffer]
        if buffer not in self._views or self._views[buffer][0] is not segment:
            wholes = [tensor_in(segment.memory(self._size), *entry) for entry in self._entries]
            self._views[buffer] = segment, wholes, [piece.of(wholes[piece.weight]) for piece in self._pieces]
        _, self._wholes, self._targets = self._views[buffer]
        self._turns, self._due = self._turns_in(buffer), np.full(len(self._pieces), -1)
        self._held: dict[int, Tensor] = {}
        """The gradients that wait for this replica's turn at some of their pieces."""
        self._added = [False] * len(weights)
        self._factors: FactorWriter | None = None
        hooked = [
            at for at, size in enumerate(self._sizes) if size >= _SMALLEST_HOOKED_BYTES and self._size > self._budget
        ]
        hooks = [weights[at].register_post_accumulate_grad_hook(partial(self._on_gradient, at)) for at in hooked]
        self._peers.while_waiting = self._take_turns
        try:
            yield
        finally:
            self._peers.while_waiting, self._held, self._factors = None, {}, None
            for hook in hooks:
                hook.remove()

    def choose_factored(self, rows: Mapping[int, FactorRows]) -> Collection[int]:
        entries = {index: self._entries[index] for index in sorted(rows)}
        chosen = {
            index: (entry.shape, entry.dtype, rows[index])
            for index, entry in entries.items()
            if is_worth_factoring(entry.shape, rows[index], self._replicas)
        }
        self._factors = FactorWriter(self._region, chosen) if chosen else None
        return chosen.keys()

    def add_factors(self, index: int, left: Tensor, right: Tensor) -> None:
        assert self._factors is not None
        self._factors.add(index, left, right)

    def _on_gradient(self, index: int, weight: Tensor) -> None:
        # A gradient may come in several parts, as under reentrant checkpointing. The later ones wait for the end.
        if not self._added[index] and (gradient := weight.grad) is not None and not gradient.is_sparse:
            weight.grad, self._added[index] = None, True
            self._enter(index, gradient, 0)
            del gradient
            self._take_turns()
            # If all are waiting, a replica whose turn comes earlier has no such gradient yet, and may never have.
            if not self._is_within_budget():
                self._peers.wait_until(lambda: self._is_within_budget() or self._peers.is_everyone_waiting())

    def _is_within_budget(self) -> bool:
        return sum(self._sizes[index] for index in self._held) <= self._budget

    def _enter(self, index: int, gradient: Tensor | None, lap: int) -> None:
        """Queue for a turn at each piece of a weight. Without a gradient, the turn is only passed on."""
        pieces = self._pieces_of[index]
        self._due[pieces] = self._positions[pieces] + lap * self._replicas
        if gradient is not None:
            self._held[index] = gradient

    def _take_turns(self) -> None:
        """Add to every piece at which it is this replica's turn, without waiting for any other."""
        if not len(ready := np.flatnonzero(self._turns >> 1 == self._due)):
            return
        fence()
        turns, copies, additions = self._turns[ready].tolist(), ([], []), ([], [])  # type: ignore[var-annotated]
        with torch.no_grad(), without_function_modes():
            for at, number in enumerate(ready.tolist()):
                piece = self._pieces[number]
                if (gradient := self._held.get(piece.weight)) is not None:
                    targets, sources = additions if turns[at] & 1 else copies
                    targets.append(self._targets[number])
                    sources.append(piece.of(gradient))
                    turns[at] |= 1
            copy_each(*copies)
            add_each(*additions)
        fence()
        self._turns[ready], self._due[ready] = np.array(turns) + 2, -1
        self._peers.wake((self._peers.rank + 1) % self._replicas)
        for index in {self._pieces[number].weight for number in ready.tolist()}:
            if (pieces := self._pieces_of[index]).stop - pieces.start == 1 or self._due[pieces].max() < 0:
                self._held.pop(index, None)

    def contribute(self, gradients: Sequence[Tensor | None], are_own: bool) -> Contribution:
        peers, added = self._peers, self._added
        given = {index: gradient.detach() for index, gradient in enumerate(gradients) if gradient is not None}
        sparse = {index: given.pop(index) for index in [*given] if given[index].is_sparse}
        late = {index: given.pop(index) for index in [*given] if added[index]}
        for index, gradient in given.items():
            self._enter(index, gradient, 0)
            added[index] = True
        self._take_turns()

        factors = [tuple(it) for it in self._factors.written.values()] if self._factors else []
        reports = peers.exchange("gradients", marshal.dumps((bytes(added), list(late), factors)))
        distinct = [marshal.loads(report) for report in dict.fromkeys(reports)]
        is_dense = list(map(any, zip(*(report[0] for report in distinct), strict=True)))
        if len(distinct) > 1:
            for index in (index for index, own in enumerate(added) if is_dense[index] and not own):
                self._enter(index, None, 0)
        self._finish_lap()
        second_lap = {index for report in distinct for index in report[1]}
        for index in second_lap:
            self._enter(index, late.get(index), 1)
        self._finish_lap()

        factored: dict[int, list[Factors]] = {}
        for own in (Factors(*it) for report in distinct for it in report[2]):
            factored.setdefault(own.weight, []).append(own)
        if any(is_dense[index] for index in factored):
            peers.exchange("dense gradients", b"")  # Other replicas may still be adding theirs.
        totals = {index: (self._wholes[index], not is_dense[index]) for index in factored}
        add_own_slice(self._region.segment, factored, totals, peers.rank, self._replicas)
        return Contribution([own or index in factored for index, own in enumerate(is_dense)], sparse)

    def _finish_lap(self) -> None:
        self._take_turns()
        if self._due.max(initial=-1) >= 0:
            self._peers.wait_until(lambda: bool(self._due.max() < 0))

    def collect(self, buffer: int, present: Sequence[bool]) -> list[Tensor | None]:
        if self._peers.rank:
            return []
        return [self._for_user(buffer, index) if is_there else None for index, is_there in enumerate(present)]

    def _for_user(self, buffer: int, index: int) -> Tensor:
        """A small gradient is copied, so that keeping it does not keep the total from being used again."""
        if (size := self._sizes[index]) < _SMALLEST_LENT_BYTES or buffer == TOTALS - 1:
            return self._wholes[index].clone()
        offset, *layout = self._entries[index]
        return tensor_in(lending.lend(self._totals[buffer], offset, size), 0, *layout)  # type: ignore[arg-type]
