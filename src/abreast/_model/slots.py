"""A *slot* is a place on a model in which `forward` stores values, such as a KL term or a counter.

To a replica, slots are further arguments and outputs: it is given their values with a call, reports them afterwards,
and keeps nothing. A stored tensor is usually never read again, so it is withheld until `forward` is found to read it.
"""

from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._batch.leaves import Mark, is_atom, is_portable
from .._batch.tree import TreeSpec, flatten
from .scopes import scope_of
from .watch import Change


class BoundSlot(NamedTuple):
    """This is a slot in one copy of the model: an attribute, an item, a whole list or a variable."""

    holder: Any
    is_item: bool
    key: Any
    """`None` for all of a list."""

    @classmethod
    def of(cls, change: Change) -> "BoundSlot":
        return cls(change.holder, not change.is_attribute, change.key)

    @property
    def entries(self) -> Any:
        if isinstance(self.holder, FunctionType):
            return scope_of(self.holder, self.key)
        return self.holder if self.is_item else vars(self.holder)

    def get(self) -> Any:
        return self.entries.get(self.key, Mark.ABSENT)

    def unbind(self, indices: Mapping[int, int]) -> "Slot":
        """Return the same slot for any copy. `indices` are those of the snapshot's objects, by their `id`."""
        is_module = isinstance(self.key, nn.Module)
        return Slot(indices[id(self.holder)], self.is_item, indices[id(self.key)] if is_module else self.key, is_module)


class Slot(NamedTuple):
    """This names a slot in any copy of the model, by the indices of the snapshot's objects."""

    holder: int
    is_item: bool
    key: Any
    is_key_an_object: bool = False
    """A hook may keep what it sees under its module."""

    def bind(self, objects: Sequence[Any]) -> BoundSlot:
        return BoundSlot(objects[self.holder], self.is_item, objects[self.key] if self.is_key_an_object else self.key)


class Withheld(NamedTuple):
    """This is a slot's value without its tensors."""

    tree_spec: TreeSpec
    leaves: list[Any]
    """With `Mark.ABSENT` for each tensor."""


class Edited(NamedTuple):
    """This is the new value of a slot's tensor that `forward` has edited in place."""

    value: Tensor


def logs_among(slots: Mapping[str, BoundSlot]) -> dict[str, list[Any]]:
    """Return the *logs*: the slots that are whole lists."""
    return {name: slot.holder for name, slot in slots.items() if slot.key is None}


def fits_a_slot(change: Change) -> bool:
    if isinstance(change.holder, type):
        return False
    if change.key is None:
        return type(change.holder) is list and is_storable(change.after[len(change.before) :])
    return (is_atom(change.key) or isinstance(change.key, nn.Module)) and is_storable((change.before, change.after))


def is_storable(value: object) -> bool:
    return all(is_portable(leaf) and not isinstance(leaf, nn.Parameter) for leaf in flatten(value)[0])


def put(entries: Any, key: Any, value: Any) -> None:
    if key is None:
        entries[:] = value
    elif value is Mark.ABSENT:
        entries.pop(key, None)
    else:
        entries[key] = value
