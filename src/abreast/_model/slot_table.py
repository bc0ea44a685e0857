"""The caller's record of the model's slots: the places whose values change with every call.

Their values travel with the call, like arguments and outputs, so that no new snapshot is needed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from .._batch.leaves import Mark, is_atom
from .._batch.tree import flatten
from .._errors import USE_A_SUBMODULE, CannotSplit
from .._replica.slots import Edited, Place, Withheld, fits_a_slot, is_storable, put
from .record import ModelRecord
from .watch import Change, Edits

_IDLE_CALLS = 8
"""After this many calls that read a stored tensor and leave it as it is, it is a cache, and joins the snapshot."""


class State(NamedTuple):
    """The slots at the start of a call."""

    places: dict[str, Place]
    carried: dict[str, Any]
    """The values that count as arguments: those without tensors, and those that `forward` reads."""
    withheld: dict[str, Withheld]


@dataclass
class _Slot:
    place: Place
    is_read: bool = False
    last_seen: int = 0
    idle_calls: int = 0


class Stored:
    def __init__(self) -> None:
        self._slots: dict[str, _Slot] = {}
        self._keys: set[tuple[int, Any]] = set()

    def __len__(self) -> int:
        return len(self._slots)

    def add(self, place: Place, name: str, is_read: bool = False) -> None:
        if (id(place.holder), place.key) not in self._keys:
            while name in self._slots:
                name += " "
            self._slots[name] = _Slot(place, is_read)
            self._keys.add((id(place.holder), place.key))

    def claims(self, original: ModelRecord, change: Change) -> bool:
        """Whether a change that the user has made needs no snapshot. No snapshot could carry a tensor's graph."""
        if change.key is None:
            return False
        is_variable = isinstance(change.holder, FunctionType)
        if isinstance(change.after, Tensor) and not (change.after.is_leaf or is_variable) and fits_a_slot(change):
            place = Place.of(change)
            self.add(place, original.name_of_place(place))
        return (id(change.holder), change.key) in self._keys

    def note_reading(self, name: str) -> None:
        """Layers of one class do alike, and finding out one at a time would take a restart for each."""
        read = self._slots[name].place
        for slot in self._slots.values():
            slot.is_read |= (type(slot.place.holder), slot.place.key) == (type(read.holder), read.key)

    def drop_stale(self, original: ModelRecord) -> None:
        """Give up the slots that have left the model, and the idle ones, which need a new snapshot."""
        for name, slot in list(self._slots.items()):
            if slot.is_read:
                seen = id(slot.place.get())
                slot.last_seen, slot.idle_calls = seen, (slot.idle_calls + 1) * (seen == slot.last_seen)
            if slot.idle_calls > _IDLE_CALLS or not original.holds(slot.place):
                original.is_current &= not slot.idle_calls
                self.drop(name)

    def drop(self, name: str) -> None:
        place = self._slots.pop(name).place
        self._keys.remove((id(place.holder), place.key))

    def state(self) -> State:
        state = State({name: slot.place for name, slot in self._slots.items()}, {}, {})
        for name, slot in self._slots.items():
            if slot.place.key is None:  # A list, which is in the snapshot.
                state.withheld[name] = Withheld(None, [Mark.UNCHANGED])
                continue
            value = slot.place.get()
            if not is_storable(value):
                raise CannotSplit(f"forward() writes to {name}", USE_A_SUBMODULE)
            leaves, structure = flatten(value)
            if slot.is_read or not any(isinstance(leaf, Tensor) for leaf in leaves):
                state.carried[name] = value
            else:
                state.withheld[name] = Withheld(
                    structure, [Mark.ABSENT if isinstance(x, Tensor) else x for x in leaves]
                )
        return state

    def write(self, values: Mapping[str, Any], original: ModelRecord) -> Edits:
        """Store what a call has left in the slots. Returns what the replicas need for recomputing a checkpoint."""
        edits, lists = Edits(), []
        with original.unnoticed():
            for name, value in values.items():
                place = self._slots[name].place
                if place.key is None:
                    lists.append((place.holder, *value))
                elif isinstance(value, Edited):
                    _write_in_place(place, value.value)
                elif value is not Mark.UNCHANGED:
                    put(place.entries, place.key, value)
                    if is_atom(value) and value is not Mark.ABSENT and not place.is_item:
                        edits.attributes[original.slot_of(place).holder, place.key] = value
        for items, is_kept, more in lists:
            items[len(items) if is_kept else 0 :] = more
        return edits


def _write_in_place(place: Place, new: Tensor) -> None:
    """Give a slot's tensor its new values under every name that it has, unless that would have to go into a graph."""
    old = place.get()
    if old.requires_grad or new.requires_grad:
        put(place.entries, place.key, new)
    elif (old.shape, old.dtype) == (new.shape, new.dtype):
        old.data.copy_(new)
    else:
        old.data = new
