"""A watch notices what has changed in a model since it was last looked at, cheaply enough to run on every call.

The caller watches the model, to keep the replicas up to date. Each replica watches its copy, to learn what
`forward` wrote.
"""

import pickle
from array import array
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from operator import attrgetter, delitem, is_, setitem
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._batch.leaves import Mark, is_atom, is_ordinary
from .._system.identity import starts_with
from .._torch.device_contents import PackedContents
from .._torch.private import is_operator
from .._torch.rng import is_generator, set_state_of, state_of
from .contents import Contents, Loans
from .references import SavedReferences
from .scopes import is_importable, scopes_of
from .tensors import first_users, is_weight

_MISSING = Mark.ABSENT
_PYTHONS_OWN = ("__slotnames__", "__annotations__", "__warningregistry__")
"""Python adds these to classes and globals by itself."""
_NO_STATE_IN_ATTRIBUTES = (FunctionType, MethodType, OrderedDict)
_OPAQUE = (np.ndarray, bytearray, array, Iterator)
_PLAIN_ARRAYS = (np.ndarray, np.memmap, bytearray, array)
_GEOMETRY = (Tensor.data_ptr, attrgetter("shape"), Tensor.stride, attrgetter("dtype"))
_requires_grad = attrgetter("requires_grad")


@dataclass
class Edits:
    """Edits are the changes that can be carried from one copy of a model to another without a new snapshot."""

    attributes: dict[tuple[int, str], Any] = field(default_factory=dict)
    """New flags, numbers and strings, by the index of their object and their name."""
    contents: dict[int, bytes] = field(default_factory=dict)
    """The new bytes of buffers, by the index of the first tensor on their storage."""
    generators: dict[int, bytes] = field(default_factory=dict)
    """The new states of the model's own random generators, by the index of their object."""
    lists: dict[int, tuple[int, list[Any]]] = field(default_factory=dict)
    """By the index of each log, a position and all the items from there on. Only the caller sends these."""
    packed: list[PackedContents] = field(default_factory=list)
    """The new bytes of buffers on a GPU. They are written in order, after `contents`."""

    def update(self, later: "Edits") -> None:
        for index, (start, items) in later.lists.items():
            first, earlier = self.lists.get(index, (start, []))
            self.lists[index] = min(first, start), earlier[: max(start - first, 0)] + items
        self.attributes.update(later.attributes)
        if later.contents and any(later.contents.keys() & it.sizes for it in self.packed):
            self.bring_to_host()
        self.contents.update(later.contents)
        self.generators.update(later.generators)
        latest = {tuple(it.sizes): it for it in self.packed if it.sizes}
        self.packed = [*(it for it in self.packed if it.sizes and latest[tuple(it.sizes)] is it), *later.packed]

    def bring_to_host(self) -> None:
        """Move what is `packed` to `contents`."""
        while self.packed:
            self.contents.update(self.packed.pop(0).on_host())


class Change(NamedTuple):
    """A change is one difference that a watch has found, with the values before and after it."""

    holder: Any
    """The object or tensor that changed. For a global or a closure, a function that uses it."""
    key: Any = None
    """The attribute, item or variable that changed, unless `holder` changed as a whole."""
    before: Any = _MISSING
    after: Any = _MISSING
    is_attribute: bool = False


@dataclass
class Changes:
    """This holds all that a watch has found, sorted by whether it can be carried to another copy as edits."""

    edits: Edits = field(default_factory=Edits)
    edited: list[Change] = field(default_factory=list)
    """The attributes in `edits`, with their earlier values."""
    others: list[Change] = field(default_factory=list)
    """The changes that `edits` cannot express."""
    can_be_undone: bool = True


class _Container(NamedTuple):
    """A container holds references, all of which the watch compares by identity."""

    entries: Any
    holder: Any
    instance: int | None = None
    """The index of the object whose `__dict__` this is."""


