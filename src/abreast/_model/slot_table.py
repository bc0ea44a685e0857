"""The slot table is the caller's list of a model's slots, whose values change with every call.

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
from .record import ModelRecord
from .slots import BoundSlot, Edited, Withheld, fits_a_slot, is_storable, put
from .watch import Change, Edits

_IDLE_CALLS = 8
"""After this many calls that read a stored tensor and leave it as it is, it is a cache, and joins the snapshot."""


class SlotState(NamedTuple):
    """This is what the slots hold at the start of a call."""

    slots: dict[str, BoundSlot]
    carried: dict[str, Any]
    """The values that count as arguments: those without tensors, and those that `forward` reads."""
    withheld: dict[str, Withheld]


@dataclass
class _Usage:
    """This is what the calls so far have done with one slot."""

    slot: BoundSlot
    is_read: bool = False
    last_seen: int = 0
    idle_calls: int = 0


class SlotTable:
    """The table knows each slot by the name that a user would give it. It outlives the model's snapshots."""

    def __init__(self) -> None:
        self._slots: dict[str, _Usage] = {}
        self._keys: set[tuple[int, Any]] = set()

    def __len__(self) -> int:
        return len(self._slots)

    def by_name(self) -> dict[str, BoundSlot]:
        return {name: usage.slot for name, usage in self._slots.items()}

    def add(self, slot: BoundSlot, name: str, is_read: bool = False) -> None:
        if (id(slot.holder), slot.key) not in self._keys:
            while name in self._slots:
                name += " "
            self._slots[name] = _Usage(slot, is_read)
            self._keys.add((id(slot.holder), slot.key))

    def claims(self, record: ModelRecord, change: Change) -> bool:
        """Tell whether a user's change is to a slot. A tensor with a graph makes one: no snapshot can carry it."""
        if change.key is None:
            return False
        is_variable = isinstance(change.holder, FunctionType)
        if isinstance(change.after, Tensor) and not (change.after.is_leaf or is_variable) and fits_a_slot(change):
            slot = BoundSlot.of(change)
            self.add(slot, record.name_of_slot(slot))
        return (id(change.holder), change.key) in self._keys

    def note_reading(self, name: str) -> None:
        """Stop withholding a slot, and the same one of every layer of that class, to spare a restart for each."""
        read = self._slots[name].slot
        for usage in self._slots.values():
            usage.is_read |= (type(usage.slot.holder), usage.slot.key) == (type(read.holder), read.key)

    def drop_stale(self, record: ModelRecord) -> bool:
        """Give up the slots that have left the model, and the idle ones. Tell whether that calls for a new snapshot."""
        needs_snapshot = False
        for name, usage in list(self._slots.items()):
            if usage.is_read:
                seen = id(usage.slot.get())
                usage.last_seen, usage.idle_calls = seen, (usage.idle_calls + 1) * (seen == usage.last_seen)
            if usage.idle_calls > _IDLE_CALLS or not record.holds(usage.slot):
                needs_snapshot |= bool(usage.idle_calls)
                self.drop(name)
        return needs_snapshot

    def drop(self, name: str) -> None:
        slot = self._slots.pop(name).slot
        self._keys.remove((id(slot.holder), slot.key))

    def state(self) -> SlotState:
        state = SlotState(self.by_name(), {}, {})
        for name, usage in self._slots.items():
            if usage.slot.key is None:  # A log, of which each replica has a copy.
                state.withheld[name] = Withheld(None, [Mark.UNCHANGED])
                continue
            value = usage.slot.get()
            if not is_storable(value):
                raise CannotSplit(f"forward() writes to {name}", USE_A_SUBMODULE)
            leaves, structure = flatten(value)
            if usage.is_read or not any(isinstance(leaf, Tensor) for leaf in leaves):
                state.carried[name] = value
            else:
                state.withheld[name] = Withheld(
                    structure, [Mark.ABSENT if isinstance(x, Tensor) else x for x in leaves]
                )
        return state

    def write(self, values: Mapping[str, Any], record: ModelRecord) -> Edits:
        """Store what a call has left in the slots, and return what the replicas need for recomputing a checkpoint."""
        edits, lists = Edits(), []
        with record.unnoticed():
            for name, value in values.items():
                slot = self._slots[name].slot
                if slot.key is None:
                    lists.append((slot.holder, *value))
                elif isinstance(value, Edited):
                    _write_in_place(slot, value.value)
                elif value is not Mark.UNCHANGED:
                    put(slot.entries, slot.key, value)
                    if is_atom(value) and value is not Mark.ABSENT and not slot.is_item:
                        edits.attributes[record.unbind(slot).holder, slot.key] = value
        for items, is_kept, more in lists:
            items[len(items) if is_kept else 0 :] = more
        return edits


def _write_in_place(slot: BoundSlot, new: Tensor) -> None:
    """Give a slot's tensor its new values under every name that it has, unless that would have to go into a graph."""
    old = slot.get()
    if old.requires_grad or new.requires_grad:
        put(slot.entries, slot.key, new)
    elif (old.shape, old.dtype) == (new.shape, new.dtype):
        old.data.copy_(new)
    else:
        old.data = new
