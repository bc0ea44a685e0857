"""The distributed transport keeps a copy of the parameters in every worker, and broadcasts them in large chunks.

A worker's copies lie in flat tensors. The caller reads the model's own memory. It also keeps a *record*, a copy of what
the workers have, so that a parameter travels again only if it has changed. A GPU has no room to spare for a record of
the trainable parameters, which change on every training step anyway. Of those it keeps digests.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..._system.lifetimes import OnDrop, WeakMap, WeakValueMap
from ..._torch.operators import copy_each
from ..._torch.storage import DIGESTED_BYTES, aligned, as_bytes, differences, digests
from ..._torch.tensors import versions

_ALIGNMENT = 512
"""torch aligns its own allocations on a GPU so, and the choice of kernels depends on that."""

_LEAST_CHUNK, _MOST_CHUNK, _CHUNKS = 8 << 20, 256 << 20, 8
"""A chunk is large enough for a transfer's fixed cost to vanish, and small enough to pack in little memory."""

_FEW_BYTES = 1 << 20
"""In training on a GPU, broadcasting so much costs less than waiting to hear whether it has changed."""

_ALONE_BYTES = 1 << 20
"""On a CPU, packing a storage of this size with others would cost more than a transfer of its own."""


class FlatLocation(NamedTuple):
    """Where in which of a worker's flat tensors some bytes are."""

    number: int
    offset: int
    size: int

    def within(self, flat: dict[int, Tensor]) -> Tensor:
        return flat[self.number][self.offset : self.offset + self.size]


@dataclass(eq=False)
class _Placed:
    """What the caller knows of a storage that has a location."""

    location: FlatLocation
    lease: OnDrop
    """All who use a flat tensor hold its lease. The workers free the tensor once that is dropped."""
    record: Tensor | None = None


@dataclass
class Chunk:
    """A chunk is one broadcast: some neighbouring storages, or a part of a large one."""

    location: FlatLocation
    pieces: list[Tensor]
    placed: list[_Placed]
    """The storages that it covers. Their leases keep the workers' memory until it has been sent."""
    digests: Tensor | None = None
    """The digests of what was sent, unless there is a record of it."""

    @property
    def is_recorded(self) -> bool:
        """Whether its pieces are records. Otherwise they are the model's own memory."""
        return self.placed[0].record is not None

    def packed(self) -> Tensor:
        return self.pieces[0] if len(self.pieces) == 1 else torch.cat(self.pieces)

    def send(self, broadcast: Callable[[Tensor], None]) -> None:
        packed = self.packed()
        self.digests = None if self.is_recorded else digests(packed)
        broadcast(packed)

    def has_changed_within(self, placed: _Placed, now: Tensor) -> bool:
        """Tell whether newer digests differ where one of its storages lies."""
        assert self.digests is not None
        start = placed.location.offset - self.location.offset
        first, last = max(start, 0) // DIGESTED_BYTES, -(-(start + placed.location.size) // DIGESTED_BYTES)
        return not now[8 * first : 8 * last].equal(self.digests[8 * first : 8 * last])