class Watch:
    """A watch detects changes to `tensors`, and to the containers and attributes among `objects`.

    It does not read the contents of the tensors whose indices are in `shared`, or in `loans`.
    """

    def __init__(
        self, objects: Sequence[Any], tensors: Sequence[Tensor], shared: Collection[int], loans: Loans | None = None
    ) -> None:
        self._objects = objects
        containers = {id(container.entries): container for container in reversed(list(_containers_in(objects)))}
        self._containers = list(containers.values())
        self._positions = {key: position for position, key in enumerate(containers)}
        self._references = SavedReferences([container.entries for container in self._containers])
        self._generators = {index: obj for index, obj in enumerate(objects) if is_generator(obj)}
        self._opaque = [obj for obj in objects if _has_hidden_state(obj)]
        self._states = list(map(_hidden_state, self._opaque))
        self._tensors = [tensor for tensor in tensors if is_ordinary(tensor)]
        self._constants = [tensor for tensor in self._tensors if not is_weight(tensor)]
        storages = {}
        if len(self._tensors) == len(tensors):
            storages = {i: tensors[i].untyped_storage() for i in set(first_users(tensors)).difference(shared)}
        self._contents = Contents(storages, loans or {})
        self._generator_states = {index: state_of(generator) for index, generator in self._generators.items()}
        self._geometry = self._read_geometry()

    def accept(self, changes: Changes) -> None:
        """Take the model as it is now, with the `changes` that were just found, for the state to compare with."""
        self.overlook_references()
        self._generator_states.update(changes.edits.generators)
        if changes.edits.contents or not changes.can_be_undone:
            self._contents.accept()
        else:
            self.accept_on_device()
        if not changes.can_be_undone:
            self._states = list(map(_hidden_state, self._opaque))
            self._geometry = self._read_geometry()  # Last, since it vouches for the memory that `_contents` reads.

    def accept_on_device(self) -> None:
        """Take the present bytes of the buffers on a GPU for those to compare with, whether or not they are new."""
        self._contents.accept_on_device()

    def _read_geometry(self) -> list[list[Any]]:
        return [*(list(map(read, self._tensors)) for read in _GEOMETRY), list(map(_requires_grad, self._constants))]

    def changes(self) -> Changes:
        """Return what differs from the state that was last accepted."""
        changes = Changes()
        if positions := self._references.changed():
            for position in positions:
                self._compare(self._containers[position], self._references.saved[position], changes)
            if not (changes.edited or changes.others):
                self._references.accept(positions)  # Only equal values were assigned.
        for obj, state in zip(self._opaque, self._states, strict=True):
            if not _has_state(obj, state):
                changes.others.append(Change(obj))
                changes.can_be_undone = False
        for index, generator in self._generators.items():
            if (state := state_of(generator)) != self._generator_states[index]:
                changes.edits.generators[index] = state
        if (geometry := self._read_geometry()) != self._geometry:
            changes.can_be_undone = False
            columns = zip([*[self._tensors] * len(_GEOMETRY), self._constants], geometry, self._geometry, strict=True)
            changed = {id(it): it for column in columns for it, a, b in zip(*column, strict=True) if a != b}
            changes.others += map(Change, changed.values())
        else:  # Otherwise the memory may be gone.
            changes.edits.contents, changes.edits.packed = self._contents.changed()
        return changes

    def changed_contents(self) -> Changes:
        """Return only the changes to the bytes of buffers."""
        contents, packed = self._contents.changed()
        return Changes(Edits(contents=contents, packed=packed))

    def saved_contents(self, index: int) -> bytes:
        """Return the bytes that a storage is compared with."""
        return self._contents.saved(index)

    def first_change(self, items: list[Any]) -> int | None:
        """Return the position from which on a list is not as it was, or `None` if all of it is."""
        saved = self._references.saved[self._positions[id(items)]]
        if not starts_with(items, saved):
            return 0
        return len(saved) if len(items) > len(saved) else None

    def overlook(self, items: list[Any]) -> None:
        """Do not count as a change what has happened to a list so far."""
        self._references.accept([self._positions[id(items)]])

    def _compare(self, container: _Container, before: Any, changes: Changes) -> None:
        entries = container.entries
        if not isinstance(entries, Mapping):
            changes.others.append(Change(container.holder, None, list(before), list(entries)))
            return
        keys = [key for key, value in entries.items() if before.get(key, _MISSING) is not value]
        keys += [key for key in before if key not in entries]
        if not keys and container.holder is entries and list(entries) != list(before):
            changes.others.append(Change(container.holder))
        for key in keys:
            values = before.get(key, _MISSING), entries.get(key, _MISSING)
            change = Change(container.holder, key, *values, is_attribute=container.instance is not None)
            between_atoms = all(is_atom(value) and value is not _MISSING for value in values)
            if between_atoms and type(change.before) is type(change.after) and change.before == change.after:
                continue
            if between_atoms and container.instance is not None:
                changes.edits.attributes[container.instance, key] = change.after
                changes.edited.append(change)
            elif key not in _PYTHONS_OWN:
                changes.others.append(change)

    @contextmanager
    def unnoticed(self) -> Iterator[None]:
        """Ignore the references that change within this context, unless earlier changes are waiting to be noticed."""
        was_unchanged = not self._references.changed()
        yield
        if was_unchanged:
            self.overlook_references()

    def overlook_references(self) -> None:
        """Do not count as changes the references that have changed so far."""
        self._references.accept(self._references.changed())

    def apply(self, edits: Edits) -> None:
        """Make edits that were seen in another copy. They do not count as changes."""
        if edits.attributes:
            with self.unnoticed():
                for (instance, name), value in edits.attributes.items():
                    vars(self._objects[instance])[name] = value
        if edits.contents or edits.packed:
            self._contents.write(edits.contents, edits.packed)
        for index, state in edits.generators.items():
            set_state_of(self._generators[index], state)
            self._generator_states[index] = state_of(self._generators[index])

    def undo(self, changes: Changes) -> None:
        """Put back the references and contents that have changed."""
        for change in changes.edited:
            vars(change.holder)[change.key] = change.before
        if changes.edits.contents or changes.edits.packed:
            self._contents.restore(changes.edits.contents.keys())
        for index in changes.edits.generators:
            set_state_of(self._generators[index], self._generator_states[index])
        for position in self._references.changed() if changes.others else ():
            _put_back(self._containers[position], self._references.saved[position])


