"""Keeping a model's replicas alive and like the model: its workers, its snapshot and its slots."""

import weakref
from functools import partial
from typing import Any

from torch import nn

from .._batch.leaves import is_ordinary
from .._errors import CannotSplit, Spoiled
from .._integrations.transformers import install_hooks
from .._links.parameters import make_private
from .._machine.memory import require_memory
from .._replica.slots import NewSlots, SlotIsEdited, SlotIsRead
from .._workers.crew import Crew
from .._workers.sites import Site
from .ensemble import Ensemble
from .lazy import give_shapes
from .original import Original
from .stored import Stored


class Upkeep:
    """Owns the workers, the snapshot and the replicas of one model, and renews them when they are out of date."""

    def __init__(self, model: nn.Module, site: Site, refuses_hooks: bool, timeout: float) -> None:
        self.stored = Stored()
        self._model = model
        self._site = site
        self._refuses_hooks = refuses_hooks
        self._timeout = timeout
        self._lazy_modules_tried: set[int] = set()
        self._has_room_to_train = not site.shares_memory
        self._crew: Crew | None = None
        self._original: Original | None = None
        self._ensemble: Ensemble | None = None
        # A graph holds its ensemble, but must not hold the model, which may hold the graph in a stored tensor.
        self._originals: weakref.WeakKeyDictionary[Ensemble, Original] = weakref.WeakKeyDictionary()

    @property
    def worker_pids(self) -> tuple[int, ...]:
        return crew.pids if (crew := self._crew) else ()

    def working_crew(self) -> Crew:
        if self._crew is None or not self._crew.is_whole():
            if self._crew is not None:
                self._crew.close()
            self._crew, self._ensemble = Crew(self._site, self._timeout), None
        return self._crew

    def original(self) -> Original:
        """The latest snapshot, which may be out of date."""
        return self._original or self._snapshot()

    def new_original(self) -> Original:
        """Raises `CannotSplit` if no replica can be made of it."""
        original = self._snapshot()
        if original.obstacle is not None:
            original.is_current = False
            raise CannotSplit(*original.obstacle.args)
        return original

    def _snapshot(self) -> Original:
        self._ensemble = None
        self._original = Original(self._model, self._refuses_hooks, self._site)
        return self._original

    def current_ensemble(self) -> Ensemble:
        crew = self.working_crew()
        if self._ensemble is None or not self._ensemble.original.is_current:
            original = self.new_original()
            self._ensemble = Ensemble(crew, original, len(self._site.devices))
            self._originals[self._ensemble] = original
        return self._ensemble

    def catch_up(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Prepare for a call with these arguments, and tell whether the model's settings have changed."""
        original = self.original()
        edits, has_changed = original.look(partial(self.stored.claims, original))
        if self._ensemble is not None:
            self._ensemble.queue(edits)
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
        self._original = self._ensemble = None

    def release(self) -> None:
        if self._crew is not None:
            self._crew.close()
        tensors = [*self._model.parameters(), *(self._original.tensors if self._original else ())]
        self._crew = self._original = self._ensemble = None
        make_private(filter(is_ordinary, tensors))