class ParameterCopies:
    """The caller keeps this account of the workers' copies. A storage has one location for life."""

    def __init__(self, device: torch.device) -> None:
        self.has_run_backward = False
        """Whether there has been a backward pass since the trainable parameters were last sent."""
        self._device = device
        self._numbers = itertools.count()
        self._placed = WeakMap[UntypedStorage, _Placed]()
        self._storages = WeakValueMap[FlatLocation, UntypedStorage]()
        self._unsent: dict[_Placed, Tensor] = {}
        self._unrecorded: list[Chunk] = []
        """The chunks without a record that were sent last."""
        self._freed: list[int] = []

    def add(
        self, tensors: Sequence[Tensor], allocate: Callable[[int, int], object], send: Callable[[], None]
    ) -> "CopiedParameters":
        """Give the tensors locations. `allocate` makes a flat tensor with a number and a size in every worker.

        `send` broadcasts the changes.
        """
        # The trainable ones come first, so that they travel together.
        ordered = sorted(tensors, key=lambda tensor: not tensor.requires_grad)
        storages, placed = list(dict.fromkeys(map(Tensor.untyped_storage, ordered))), self._placed
        if new := [it for it in storages if it not in placed or placed[it].location.size != it.nbytes()]:
            number, offset = next(self._numbers), 0
            lease = OnDrop(partial(self._freed.append, number))
            allocate(number, sum(aligned(storage.nbytes(), _ALIGNMENT) for storage in new))
            for storage in new:
                placed[storage] = _Placed(location := FlatLocation(number, offset, storage.nbytes()), lease)
                self._storages[location] = storage
                offset += aligned(location.size, _ALIGNMENT)
        return CopiedParameters(tensors, {it: placed[it] for it in storages}, self, send)

    def storage_at(self, location: FlatLocation) -> UntypedStorage:
        return self._storages[location] if location.size else UntypedStorage(0, device=self._device)

    def refresh(self, recorded: dict[_Placed, Tensor], others: dict[_Placed, Tensor], is_training: bool) -> None:
        """Note which storages the workers lack, given each one's bytes. On a GPU, that takes at most one wait."""
        for placed in others:
            placed.record = None
        in_doubt = [it for it in recorded if it.record is not None and it not in self._unsent]
        has_stepped = is_training and self.has_run_backward  # That is a guess, which only spares the comparison.
        if has_stepped and others and sum(it.location.size for it in in_doubt) <= _FEW_BYTES:
            in_doubt = []
        pairs = [(it.record, recorded[it]) for it in in_doubt if it.record is not None]
        digested = [] if has_stepped or not others else [it for it in self._unrecorded if it.digests is not None]
        pairs += [(it.digests, digests(it.packed())) for it in digested if it.digests is not None]
        differ = differences(pairs).tolist()
        current = {placed for placed, differs in zip(in_doubt, differ, strict=False) if not differs}
        # They are all sent or none is, so that the chunks which were sent last have all their digests.
        if not any(differ[len(in_doubt) :]) and others.keys() == {it for chunk in digested for it in chunk.placed}:
            current.update(others)

        stale = [it for it in recorded if it not in current]
        for placed in stale:
            if placed.record is None:
                placed.record = torch.empty_like(recorded[placed])
            self._unsent[placed] = placed.record
        copy_each([self._unsent[it] for it in stale], [recorded[it] for it in stale])
        self._unsent |= {placed: own for placed, own in others.items() if placed not in current}

    def compare_later(self, own: dict[_Placed, Tensor]) -> Callable[[], bool] | None:
        """Start to compare some storages on a GPU with what was sent, and return what tells whether any differs.

        Return `None` if there is nothing to compare one of them with.
        """
        chunks = [it for it in self._unrecorded if it.digests is not None and not own.keys().isdisjoint(it.placed)]
        pairs = [(it.record, own[it]) for it in own if it.record is not None]
        if any(it.record is None for it in own.keys() - {it for chunk in chunks for it in chunk.placed}):
            return None
        count, now = len(pairs), [digests(it.packed()) for it in chunks]
        pairs += [(chunk.digests, it) for chunk, it in zip(chunks, now, strict=True) if chunk.digests is not None]
        flags = differences(pairs).to("cpu", non_blocking=True)
        arrival = torch.accelerator.current_stream(self._device).record_event()

        def has_changed() -> bool:
            if not arrival.query():
                arrival.synchronize()
            differ = flags.tolist()
            suspects = [(chunk, it) for chunk, it, differs in zip(chunks, now, differ[count:], strict=True) if differs]
            return any(differ[:count]) or any(
                chunk.has_changed_within(placed, it) for chunk, it in suspects for placed in own.keys() & chunk.placed
            )

        return has_changed

    def mark_edited(self, placed: _Placed) -> None:
        if placed.record is not None:
            self._unsent[placed] = placed.record

    def take_changes(self) -> tuple[list[Chunk], list[int]]:
        """Return the chunks to broadcast, in order of location, and the flat tensors that the workers may free."""
        chunks = list(self._chunks())
        self._unsent = {}
        if unrecorded := [it for it in chunks if not it.is_recorded]:
            self._unrecorded, self.has_run_backward = unrecorded, False
        return chunks, [self._freed.pop() for _ in range(len(self._freed))]

    def _chunks(self) -> Iterator[Chunk]:
        if not self._unsent:
            return
        total = sum(placed.location.size for placed in self._unsent)
        limit = aligned(min(max(total // _CHUNKS + (1 << 20), _LEAST_CHUNK), _MOST_CHUNK), _ALIGNMENT)
        padding = torch.zeros(_ALIGNMENT, dtype=torch.uint8, device=self._device)
        for run in self._runs():
            (number, start, _), pieces, members, size = run[0].location, list[Tensor](), list[_Placed](), 0
            for placed in run:
                rest, gap = self._unsent[placed], -placed.location.size % _ALIGNMENT
                while (room := limit - size) < len(rest):
                    yield Chunk(FlatLocation(number, start, limit), [*pieces, rest[:room]], [*members, placed])
                    rest, start, pieces, members, size = rest[room:], start + limit, [], [], 0
                pieces += [rest, padding[:gap]] if gap else [rest]
                members.append(placed)
                size += len(rest) + gap
            yield Chunk(FlatLocation(number, start, size), pieces, members)

    def _runs(self) -> list[list[_Placed]]:
        """Group the unsent storages into runs of neighbours that may share chunks."""
        runs: list[list[_Placed]] = []
        expected: object = None
        for placed in sorted((it for it in self._unsent if it.location.size), key=lambda it: it.location):
            (number, offset, size), is_recorded = placed.location, placed.record is not None
            is_alone = size >= _ALONE_BYTES and self._device.type == "cpu"
            if is_alone or (number, offset, is_recorded) != expected:
                runs.append([])
            runs[-1].append(placed)
            expected = None if is_alone else (number, aligned(offset + size, _ALIGNMENT), is_recorded)
        return runs


class CopiedParameters:
    """The distributed transport's `ParameterBuffer`."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        placed: dict[UntypedStorage, _Placed],
        copies: ParameterCopies,
        send: Callable[[], None],
    ) -> None:
        self._placed = [placed[tensor.untyped_storage()] for tensor in tensors]
        self.locations = [it.location for it in self._placed]
        self._tensors = tensors
        self._copies, self._send = copies, send
        self._bytes = {it: as_bytes(storage) for storage, it in placed.items()}
        self._versions = versions(tensors)

    def is_in_common(self, index: int) -> bool:
        return False

    def sync(self, is_for_backward: bool = False) -> None:
        # A new version spares the comparison. A fused optimizer, or a write through `.data`, makes none.
        now = versions(self._tensors)
        for placed, after, before in zip(self._placed, now, self._versions, strict=True):
            if after != before:
                self._copies.mark_edited(placed)
        pairs = zip(self._placed, self._tensors, strict=True)
        others = {
            placed: self._bytes[placed] for placed, it in pairs if it.requires_grad and not it.is_cpu and it.numel()
        }
        recorded = {placed: own for placed, own in self._bytes.items() if placed not in others}
        is_training = torch.is_grad_enabled() and not is_for_backward
        with torch.inference_mode(False), torch.no_grad():
            self._copies.refresh(recorded, others, is_training)
        self._versions = now
        self._send()
        self._copies.has_run_backward |= is_for_backward

    def check_later(self, indices: Iterable[int]) -> Callable[[], bool] | None:
        if not self._tensors or self._tensors[0].is_cpu or versions(self._tensors) != self._versions:
            return None
        self._copies.has_run_backward = True
        placed = [it for it in map(self._placed.__getitem__, indices) if it.location.size]
        return self._copies.compare_later({it: self._bytes[it] for it in placed})
