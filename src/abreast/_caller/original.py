"""The user's model, as far as the replicas know it."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from .._batch.leaves import is_atom
from .._errors import CannotSplit
from .._links.gradients import Board
from .._links.parameters import Home, SharedParameters
from .._mirror.scopes import imported_scopes, is_importable
from .._mirror.snapshot import Snapshot
from .._mirror.tensors import bytes_of
from .._mirror.watch import Change, Edits, Watch
from .._private_torch import HOOK_TABLES, BatchNorm
from .._replica.messages import Load

_LIBRARIES = ("torch", "transformers", "peft", "accelerate")
"""Their hooks are part of how a layer computes, and not someone's way of looking at the batch."""


class Original:
    """A snapshot of the model with its weights in shared memory, and a watch on what has changed since."""

    def __init__(self, model: nn.Module) -> None:
        self._snapshot = snapshot = Snapshot(model)
        self.tensors = snapshot.tensors
        self.obstacle = snapshot.obstacle or self._users_hook(model)
        self.is_current = True
        """False once the model has changed in a way that only a new snapshot can carry."""

        self._shared = list(range(len(self.tensors))) if self.obstacle else snapshot.shared_tensors()
        self.memory = SharedParameters([] if self.obstacle else [self.tensors[index] for index in self._shared])
        self.weights: list[Tensor] = [] if self.obstacle else [self.tensors[index] for index in snapshot.weights]
        self._batch_norms = [obj for obj in snapshot.objects if isinstance(obj, BatchNorm)]
        self._watch = Watch(snapshot.objects, self.tensors, self._shared)
        self._imported = Watch(imported_scopes(snapshot.objects), [], [])

    def _users_hook(self, model: nn.Module) -> CannotSplit | None:
        for module in self._snapshot.objects:
            if isinstance(module, nn.Module) and module is not model:
                hooks = [hook for table in HOOK_TABLES for hook in vars(module).get(table, {}).values()]
                if any(_package_of(hook) not in _LIBRARIES for hook in hooks):
                    return CannotSplit(
                        f"{self._snapshot.names.of(module, 'a layer')} has a hook, which would see only one share",
                        "Remove the hook when you are done with it, or return what it collects from forward().",
                    )
        return None

    def trainable(self) -> tuple[bool, ...]:
        return tuple([weight.requires_grad for weight in self.weights])

    def has_training_batch_norm(self) -> bool:
        return any(layer.training for layer in self._batch_norms)

    def name_of_tensor(self, tensor: Tensor) -> str:
        return self._snapshot.names.of(tensor, "a tensor of the model")

    def name_of_attribute(self, instance: int, name: str) -> str:
        return self._snapshot.names.of_change(self._snapshot.objects[instance], name)

    def classes_sent_by_value(self) -> list[type]:
        return [obj for obj in self._snapshot.objects if isinstance(obj, type) and not is_importable(obj)]

    def loads(self, board: Board, rehearsal: torch.dtype | None) -> tuple[Load, Load]:
        """The request that builds replica 0, and the one that builds a worker's replica."""
        specs = self._snapshot.specs()
        homes = dict(zip(self._shared, self.memory.homes, strict=True))
        storages: dict[int, Home | bytes] = {
            index: homes.get(index) or bytes(bytes_of(self.tensors[index].untyped_storage()))
            for index in {spec.storage for spec in specs}
        }
        local = Load(self._snapshot.for_this_process, specs, storages, self._snapshot.weights, board, rehearsal)
        return local, local._replace(recipe=self._snapshot.for_workers)

    def look(self) -> tuple[Edits, dict[str, tuple[Hashable, Hashable]]]:
        """What has changed since the last look: as edits for the replicas, and by name with values before and after.

        A value that is no atom is represented by an object that equals no other.
        """
        changes, imported = self._watch.changes(), self._imported.changes()
        listed = [*changes.edited, *changes.others, *(Change(self.tensors[i]) for i in changes.edits.contents)]
        if listed:
            self._watch.accept()
        if imported.others:
            self._imported.accept()
        if changes.others:
            self.is_current = False
        return changes.edits, self._by_name([*listed, *imported.others])

    def write(self, edits: Edits) -> dict[str, tuple[Hashable, Hashable]]:
        """Make the edits that the replicas agree on. Returns the attributes among them, as `look` does."""
        objects = self._snapshot.objects
        changes = [
            Change(objects[i], key, vars(objects[i]).get(key), value) for (i, key), value in edits.attributes.items()
        ]
        self._watch.apply(edits)
        return self._by_name(changes)

    def _by_name(self, changes: list[Change]) -> dict[str, tuple[Hashable, Hashable]]:
        return {
            self._snapshot.names.of_change(holder, key): (before, after)
            if is_atom(before) and is_atom(after)
            else (object(), object())
            for holder, key, before, after in changes
        }


def _package_of(hook: Any) -> str:
    while hasattr(hook, "func"):  # functools.partial
        hook = hook.func
    return str(getattr(hook, "__module__", "")).partition(".")[0]
