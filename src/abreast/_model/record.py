"""The user's model, as far as the replicas know it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from .._batch.leaves import is_atom
from .._errors import CannotSplit
from .._replica.messages import Copied, Load
from .._replica.slots import Place, Slot
from .._torch.private import BACKWARD_HOOK_TABLES
from .._torch.storage import contents_of
from .._transport.distributed.parameters import Lodging
from .._transport.interface import SumRecipe
from .._transport.shared_memory.parameters import Home, SharedParameters
from .._workers.local_launcher import Launcher
from .lazy import is_lazy
from .scopes import imported_names, is_importable, shares_variable
from .snapshot import Snapshot
from .tensors import is_weight
from .watch import Change, Edits, Watch

_LIBRARIES = ("torch", "transformers", "peft", "accelerate")
"""Their hooks are part of how a layer computes, and not someone's way of looking at the batch."""


class ModelRecord:
    """A snapshot of the model and a watch on what has changed since. It may move the weights to shared memory."""

    def __init__(self, model: nn.Module, refuses_hooks: bool, site: Launcher) -> None:
        self._home = site.home
        self._snapshot = snapshot = Snapshot(model)
        self.tensors = snapshot.tensors
        self.obstacle = (
            snapshot.obstacle or self._stray_tensor() or (self._users_hook(model) if refuses_hooks else None)
        )
        self.is_current = True
        """False once the model has changed in a way that only a new snapshot can carry."""

        self._shared = list(range(len(self.tensors))) if self.obstacle else snapshot.shared_tensors()
        self.shared: list[Tensor] = [] if self.obstacle else [self.tensors[index] for index in self._shared]
        self.memory = SharedParameters(self.shared) if site.shares_memory else None
        self.weights: list[Tensor] = [] if self.obstacle else [self.tensors[index] for index in snapshot.weights]
        self.lazy_modules = {id(module) for module in model.modules() if is_lazy(module)}
        self._watch = Watch(snapshot.objects, self.tensors, self._shared)
        self.imported = imported_names(snapshot.objects) if site.is_remote else None

    def _stray_tensor(self) -> CannotSplit | None:
        for tensor in self.tensors:
            if tensor.device != self._home and (is_weight(tensor) or not tensor.is_cpu):
                return CannotSplit(
                    f"{self.name_of_tensor(tensor)} is on {tensor.device}, but the model was on {self._home}",
                    "Keep all of the model on one device, and call parallelize() again after moving it.",
                )
        return None

    def _users_hook(self, model: nn.Module) -> CannotSplit | None:
        for module in self._snapshot.objects:
            if isinstance(module, nn.Module) and module is not model:
                hooks = [hook for table in BACKWARD_HOOK_TABLES for hook in vars(module).get(table, {}).values()]
                if any(_package_of(hook) not in _LIBRARIES for hook in hooks):
                    return CannotSplit(
                        f"{self._snapshot.names.of(module, 'a layer')} has a backward hook, which would see a share",
                        "Register a forward hook instead, and in it call output.register_hook().",
                    )
        return None

    def trainable(self) -> tuple[bool, ...]:
        return tuple([weight.requires_grad for weight in self.weights])

    def sparse_weights(self) -> set[int]:
        """The indices among `weights` of the embeddings that promise sparse gradients."""
        embeddings = [obj for obj in self._snapshot.objects if isinstance(obj, nn.Embedding | nn.EmbeddingBag)]
        sparse = {id(weight) for it in embeddings if it.sparse for weight in it.parameters(recurse=False)}
        return {index for index, weight in enumerate(self.weights) if id(weight) in sparse}

    def dense_gradient_bytes(self) -> int:
        sparse = self.sparse_weights()
        return sum(it.nbytes for index, it in enumerate(self.weights) if it.requires_grad and index not in sparse)

    def name_of_tensor(self, tensor: Tensor) -> str:
        return self._snapshot.names.of(tensor, "a tensor of the model")

    def name_of_place(self, place: Place) -> str:
        return self._snapshot.names.of_change(place.holder, place.key)

    @cached_property
    def _indices(self) -> dict[int, int]:
        return {id(obj): index for index, obj in enumerate(self._snapshot.objects)}

    def holds(self, place: Place) -> bool:
        return id(place.holder) in self._indices and (is_atom(place.key) or id(place.key) in self._indices)

    def slot_of(self, place: Place) -> Slot:
        return place.slot(self._indices)

    def place_of(self, slot: Slot) -> Place:
        return slot.place(self._snapshot.objects)

    def is_shared_variable(self, place: Place) -> bool:
        holder = place.holder
        return isinstance(holder, FunctionType) and shares_variable(holder, place.key, self._snapshot.objects)

    def classes_sent_by_value(self) -> list[type]:
        return [obj for obj in self._snapshot.objects if isinstance(obj, type) and not is_importable(obj)]

    def loads(self, homes: Sequence[Home | Lodging], summing: SumRecipe) -> tuple[Load, Load]:
        """The requests that build a replica in this process, and in a worker. `homes` are those of `shared`."""
        specs = self._snapshot.specs()
        storages: dict[int, Home | Lodging | Copied] = dict(zip(self._shared, homes, strict=True))
        used = {spec.storage for spec in specs}
        for index in used - storages.keys():
            tensor = self.tensors[index]
            storages[index] = Copied(contents_of(tensor.untyped_storage()), tensor.device == self._home)
        storages = {index: storages[index] for index in used}
        snapshot = self._snapshot
        local = Load(snapshot.for_this_process, specs, storages, snapshot.own_tensors, snapshot.weights, summing)
        return local, local._replace(recipe=snapshot.for_workers)

    def look(self, is_slot: Callable[[Change], bool]) -> tuple[Edits, bool]:
        """Return what has changed since the last look as edits for the replicas, and whether a setting is among it."""
        changes = self._watch.changes()
        if changes.edited or changes.others or changes.edits.contents or changes.edits.generators:
            self._watch.accept()
        others = [change for change in changes.others if not is_slot(change)]
        self.is_current &= not others
        return changes.edits, bool(others or changes.edited)

    def write(self, edits: Edits) -> None:
        self._watch.apply(edits)

    def unnoticed(self) -> AbstractContextManager[None]:
        return self._watch.unnoticed()


def _package_of(hook: Any) -> str:
    while hasattr(hook, "func"):  # functools.partial
        hook = hook.func
    return str(getattr(hook, "__module__", "")).partition(".")[0]
