"""The caller's record of the user's model is a snapshot, with a watch on what has changed since."""

import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .._batch.leaves import is_atom
from .._errors import CannotSplit, stray_tensor
from .._torch.private import BACKWARD_HOOK_TABLES
from .._transport.interface import Transport
from .cargo import Cargo
from .lazy import is_lazy
from .overrides import alias_of
from .scopes import imported_names, is_importable, shares_variable
from .slots import BoundSlot, Slot, logs_among
from .snapshot import Snapshot
from .tensors import is_weight
from .watch import Changes, Edits, Watch

_LIBRARIES = ("torch", "transformers", "peft", "accelerate")
"""Their hooks are part of how a layer computes, and not someone's way of looking at the batch."""


class ModelRecord:
    """A record is the model as far as the replicas that are built from it know it."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        refuses_hooks: bool,
        transport: type[Transport],
        cargo: Cargo,
        slots: Mapping[str, BoundSlot],
    ) -> None:
        """Take a snapshot without the cargo. The transport may move tensors, before the watch on them begins."""
        self._cargo, manifest = cargo, cargo.manifest(model, slots)
        self._searched = manifest.searched
        self.snapshot = snapshot = Snapshot(model, manifest=manifest)
        self.tensors = snapshot.tensors
        self.device = device
        self.obstacle = (
            snapshot.obstacle or self._stray_tensor() or (self._users_hook(model) if refuses_hooks else None)
        )
        """Why no replica can be made of the model, if that is so."""
        self.shared = [] if self.obstacle else snapshot.shared_indices()
        """The indices of the tensors that reach the replicas through a parameter buffer: weights and lent buffers."""
        self.weights: list[Tensor] = [] if self.obstacle else [self.tensors[index] for index in snapshot.weights]
        self.lazy_modules = {id(module) for module in model.modules() if is_lazy(module)}
        self._model = weakref.ref(model)
        snapshot.replace_root(alias_of(model))
        transport.adopt_parameters([self.tensors[index] for index in self.shared])
        large = [] if self.obstacle or not cargo.lends_buffers else snapshot.large_buffers()
        self.lent = [self.tensors[index] for index in large]
        if not (large and transport.lend_buffers(self.lent)):
            large, self.lent = [], []
        unwatched = range(len(self.tensors)) if self.obstacle else self.shared
        self._watch = Watch(snapshot.objects, self.tensors, unwatched, dict.fromkeys(large))
        self.shared = [*self.shared, *large]

    def _stray_tensor(self) -> CannotSplit | None:
        for tensor in self.tensors:
            if tensor.device != self.device and (is_weight(tensor) or not tensor.is_cpu):
                return stray_tensor(self.name_of_tensor(tensor), tensor.device, self.device)
        return None

    def _users_hook(self, model: nn.Module) -> CannotSplit | None:
        for module in self.snapshot.objects:
            if isinstance(module, nn.Module) and module is not model:
                hooks = [hook for table in BACKWARD_HOOK_TABLES for hook in vars(module).get(table, {}).values()]
                if any(_package_of(hook) not in _LIBRARIES for hook in hooks):
                    return CannotSplit(
                        f"{self.snapshot.names.of(module, 'a layer')} has a backward hook, which would see a share",
                        "Register a forward hook instead, and in it call output.register_hook().",
                    )
        return None

    def trainable(self) -> tuple[bool, ...]:
        return tuple([weight.requires_grad for weight in self.weights])

    def sparse_weights(self) -> frozenset[int]:
        """Return the indices among `weights` of the embeddings that promise sparse gradients."""
        embeddings = [obj for obj in self.snapshot.objects if isinstance(obj, nn.Embedding | nn.EmbeddingBag)]
        sparse = {id(weight) for it in embeddings if it.sparse for weight in it.parameters(recurse=False)}
        return frozenset(index for index, weight in enumerate(self.weights) if id(weight) in sparse)

    def dense_gradient_bytes(self) -> int:
        sparse = self.sparse_weights()
        return sum(it.nbytes for index, it in enumerate(self.weights) if it.requires_grad and index not in sparse)

    @cached_property
    def imported_names(self) -> list[tuple[str, str]]:
        """The globals and class attributes that the model's code reads, and that a worker imports for itself."""
        return imported_names(self.snapshot.objects)

    def classes_sent_by_value(self) -> list[type]:
        return [obj for obj in self.snapshot.objects if isinstance(obj, type) and not is_importable(obj)]

    def name_of_tensor(self, tensor: Tensor) -> str:
        return self.snapshot.names.of(tensor, "a tensor of the model")

    def name_of_slot(self, slot: BoundSlot) -> str:
        return self.snapshot.names.of_change(slot.holder, slot.key)

    @cached_property
    def _indices(self) -> dict[int, int]:
        return {id(obj): index for index, obj in enumerate(self.snapshot.objects)} | {id(self._model()): 0}

    def holds(self, slot: BoundSlot) -> bool:
        return id(slot.holder) in self._indices and (is_atom(slot.key) or id(slot.key) in self._indices)

    def unbind(self, slot: BoundSlot) -> Slot:
        return slot.unbind(self._indices)

    def bind(self, slot: Slot) -> BoundSlot:
        bound = slot.bind(self.snapshot.objects)
        return bound._replace(key=self._model()) if bound.key is self.snapshot.objects[0] else bound

    def is_shared_variable(self, slot: BoundSlot) -> bool:
        holder = slot.holder
        return isinstance(holder, FunctionType) and shares_variable(holder, slot.key, self.snapshot.objects)

    def take_changes(self, slots: Mapping[str, BoundSlot]) -> Changes:
        """Return what has changed in the model since this was last called. Logs change by edits where they can."""
        lists = {}
        for name, log in logs_among(slots).items():
            if id(log) in self._indices and (start := self._watch.first_change(log)) is not None:
                items = self._cargo.items_to_send(name, log[start:], id(log) in self._searched)
                if items is not None:
                    lists[self._indices[id(log)]] = start, items
                    self._watch.overlook(log)
        changes = self._watch.changes()
        changes.edits.lists = lists
        if changes.edited or changes.others or changes.edits.contents or changes.edits.generators:
            self._watch.accept(changes)
        elif changes.edits.packed:
            self._watch.accept_on_device()
        return changes

    def saved_contents(self, index: int) -> bytes:
        """Return a buffer's bytes as they were before the call that is running."""
        return self._watch.saved_contents(index)

    def write(self, edits: Edits) -> None:
        """Make in the model the edits that the replicas have reported."""
        self._watch.apply(edits)

    def unnoticed(self) -> AbstractContextManager[None]:
        """Return a context in which assignments to the model do not count as the user's changes."""
        return self._watch.unnoticed()


def _package_of(hook: Any) -> str:
    while hasattr(hook, "func"):  # functools.partial
        hook = hook.func
    return str(getattr(hook, "__module__", "")).partition(".")[0]
