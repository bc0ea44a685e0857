"""The model's weights stay with the replicas from call to call, so that using one sends nothing."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor, UntypedStorage, nn

from .._program.instructions import Layout, MakeLeaf, MapWeights, NoteEdits, ViewWeight, first_register
from .._system.caches import remembering
from .._system.lifetimes import WeakIdentitySet
from .._torch.tensors import versions
from .segments import Input
from .team import Register, Team

_MOST_VIEWS = 2048
_LAYOUT = attrgetter("dtype"), Tensor.size, Tensor.stride, Tensor.storage_offset, Tensor.untyped_storage


@remembering(4096)
def _signature(*_: object) -> object:
    """Return an object that is the same for equal arguments, and quicker to compare."""
    return object()


class Resident:
    """A tensor on a weight's memory, as the replicas hold it."""

    __slots__ = ("data", "input", "leaf", "leaf_key", "position", "signature", "storage")

    def __init__(self, position: int, data: Register, storage: int) -> None:
        self.position, self.data = position, data
        self.storage = storage
        """The `id` of its storage."""
        self.leaf_key = 0
        self.signature = _signature(data.value[0].shape, data.value[0].dtype, data.value[0].device)
        """What stands for it in the key of a route."""
        self.leaf: Register | None = None
        """For the weight itself, the leaf of the tapes that stands for it."""
        self.input: Input | None = None
        """The weight's leaf on the tape, as an input of any segment."""


class _Mapped:
    """What the first so many replicas have of the weights."""

    def __init__(self, storages: Register, counts: list[int]) -> None:
        self.storages, self.versions = storages, counts
        self.weights: dict[Any, Resident] = {}
        self.views: dict[Any, Resident] = {}
        self.at_hand: dict[int, Resident] = {}


