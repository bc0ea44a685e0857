"""A temporary is an ordinary tensor that the running call has made. If nothing else sees it, it may become a proxy."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._sharding.calls import Call, names_in, tensors_in
from .._sharding.functions import Traits
from .._system.lifetimes import WeakIdentitySet, WeakMap
from .._torch.storage import storage_of
from .._torch.swapping import can_swap
from .._torch.tensors import base_of, has_owners, tensors_using

_CONSTANTS = names_in(
    "empty zeros ones full new_empty new_zeros new_ones new_full empty_like zeros_like ones_like full_like"
)


class ViewStep(NamedTuple):
    """A call that has made a view, without the tensor that it was given first."""

    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    position: int
    has_grad: bool


class _View(weakref.ref[Tensor]):
    """A view of a temporary, with the calls that lead to it from the tensor that owns the memory."""

    __slots__ = ("steps",)
    steps: tuple[ViewStep, ...]


class Temporaries:
    """The memory that calls in the caller have taken for their results, and the views of it."""

    def __init__(self) -> None:
        self._views = WeakMap[UntypedStorage, dict[int, _View]]()
        self._constant = WeakIdentitySet[UntypedStorage]()

    def __contains__(self, storage: UntypedStorage) -> bool:
        return storage in self._views

    def note_result(self, traits: Traits, call: Call, result: Any) -> None:
        """Take note of what a call in the caller has returned."""
        if type(result) is Tensor and base_of(result) is None:
            is_new = all(result is not it for it in call.tensors)
            if is_new and (storage := storage_of(result)) is not None and tensors_using(storage) == 1:
                self._views[storage] = {}
                if traits.name in _CONSTANTS:
                    self._constant.add(storage)
                return
        if len(call.tensors) == 1 and traits.rule is not None and call.args and call.args[0] is call.tensors[0]:
            self._note_views(call, result)

    def _note_views(self, call: Call, result: Any) -> None:
        parent = call.tensors[0]
        if (storage := storage_of(parent)) is None or (views := self._views.get(storage)) is None:
            return
        if (known := views.get(id(parent))) is None and base_of(parent) is not None:
            return
        for position, view in enumerate(tensors_in(result)):
            if view is not parent and base_of(view) is not None and storage_of(view) is storage:
                step = ViewStep(call.func, call.args[1:], call.kwargs, position, torch.is_grad_enabled())
                views[id(view)] = record = _View(view, partial(views.pop, id(view)))
                record.steps = (*(known.steps if known else ()), step)

    def note_edit(self, storage: UntypedStorage, is_exposed: bool) -> None:
        self._constant.discard(storage)
        if is_exposed:
            self._views.discard(storage)

    def note_any_edit(self) -> None:
        self._constant.clear()

    def is_constant(self, tensor: Tensor) -> bool:
        """Tell whether all elements are the same, or have never been given values."""
        return tensor.untyped_storage() in self._constant

    def is_alone(self, tensor: Tensor) -> bool:
        """Tell whether a tensor is a temporary without views, which may become a proxy by itself."""
        if base_of(tensor) is not None or not self._are_all(tensor, []):
            return False
        keeps_its_node = tensor.is_leaf or tensor.retains_grad or not torch.is_grad_enabled()
        return not (tensor.requires_grad and keeps_its_node)

    def family_of(self, tensor: Tensor) -> tuple[Tensor, list[tuple[Tensor, Sequence[ViewStep]]]] | None:
        """Return the owner of a tensor's memory and all views of it, if they have no history and may become proxies."""
        if (storage := storage_of(tensor)) is None or (records := self._views.get(storage)) is None:
            return None
        root = tensor if (base := base_of(tensor)) is None else base
        views = [(view, it.steps) for it in [*records.values()] if (view := it()) is not None]
        if root.requires_grad or any(it.requires_grad for it, _ in views):
            return None
        return (root, [*views]) if self._are_all(root, [it for it, _ in views]) else None

    def _are_all(self, root: Tensor, views: Sequence[Tensor]) -> bool:
        """Tell whether nothing but these tensors can see a temporary's memory, and it has no gaps."""
        storage = root.untyped_storage()
        return (
            storage in self._views
            and storage.resizable()
            and tensors_using(storage) == 1 + len(views)
            and has_owners(root, 1 + len(views))
            and all(has_owners(it, 1) for it in views)
            and all(map(can_swap, (root, *views)))
            and (root.is_contiguous() or root.is_contiguous(memory_format=torch.channels_last))
        )
