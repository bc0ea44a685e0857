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
from itertools import chain
from operator import delitem, is_, setitem
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._batch.leaves import Mark, is_atom, is_ordinary
from .._torch.private import is_operator
from .._torch.rng import is_generator, set_state_of, state_of
from .._torch.storage import saved_contents
from .hidden import Attributes
from .scopes import is_importable, scopes_of
from .tensors import first_users, is_weight

_MISSING = Mark.ABSENT
_PYTHONS_OWN = ("__slotnames__", "__annotations__", "__warningregistry__")
"""Python adds these to classes and globals by itself."""
_NO_STATE_IN_ATTRIBUTES = (FunctionType, MethodType, OrderedDict)
_OPAQUE = (np.ndarray, bytearray, array, Iterator)


@dataclass
class Edits:
    """Edits are the changes that can be carried from one copy of a model to another without a new snapshot."""

    attributes: dict[tuple[int, str], Any] = field(default_factory=dict)
    """New flags, numbers and strings, by the index of their object and their name."""
    contents: dict[int, bytes] = field(default_factory=dict)
    """The new bytes of buffers, by the index of the first tensor on their storage."""
    generators: dict[int, bytes] = field(default_factory=dict)
    """The new states of the model's own random generators, by the index of their object."""

    def update(self, later: "Edits") -> None:
        self.attributes.update(later.attributes)
        self.contents.update(later.contents)
        self.generators.update(later.generators)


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

    It does not read the contents of the tensors whose indices are in `shared`.
    """

    def __init__(self, objects: Sequence[Any], tensors: Sequence[Tensor], shared: Collection[int]) -> None:
        self._objects = objects
        containers = {id(container.entries): container for container in reversed(list(_containers_in(objects)))}
        self._containers = list(containers.values())
        self._generators = {index: obj for index, obj in enumerate(objects) if is_generator(obj)}
        self._opaque = [obj for obj in objects if _has_hidden_state(obj)]
        self._tensors = [tensor for tensor in tensors if is_ordinary(tensor)]
        self._constants = [tensor for tensor in self._tensors if not is_weight(tensor)]
        self._storages = {}
        if len(self._tensors) == len(tensors):
            self._storages = {i: tensors[i].untyped_storage() for i in set(first_users(tensors)).difference(shared)}
        self.accept()

    def accept(self) -> None:
        """Take the model as it is now for the state to compare with."""
        self._accept_references()
        self._states = list(map(_hidden_state, self._opaque))
        self._generator_states = {index: state_of(generator) for index, generator in self._generators.items()}
        self._contents = saved_contents(self._storages)
        self._geometry = self._read_geometry()  # Last, since it vouches for the memory that `_contents` reads.

    def _accept_references(self) -> None:
        # Most of a module's dicts are hook tables that stay empty.
        self._empty = [container.entries for container in self._containers if not container.entries]
        self._filled = [container.entries for container in self._containers if container.entries]
        self._iterables = [view for entries in self._filled for view in _live_views(entries)]
        self._lengths = list(map(len, self._filled))
        self._references = list(chain.from_iterable(self._iterables))
        self._saved = {id(entries): _contents_of(entries) for entries in self._filled}

    def _read_geometry(self) -> tuple[list[Any], list[bool]]:
        geometry = [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in self._tensors]
        return geometry, [tensor.requires_grad for tensor in self._constants]

    def changes(self) -> Changes:
        """Return what differs from the state that was last accepted."""
        changes = Changes()
        if not self._references_are_same():
            for container in self._containers:
                self._compare(container, changes)
            if not (changes.edited or changes.others):
                self._accept_references()  # Only equal values were assigned.
        for obj, state in zip(self._opaque, self._states, strict=True):
            if _hidden_state(obj) != state:
                changes.others.append(Change(obj))
                changes.can_be_undone = False
        for index, generator in self._generators.items():
            if (state := state_of(generator)) != self._generator_states[index]:
                changes.edits.generators[index] = state
        if (geometry := self._read_geometry()) != self._geometry:
            changes.can_be_undone = False
            for tensors, now, before in zip((self._tensors, self._constants), geometry, self._geometry, strict=True):
                changes.others += [Change(tensor) for tensor, a, b in zip(tensors, now, before, strict=True) if a != b]
        else:  # Otherwise the memory may be gone.
            changes.edits.contents = self.changed_contents()
        return changes

    def changed_contents(self) -> dict[int, bytes]:
        """Return the new bytes of each storage that has changed, by the index of the first tensor on it."""
        return {index: new for saved in self._contents for index, new in saved.changed().items()}

    def saved_contents(self, index: int) -> bytes:
        """Return the bytes that a storage is compared with."""
        return next(contents for saved in self._contents if (contents := saved.saved(index)) is not None)

    def _references_are_same(self) -> bool:
        return (
            not any(self._empty)
            and list(map(len, self._filled)) == self._lengths
            and all(map(is_, chain.from_iterable(self._iterables), self._references))
        )

    def _compare(self, container: _Container, changes: Changes) -> None:
        entries, before = container.entries, self._saved.get(id(container.entries), {})
        if not isinstance(entries, Mapping):
            if len(entries) != len(before) or not all(map(is_, entries, before)):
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
        was_unchanged = self._references_are_same()
        yield
        if was_unchanged:
            self._accept_references()

    def overlook_references(self) -> None:
        """Do not count as changes the references that have changed so far."""
        if not self._references_are_same():
            self._accept_references()

    def apply(self, edits: Edits) -> None:
        """Make edits that were seen in another copy. They do not count as changes."""
        if edits.attributes:
            with self.unnoticed():
                for (instance, name), value in edits.attributes.items():
                    vars(self._objects[instance])[name] = value
        for saved in self._contents if edits.contents else ():
            saved.write(edits.contents)
        for index, state in edits.generators.items():
            set_state_of(self._generators[index], state)
            self._generator_states[index] = state_of(self._generators[index])

    def undo(self, changes: Changes) -> None:
        """Put back the references and contents that have changed."""
        for change in changes.edited:
            vars(change.holder)[change.key] = change.before
        for saved in self._contents if changes.edits.contents else ():
            saved.restore(changes.edits.contents.keys())
        for index in changes.edits.generators:
            set_state_of(self._generators[index], self._generator_states[index])
        if changes.others:
            for container in self._containers:
                _put_back(container, self._saved.get(id(container.entries), {}))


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


def _live_views(entries: Any) -> list[Any]:
    if isinstance(entries, Attributes):
        return [dict.keys(entries), dict.values(entries)]
    return [entries, entries.values()] if isinstance(entries, Mapping) else [entries]


def _contents_of(entries: Any) -> Any:
    return dict(entries.items()) if isinstance(entries, Mapping) else list(entries)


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


def _hidden_state(obj: Any) -> object:
    if isinstance(obj, np.ndarray):
        return obj.shape, obj.tobytes()
    if isinstance(obj, _OPAQUE):
        with suppress(Exception):  # The snapshot has reported that.
            return pickle.dumps(obj)
        return None
    state: Any = object.__getstate__(obj)
    slots = state[1] if isinstance(state, tuple) else {}
    return {name: value if is_atom(value) else id(value) for name, value in slots.items()}
