"""A replica is lent the values of the slots for one pass, and finds out which of them the pass has written."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import is_
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._batch.leaves import Mark, is_atom
from .._batch.tree import TreeSpec, flatten, unflatten
from .._errors import USE_A_SUBMODULE, CannotSplit, Lesson
from .._model.slots import BoundSlot, Slot, Withheld, fits_a_slot, is_storable, put
from .._model.watch import Change
from .._system.identity import starts_with


def new_slots(
    changes: Sequence[Change], objects: Sequence[Any], name_of: Callable[[Change], str], may_resize: Sequence[Tensor]
) -> CannotSplit:
    """Return the error for writes outside the known slots. It names the most troublesome one."""
    indices = {id(obj): index for index, obj in enumerate(objects)}
    resized = {id(it): slot for it in changes if (slot := _only_slot_of(it.holder, objects, may_resize))}
    misfits = [it for it in changes if id(it) not in resized and not (_is_known(it, indices) and fits_a_slot(it))]
    culprit = (misfits or changes)[0]
    slots = [BoundSlot.of(change).unbind(indices) for change in changes if _is_known(change, indices)]
    lesson = Lesson(
        written_slots=[*slots, *resized.values()], resized_slots=[*resized.values()], is_portable=not misfits
    )
    if isinstance(culprit.holder, Tensor):
        return CannotSplit(
            f"forward() changes the shape, the memory or the requires_grad of {name_of(culprit)}",
            "If only its first call does so, call the model once before parallelize(). Otherwise assign a new tensor "
            "to that attribute.",
            lesson=lesson,
        )
    return CannotSplit(f"forward() writes to {name_of(culprit)}", USE_A_SUBMODULE, lesson=lesson)


def _is_known(change: Change, indices: Mapping[int, int]) -> bool:
    return id(change.holder) in indices and (not isinstance(change.key, nn.Module) or id(change.key) in indices)


def _only_slot_of(tensor: object, objects: Sequence[Any], tensors: Sequence[Tensor]) -> Slot | None:
    """Return the place of one of `tensors`, if it is a buffer whose memory can be reached in no other way."""
    if not isinstance(tensor, Tensor) or tensor.requires_grad or not is_storable(tensor):
        return None
    if [id(it) for it in tensors if it.untyped_storage() is tensor.untyped_storage()] != [id(tensor)]:
        return None
    slots: list[Slot | None] = []
    for index, obj in enumerate(objects):
        if isinstance(obj, list | tuple | dict):
            entries = obj.items() if isinstance(obj, dict) else enumerate(obj)
            slots += [Slot(index, True, key) if isinstance(obj, dict) else None for key, it in entries if it is tensor]
        slots += [Slot(index, False, key) for key, it in getattr(obj, "__dict__", {}).items() if it is tensor]
    return slots[0] if len(slots) == 1 else None


def slot_of(change: Change, objects: Sequence[Any]) -> Slot:
    return BoundSlot.of(change).unbind({id(obj): index for index, obj in enumerate(objects)})


def changes_nothing(change: Change) -> bool:
    """Tell whether an undone change has set an attribute to a method or object that it gives anyway.

    Code that swaps a method for the time of a call leaves such a change behind.
    """
    if not change.is_attribute or is_storable(change.after):
        return False
    now = getattr(change.holder, change.key, None)
    return now is change.after or (isinstance(now, MethodType) and now == change.after)


class SlotValues:
    """These are the slots of one call in one replica."""

    def __init__(self, objects: Sequence[Any], slots: Mapping[str, Slot]) -> None:
        self._slots = slots
        places = {name: slot.bind(objects) for name, slot in slots.items()}
        self._places = {name: (place.entries, place.key) for name, place in places.items()}
        self._read: list[str] = []
        self.after: dict[str, Any] = {}
        """The values at the end of the last `holding`. For a list, whether it kept its items, and the new ones."""

    def unreadable(self, name: str, withheld: Withheld) -> Any:
        leaves = [_Unreadable(name, self._read) if leaf is Mark.ABSENT else leaf for leaf in withheld.leaves]
        return unflatten(leaves, withheld.tree_spec)

    @contextmanager
    def holding(self, values: Mapping[str, Any]) -> Iterator[None]:
        """Put `values` in their slots, and afterwards put back what was there."""
        places = {name: place for name, place in self._places.items() if name in values}
        resting = {name: _get(*place) for name, place in places.items()}
        for name, place in places.items():
            if place[1] is not None:
                put(*place, values[name])
        try:
            yield
        finally:
            self.after = {name: _take_back(*place, resting[name]) for name, place in places.items()}
            if self._read:  # Even if `forward` has caught the error.
                _Unreadable(self._read[0], []).refuse()

    def written(self, given: Mapping[str, Any], edited: Mapping[str, Any]) -> dict[str, Any]:
        """Return what has become of the `given` values."""
        written: dict[str, Any] = {}
        for name, value in self.after.items():
            if self._places[name][1] is None or value is not given[name] or is_atom(value):
                written[name] = value
            else:
                written[name] = edited.get(name, Mark.UNCHANGED)
        return written

    def refuse_edited(self, given: Mapping[str, Any], before: Mapping[str, tuple[list[Any], TreeSpec]]) -> None:
        """Raise if one of the `given` containers no longer has the leaves and tree_spec of `before`."""
        for name, old in before.items():
            if self.after[name] is given[name] and _has_changed(given[name], *old):
                cause = f"forward() edits {name}, which an earlier call has stored"
                raise CannotSplit(cause, USE_A_SUBMODULE, lesson=Lesson(edited_slot=name))

    def rewritten(self, before: Mapping[str, tuple[list[Any], TreeSpec]]) -> list[tuple[Slot, Any]]:
        """Return the slots whose values no longer have the leaves and tree_spec of `before`, each with what is new."""
        rewritten = []
        for name, old in before.items():
            (entries, key), value = self._places[name], self.after[name]
            if key is None and (more := value[1][0 if value[0] else len(entries) :]):
                rewritten.append((self._slots[name], more))
            elif key is not None and _has_changed(value, *old):
                rewritten.append((self._slots[name], value))
        return rewritten


def _has_changed(value: Any, old_leaves: list[Any], old_spec: TreeSpec) -> bool:
    leaves, tree_spec = flatten(value)
    return tree_spec != old_spec or not all(map(is_, leaves, old_leaves))


def refuse_unreadable(leaves: Collection[Any]) -> None:
    for leaf in leaves:
        if isinstance(leaf, _Unreadable):
            leaf.refuse()


def _get(entries: Any, key: Any) -> Any:
    return list(entries) if key is None else entries.get(key, Mark.ABSENT)


def _take_back(entries: Any, key: Any, resting: Any) -> Any:
    """Put back a slot's resting value, and return what the pass has left there."""
    if key is not None:
        value = entries.get(key, Mark.ABSENT)
        put(entries, key, resting)
        return value
    start = len(resting) if (is_kept := starts_with(entries, resting)) else 0
    new, entries[start:] = entries[start:], resting[start:]
    return is_kept, new


class _Unreadable(Tensor):
    """This stands for a withheld tensor. It passes for one, until anything is done with it."""

    slot: tuple[str, list[str]]

    def __new__(cls, name: str, read: list[str]) -> "_Unreadable":
        tensor = torch.empty(0, device="cpu").as_subclass(cls)
        tensor.slot = name, read
        return tensor

    def refuse(self) -> NoReturn:
        name, read = self.slot
        read.append(name)
        cause = f"forward() reads {name}, which an earlier call has stored"
        raise CannotSplit(cause, USE_A_SUBMODULE, lesson=Lesson(read_slot=name)) from None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(leaf for leaf in flatten((args, kwargs))[0] if isinstance(leaf, cls)).refuse()
