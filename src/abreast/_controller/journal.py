"""A journal records what a call changes of the model, in case the call has to be started again or its rows are lost."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._batch.tree import flatten
from .._model.layers import Layers
from .._torch.rng import Rewind
from .._torch.tensors import version_of
from .proxies import Lost

_MOST_SAVED_BYTES = 1 << 20
_MOST_COPIED_ITEMS = 256


class Journal:
    """The attributes of a model's modules and the states of the generators at one moment, and the edits since."""

    def __init__(self, device: torch.device, saves_all: bool, layers: Layers | None = None) -> None:
        """Copying large tensors before each edit would slow down every call, so only one that `saves_all` does."""
        self.is_complete = True
        tables, containers = (layers.tables, layers.containers) if layers else ([], [])
        self._tables = tables, list(map(_entries, tables))
        self._containers = [(it, copy.copy(it) if len(it) <= _MOST_COPIED_ITEMS else len(it)) for it in containers]
        self.rewind, self._saves_all = Rewind(device), saves_all
        self._contents: dict[UntypedStorage, UntypedStorage] = {}
        self._data: list[tuple[Tensor, Tensor]] = []
        self._watched: dict[int, tuple[Tensor, int]] = {}

    @property
    def edited(self) -> list[UntypedStorage]:
        """The storages whose contents have been saved."""
        return [*self._contents]

    def note_edit(self, storage: UntypedStorage, is_certain: bool) -> None:
        if storage not in self._contents:
            if self._saves_all or storage.nbytes() <= _MOST_SAVED_BYTES:
                self._contents[storage] = storage.clone()
            elif is_certain:
                self.is_complete = False

    def watch(self, tensor: Tensor) -> None:
        """Take note of a tensor that may be edited. If it was too large to be saved, such an edit cannot be undone."""
        if tensor.untyped_storage() not in self._contents:
            self._watched.setdefault(id(tensor), (tensor, version_of(tensor)))

    def note_new_data(self, tensor: Tensor) -> None:
        self._data.append((tensor, tensor.data))

    def note_irreversible(self) -> None:
        self.is_complete = False

    def obstacle(self) -> str | None:
        """Return why the call cannot be undone, if it cannot."""
        if not self.is_complete or any(version_of(it) != version for it, version in self._watched.values()):
            return "it has already changed gradients or large tensors"
        pairs = [*self._containers, *zip(*self._tables, strict=True)]
        if self.rewind.other_threads.have_run() and any(_has_changed(*it) for it in pairs):
            return "the model's attributes have changed while another thread was running, whose writes must stay"
        return None

    def undo(self) -> bool:
        """Put everything back. Return whether that includes the generators, which other threads may forbid."""
        for tensor, data in reversed(self._data):
            tensor.data = data
        for storage, contents in self._contents.items():
            if storage.nbytes() == contents.nbytes():
                storage.copy_(contents)
        for container, before in self._containers:
            _put_back(container, before)
        for table, before in zip(*self._tables, strict=True):
            _put_back(table, before)
        return self.rewind()

    def replace_lost(self) -> None:
        """Put back the attributes that hold tensors whose rows are lost, so that the next call works."""
        for table, before in zip(*self._tables, strict=True):
            for name, value in _entries(table).items():
                if value is not before.get(name) and _holds_lost(value):
                    if name in before:
                        table[name] = before[name]
                    else:
                        del table[name]
        for container, earlier in self._containers:
            if isinstance(earlier, int):  # Of a long one, only the length is known.
                added = container[earlier:] if type(container) is list else []
            else:
                added = [*container]
            if _holds_lost(added):
                _put_back(container, earlier)


def _entries(table: dict[Any, Any]) -> dict[Any, Any]:
    """Return a copy that has the hidden attributes too."""
    return table.copy() if type(table) is dict else dict(dict.items(table))


def _holds_lost(value: Any) -> bool:
    return any(type(leaf) is Lost for leaf in flatten(value)[0])


def _has_changed(container: Any, before: Any) -> bool:
    if type(before) is int:
        return len(container) != before
    if isinstance(container, dict):
        container, before = ([*it, *it.values()] for it in (_entries(container), _entries(before)))
    elif isinstance(container, set):
        return bool(container != before)
    return len(container) != len(before) or not all(map(operator.is_, container, before))


def _put_back(container: Any, before: Any) -> None:
    if type(before) is int:
        if type(container) is list:
            del container[before:]
    elif isinstance(container, dict):
        now = _entries(container)
        for key in now.keys() - before.keys():
            del container[key]
        for key, value in before.items():
            if key not in now or now[key] is not value:
                container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)