def _containers_in(objects: Sequence[Any]) -> Iterator[_Container]:
    # Of these, only the names that the functions use count. The compiler, for one, adds others.
    namespaces = {id(obj.__globals__) for obj in objects if isinstance(obj, FunctionType)}
    for index, obj in enumerate(objects):
        if isinstance(obj, dict | list | set | deque) and id(obj) not in namespaces:
            yield _Container(obj, obj)
        if isinstance(obj, type):
            if not is_importable(obj):
                yield _Container(vars(obj), obj)
        elif isinstance(obj, MappingProxyType):
            yield _Container(obj, obj)
        elif (
            not (is_generator(obj) or is_operator(obj) or isinstance(obj, ModuleType))
            and type(obj) not in _NO_STATE_IN_ATTRIBUTES
            and isinstance(getattr(obj, "__dict__", None), dict)
        ):
            yield _Container(vars(obj), obj, index)
    functions = [obj for obj in objects if isinstance(obj, FunctionType) and not is_importable(obj)]
    for scope in scopes_of(functions):
        yield _Container(scope, scope.function)


def _put_back(container: _Container, before: Any) -> None:
    entries = container.entries
    if isinstance(entries, Mapping):
        remove: Any
        assign: Any
        target, remove, assign = (
            (container.holder, delattr, setattr) if isinstance(container.holder, type) else (entries, delitem, setitem)
        )
        for key in [key for key in entries if key not in before]:
            remove(target, key)
        for key, value in before.items():
            if entries.get(key, _MISSING) is not value:
                assign(target, key, value)
    elif len(entries) != len(before) or not all(map(is_, entries, before)):
        entries.clear()
        (entries.update if isinstance(entries, set) else entries.extend)(before)


def _has_hidden_state(obj: object) -> bool:
    if isinstance(obj, _OPAQUE):
        return True
    return not (isinstance(obj, type | tuple) or is_generator(obj)) and bool(getattr(type(obj), "__slots__", None))


def _has_state(obj: Any, state: Any) -> bool:
    """Compare an array with its saved bytes where it lies, which spares a copy."""
    if type(obj) not in _PLAIN_ARRAYS:
        return bool(_hidden_state(obj) == state)
    values = _in_memory_order(obj)
    if (values.shape, values.strides, values.dtype) != state[0]:
        return False
    if values.dtype.hasobject or not values.flags.c_contiguous:
        return bool(values.tobytes() == state[1])
    return bool(state[1].startswith(values.reshape(-1).view(np.uint8)))


def _in_memory_order(obj: Any) -> np.ndarray:
    values = np.asarray(obj)
    return values.T if values.flags.f_contiguous else values


def _hidden_state(obj: Any) -> object:
    if type(obj) in _PLAIN_ARRAYS:
        values = _in_memory_order(obj)
        return (values.shape, values.strides, values.dtype), values.tobytes()
    if isinstance(obj, np.ndarray):
        return obj.shape, obj.tobytes()
    if isinstance(obj, _OPAQUE):
        with suppress(Exception):  # The snapshot has reported that.
            return pickle.dumps(obj)
        return None
    state: Any = object.__getstate__(obj)
    slots = state[1] if isinstance(state, tuple) else {}
    return {name: value if is_atom(value) else id(value) for name, value in slots.items()}
