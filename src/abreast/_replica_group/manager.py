"""Keeping a model's replicas alive and like the model: its workers, its snapshot and its slots."""

import weakref
from functools import partial
from typing import Any

from torch import nn

from .._batch.leaves import is_ordinary
from .._errors import CannotSplit, Spoiled
from .._integrations.transformers import install_hooks
from .._model.lazy import give_shapes
from .._model.record import ModelRecord
from .._model.slot_table import Stored
from .._replica.slots import NewSlots, SlotIsEdited, SlotIsRead
from .._system.memory import require_memory
from .._transport.shared_memory.parameters import make_private
from .._workers.local_launcher import Launcher
from .._workers.pool import WorkerPool
from .group import ReplicaGroup


class ReplicaManager:
    """Owns the workers, the snapshot and the replicas of one model, and renews them when they are out of date."""

    def __init__(self, model: nn.Module, site: Launcher, refuses_hooks: bool, timeout: float) -> None:
        self.stored = Stored()
        self._model = model
        self._site = site
        self._refuses_hooks = refuses_hooks
        self._timeout = timeout
        self._lazy_modules_tried: set[int] = set()
        self._has_room_to_train = not site.shares_memory
        self._pool: WorkerPool | None = None
        self._original: ModelRecord | None = None
        self._group: ReplicaGroup | None = None
        # A graph holds its group, but must not hold the model, which may hold the graph in a stored tensor.
        self._originals: weakref.WeakKeyDictionary[ReplicaGroup, ModelRecord] = weakref.WeakKeyDictionary()

    @property
    def worker_pids(self) -> tuple[int, ...]:
        return pool.pids if (pool := self._pool) else ()

    def working_pool(self) -> WorkerPool:
        if self._pool is None or not self._pool.is_whole():
            if self._pool is not None:
                self._pool.close()
            self._pool, self._group = WorkerPool(self._site, self._timeout), None
        return self._pool

    def original(self) -> ModelRecord:
        """The latest snapshot, which may be out of date."""
        return self._original or self._snapshot()

    def new_original(self) -> ModelRecord:
        """Raises `CannotSplit` if no replica can be made of it."""
        original = self._snapshot()
        if original.obstacle is not None:
            original.is_current = False
            raise CannotSplit(*original.obstacle.args)
        return original

    def _snapshot(self) -> ModelRecord:
        self._group = None
        self._original = ModelRecord(self._model, self._refuses_hooks, self._site)
        return self._original

    def current_group(self) -> ReplicaGroup:
        pool = self.working_pool()
        if self._group is None or not self._group.original.is_current:
            original = self.new_original()
            self._group = ReplicaGroup(pool, original, len(self._site.devices))
            self._originals[self._group] = original
        return self._group

    def catch_up(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Prepare for a call with these arguments, and tell whether the model's settings have changed."""
        original = self.original()
        edits, has_changed = original.look(partial(self.stored.claims, original))
        if self._group is not None:
            self._group.queue(edits)
        if not original.is_current and (self.stored or original.lazy_modules):
            original = self._snapshot()
        if not self._lazy_modules_tried.issuperset(original.lazy_modules):
            self._lazy_modules_tried.update(original.lazy_modules)
            give_shapes(self._model, method, args, kwargs)
            original = self._snapshot()
        if self.stored and original.obstacle is None:
            self.stored.drop_stale(original)
        return has_changed

    def learn(self, lesson: NewSlots | SlotIsRead | SlotIsEdited | Spoiled) -> bool:
        """Returns whether another attempt at the call may succeed."""
        if isinstance(lesson, SlotIsRead):
            self.stored.note_reading(lesson.name)
            return True
        original = self.original()
        if isinstance(lesson, SlotIsEdited):
            self.stored.drop(lesson.name)
        if isinstance(lesson, SlotIsEdited | Spoiled):
            original.is_current = False
            return True
        places = list(map(original.place_of, lesson.slots))
        if install_hooks([(place.holder, place.key) for place in places]):
            return True
        if any(map(original.is_shared_variable, places)):
            return False
        for slot, place in zip(lesson.slots, places, strict=True) if lesson.is_portable else ():
            self.stored.add(place, original.name_of_place(place), is_read=slot in lesson.resized)
        return lesson.is_portable

    def require_room_to_train(self) -> None:
        """It checks only before the first step: later, that memory is in use already."""
        if self._has_room_to_train:
            return
        # Each replica has its own gradients, and all but one a place on the board.
        replicas = len(self._site.devices)
        needed = (2 * replicas - 1) * self.original().dense_gradient_bytes()
        way_out = "Use fewer replicas, freeze some parameters, or call the model under torch.no_grad()."
        require_memory(needed, f"for the gradients of {replicas} replicas", way_out)
        self._has_room_to_train = True

    def start_afresh(self) -> None:
        self._original = self._group = None

    def release(self) -> None:
        if self._pool is not None:
            self._pool.close()
        tensors = [*self._model.parameters(), *(self._original.tensors if self._original else ())]
        self._pool = self._original = self._group = None
        make_private(filter(is_ordinary, tensors))