class Weights:
    """Some of a model's tensors, which the transport keeps up to date in every replica. Use it within a session."""

    def __init__(self, team: Team, tensors: Sequence[Tensor]) -> None:
        self.team, self.tensors = team, tensors
        self.copied = WeakIdentitySet[UntypedStorage]()
        """The storages of other tensors that have had to be sent whole. Buffers among them had better be weights."""
        self._storages = list(map(Tensor.untyped_storage, tensors))
        self._by_storage = {id(storage): position for position, storage in enumerate(self._storages)}
        self._by_identity = {id(tensor): position for position, tensor in enumerate(tensors)}
        self._addresses = [(it.data_ptr(), it.nbytes()) for it in self._storages]
        self._buffer: Any = None
        self._mapped: dict[int, _Mapped] = {}
        self._outdated: set[int] = set()
        """The ids of the storages that may have been edited since their copies were made."""
        self._has_edits = False
        self._layouts: list[Any] = []
        self.at_hand: dict[int, Resident] = {}
        """By their `id`, the weights that the running session can use without a further look."""

    def are_in_place(self) -> bool:
        """Tell whether the tensors still have the memory that they had."""
        storages = list(map(Tensor.untyped_storage, self.tensors))
        return storages == self._storages and [(it.data_ptr(), it.nbytes()) for it in storages] == self._addresses

    def refresh(self, is_for_backward: bool = False) -> None:
        """Bring the replicas' copies up to date, if they have any, and tell them which weights have been edited."""
        self.team.catch_up()
        self.team.flush()
        if self._buffer is None:
            self._buffer = self.team.transport.parameter_buffer(self.tensors)
        self.team.guarded(self._buffer.sync, is_for_backward)
        self._outdated.clear()
        self.note_edits()
        if (layouts := [list(map(ask, self.tensors)) for ask in _LAYOUT]) != self._layouts:
            self._layouts = layouts
            self.put_away()

    def check_later(self, storages: Iterable[int]) -> Callable[[], bool] | None:
        """Return the transport's `check_later` for the weights on the storages with these ids."""
        if self._outdated or self._buffer is None:
            return None
        positions = (self._by_storage[it] for it in storages if it in self._by_storage)
        check: Callable[[], bool] | None = self._buffer.check_later(positions)
        return check

    def take_out(self) -> None:
        """Have the weights at hand for a session of the team's present size."""
        mapped = self._mapped.get(self.team.size)
        self.at_hand = {} if mapped is None else mapped.at_hand

    def put_away(self) -> None:
        """Have each weight looked at again before its next use."""
        self.at_hand.clear()
        for mapped in self._mapped.values():
            mapped.at_hand.clear()

    @property
    def are_outdated(self) -> bool:
        return bool(self._outdated)

    def note_edits(self) -> None:
        """Count the weights' edits in the replicas too, so that a backward pass which needs the old values raises."""
        self._has_edits = False
        if (mapped := self._mapped.get(self.team.size)) is not None and (
            now := versions(self.tensors)
        ) != mapped.versions:
            residents = (*mapped.weights.values(), *mapped.views.values())
            edited = [it.data.number for it in residents if now[it.position] != mapped.versions[it.position]]
            mapped.versions = now
            self.team.run(NoteEdits(edited))

    def before_edit(self, storage: UntypedStorage) -> None:
        """Prepare for an edit of any memory in the caller."""
        if (position := self._by_storage.get(id(storage))) is not None:
            self._has_edits = True
            self.put_away()
            if self._buffer.is_in_common(position):
                self.team.catch_up()
            else:
                self._outdated.add(id(storage))

    def before_any_edit(self) -> None:
        for storage in self._storages:
            self.before_edit(storage)

    def has(self, tensor: object) -> bool:
        return isinstance(tensor, nn.Parameter) or id(tensor) in self._by_identity

    def is_in_common(self, storage: UntypedStorage) -> bool:
        """Tell whether the workers read this very memory."""
        return (position := self._by_storage.get(id(storage))) is not None and self._buffer.is_in_common(position)

    def resident(self, tensor: Tensor, storage: UntypedStorage) -> Resident | None:
        """Return how the replicas hold a tensor on this storage, or `None` if it has to be sent."""
        if (position := self._by_storage.get(id(storage))) is None or id(storage) in self._outdated:
            return None
        if tensor.is_conj() or tensor.is_neg() or storage.data_ptr() != self._addresses[position][0]:
            return None
        if self._has_edits:
            self.note_edits()
        own = self._by_identity.get(id(tensor))
        key = id(storage), own, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        mapped = self._mapping()
        known = mapped.views if own is None else mapped.weights
        if (resident := known.get(key)) is None:
            if len(mapped.views) == _MOST_VIEWS:
                mapped.views.clear()
            layout = Layout(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
            data = self.team.keep(ViewWeight(mapped.storages.number, position, layout))
            resident = known[key] = Resident(position if own is None else own, data, id(storage))
        if resident.leaf is None and own is not None and tensor.requires_grad:
            resident.leaf = self.team.keep(MakeLeaf(resident.data.number))
            resident.leaf_key = id(resident.leaf.value[0])
        if own is not None:
            self.at_hand = mapped.at_hand
            self.at_hand[id(tensor)] = resident
        return resident

    def forget_from(self, serial: int) -> None:
        """Forget what the instructions from this one on have made, which a worker has skipped."""
        self.put_away()
        lost = first_register(serial)
        self._mapped = {size: it for size, it in self._mapped.items() if it.storages.number < lost}
        for known in (table for it in self._mapped.values() for table in (it.weights, it.views)):
            for key, resident in [*known.items()]:
                if resident.data.number >= lost:
                    del known[key]
                elif resident.leaf is not None and resident.leaf.number >= lost:
                    resident.leaf = resident.input = None

    def _mapping(self) -> _Mapped:
        if (mapped := self._mapped.get(self.team.size)) is None:
            storages = self.team.keep(MapWeights(self._buffer.locations))
            mapped = self._mapped[self.team.size] = _Mapped(storages, versions(self.tensors))
        return mapped
