"""The replica manager keeps a model's replicas alive, and like the model."""

import logging
import weakref
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from .._batch.arguments import Arguments
from .._batch.leaves import is_ordinary
from .._errors import Lesson
from .._integrations.transformers import install_hooks
from .._model.cargo import Cargo
from .._model.lazy import initialize_lazy_modules
from .._model.record import ModelRecord
from .._model.reference import ModelReference
from .._model.slot_table import SlotTable
from .._model.watch import Edits
from .._workers.launcher import Launcher
from .._workers.pool import WorkerPool
from .group import ReplicaGroup

_log = logging.getLogger("abreast")


class ReplicaManager:
    """The manager owns the worker pool, the record and the replica group of one model, and renews each when it must."""

    def __init__(self, model: ModelReference, launcher: Launcher, refuses_hooks: bool, timeout: float) -> None:
        self.slots = SlotTable()
        self._reference = model
        self._cargo = Cargo()
        self._launcher = launcher
        self._refuses_hooks = refuses_hooks
        self._timeout = timeout
        self._lazy_modules_tried: set[int] = set()
        self._pool: WorkerPool | None = None
        self._outgrown = weakref.WeakSet[WorkerPool]()
        self._record: ModelRecord | None = None
        self._group: ReplicaGroup | None = None
        # A group holds its record weakly, so that this keeps it alive for as long as both the group and the model are.
        self._records: weakref.WeakKeyDictionary[ReplicaGroup, ModelRecord] = weakref.WeakKeyDictionary()

    @property
    def _model(self) -> nn.Module:
        return self._reference.get()

    @property
    def worker_pids(self) -> tuple[int, ...]:
        return pool.pids if (pool := self._pool) else ()

    def start(self) -> None:
        """Start the workers, so that they import torch while the user sets up the rest, and move the weights."""
        self._usable_pool()
        self._take_snapshot()

    def adopt_parameters(self) -> None:
        """Move the weights as `start` does, but without workers or a snapshot."""
        tensors = list(filter(is_ordinary, [*self._model.parameters(), *self._model.buffers()]))
        storages = {tensor.untyped_storage() for tensor in tensors if isinstance(tensor, nn.Parameter)}
        self._launcher.transport.adopt_parameters([it for it in tensors if it.untyped_storage() in storages])

    @property
    def replicas(self) -> int:
        return len(self._launcher.devices)

    def grow(self, launcher: Launcher) -> None:
        """Use a launcher with more replicas from now on. The old workers stop with the last graph that needs them."""
        if self._pool is not None:
            self._outgrown.add(self._pool)
        launcher.prepare(_modules_of(self._model))  # First, so that a template which suits both keeps running.
        self._launcher.release()
        self._launcher, self._pool, self._group = launcher, None, None

    def catch_up(self, method: str, arguments: Arguments) -> bool:
        """Take in what the user has changed since the last call, and tell whether a setting is among it."""
        record, group = self._record or self._take_snapshot(), self._group
        with group.updating() if group else nullcontext():
            changes = record.take_changes(self.slots.by_name())
            others = [change for change in changes.others if not self.slots.claims(record, change)]
            if others:
                _log.debug("%r of a %s has changed", others[0].key, type(others[0].holder).__name__)
                self._group = None
                for change in others if group else ():
                    self._cargo.note_edit(change.holder)
            elif group:
                group.queue(changes.edits)
        if not self._is_current() and (self.slots or record.lazy_modules):
            record = self._take_snapshot()
        if not self._lazy_modules_tried.issuperset(record.lazy_modules):
            initialize_lazy_modules(self._model, self._launcher.model_device, method, arguments.args, arguments.kwargs)
            self._lazy_modules_tried.update(record.lazy_modules)
            record = self._take_snapshot()
        if self.slots and record.obstacle is None:
            with group.updating() if group else nullcontext():
                if self.slots.drop_stale(record):
                    self._group = None
        return bool(others or changes.edited)

    def current_group(self) -> ReplicaGroup:
        """Return replicas that are like the model. Raise `CannotSplit` if none can be made of it."""
        pool = self._usable_pool()
        if self._record is not None and torch.is_grad_enabled():
            pool.transport.require_room_to_train(self._record.dense_gradient_bytes)
        if self._group is None or not self._is_current():
            if (record := self._take_snapshot()).obstacle is not None:
                raise record.obstacle.without_traceback()
            self._group = ReplicaGroup(pool, record)
            self._records[self._group] = record
            record.snapshot.drop_pickles()
            _log.debug("built the replicas of %s, with %d tensors", type(self._model).__name__, len(record.tensors))
        return self._group

    def commit(self, edits: Edits, stored: Mapping[str, Any]) -> None:
        """Make what a forward pass has written count: its edits of buffers, and the values of its slots."""
        assert self._group is not None
        self._cargo.note_success()
        with self._group.updating():
            self._group.commit(edits)
            if stored:
                self._group.queue(self.slots.write(stored, self._group.record))

    def learn(self, lesson: Lesson) -> bool:
        """Take in what a failed attempt has shown about the model, and tell whether another may succeed."""
        if lesson.read_slot is not None:
            self.slots.note_reading(lesson.read_slot)
        if lesson.edited_slot is not None:
            self.slots.drop(lesson.edited_slot)
        if lesson.read_place is not None:
            self._cargo.note_reading(lesson.read_place)
        if lesson.needs_snapshot or lesson.edited_slot is not None:
            self._group = None
        assert self._record is not None
        if lesson.grows_lent_buffer:
            self._cargo.lends_buffers = False
            self._launcher.transport.release_parameters(self._record.lent)
        written = {slot: self._record.bind(slot) for slot in lesson.written_slots}
        if install_hooks([(slot.holder, slot.key) for slot in written.values()]):
            return True
        if not lesson.is_portable or any(map(self._record.is_shared_variable, written.values())):
            return False
        for unbound, slot in written.items():
            self.slots.add(slot, self._record.name_of_slot(slot), is_read=unbound in lesson.resized_slots)
        return True

    def release(self) -> None:
        for pool in filter(None, [self._pool, *self._outgrown]):
            pool.close()
        self._launcher.release()
        tensors = [*self._model.parameters(), *self._model.buffers(), *(self._record.tensors if self._record else ())]
        self._pool = self._record = self._group = None
        self._launcher.transport.release_parameters(filter(is_ordinary, tensors))

    def forget_records(self) -> None:
        self._record = self._group = None
        self._records.clear()

    def _is_current(self) -> bool:
        return self._group is not None and self._group.is_current

    def _usable_pool(self) -> WorkerPool:
        if self._pool is None or not self._pool.is_usable():
            if self._pool is not None:
                self._pool.close()
            self._group = None
            self._launcher.prepare(_modules_of(self._model))
            self._pool = WorkerPool(self._launcher, self._timeout)
        return self._pool

    def _take_snapshot(self) -> ModelRecord:
        self._group, launcher = None, self._launcher
        self._record = ModelRecord(
            self._model,
            launcher.model_device,
            self._refuses_hooks,
            launcher.transport,
            self._cargo,
            self.slots.by_name(),
        )
        return self._record


def _modules_of(model: nn.Module) -> list[str]:
    """Return the names of the Python modules that define the classes of a model's layers."""
    return [base.__module__ for kind in dict.fromkeys(map(type, model.modules())) for base in kind.__mro__]
