"""Provenance records where each tensor comes from, to catch replicas that disagree and edits that must not happen."""

import gc
import weakref
import zlib
from collections.abc import Iterable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from .._errors import USE_A_SUBMODULE, CannotSplit, users_line
from .._torch.private import (
    active_functorch_transform,
    is_referenced_from_python,
    next_sequence_number,
    sequence_number,
    tensors_using,
    without_function_modes,
)
from .placement import Partition
from .tensor import Sharded, local_of

_DEEPEST_HOLDER, _MOST_MEMBERS = 14, 128
"""How deep and wide `hold` searches. Anything larger is a program's data, and not a few captured variables."""


class ModelTensors(NamedTuple):
    """These facts about a replica's parameters and buffers are all that a tracker needs of the model."""

    indices: dict[int, int]
    """The index of each tensor, by its `id`. The index is the same in every replica."""
    weights: frozenset[UntypedStorage]
    """The parameters' memory, which replicas may have in common with the user's model."""
    buffers: frozenset[UntypedStorage]
    device: torch.device

    @classmethod
    def of(cls, tensors: Sequence[Tensor], weights: Iterable[Tensor], device: torch.device) -> "ModelTensors":
        shared = frozenset(weight.untyped_storage() for weight in weights)
        buffers = frozenset(tensor.untyped_storage() for tensor in tensors) - shared
        return cls({id(tensor): index for index, tensor in enumerate(tensors)}, shared, buffers, device)


class Provenance:
    """This class records the origins of the tensors of one call in one replica.

    Each tensor has a fingerprint, which is a hash of the function that made it, of that call's shapes and scalars, and
    of its operands' fingerprints. A tensor that no tracked call has made, such as a global or one from NumPy, is hashed
    by its contents. So replicas whose results have equal fingerprints have computed the same thing.
    """

    def __init__(self, model: ModelTensors) -> None:
        self.effects = 0
        """A hash of the calls that have an effect besides their result, such as an edit in place."""
        self.model = model
        self.has_admitted = False
        """Whether the call has met a tensor on the model's device that no tracked call has made."""
        self.replaced_buffers: dict[Tensor, Tensor] = {}
        """The buffers whose `.data` has been assigned to, each with the data that it had before."""
        self.argument_partitions: dict[int, Partition] = {}
        """The partitions of the sharded arguments, by the size of the sharded axis."""
        self._replicated: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self.sharded: list[weakref.ref[Tensor]] = []
        self._held: dict[int, weakref.ref[Tensor]] = {}
        self._first_node = next_sequence_number()
        self._arguments: set[UntypedStorage] = set()
        self._outside: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._undo: list[tuple[UntypedStorage, UntypedStorage]] = []
        self._copied_from: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage] = weakref.WeakKeyDictionary()

    def record(self, tensor: Tensor, fingerprint: int) -> None:
        if type(tensor) is Sharded:
            if not tensor.fingerprint:
                self.sharded.append(weakref.ref(tensor))
            tensor.fingerprint = fingerprint
        else:
            self._replicated[id(tensor)] = weakref.ref(tensor), fingerprint

    def record_arguments(self, tensors: Sequence[Tensor], fixed: Sequence[Tensor]) -> None:
        """Give the call's tensors their fingerprints. `fixed` are those among them that must not be edited."""
        for position, tensor in enumerate(tensors):
            self.record(tensor, hash((position, -1)))
            if type(tensor) is Sharded and (placement := tensor.spec.placement).axis is not None:
                self.argument_partitions.setdefault(placement.partition.size, placement.partition)
        self._arguments = {local_of(tensor).untyped_storage() for tensor in fixed}

    def known(self, tensor: Tensor) -> int | None:
        """Return the fingerprint of a tensor that the model has or that this call has met."""
        if type(tensor) is Sharded:
            return tensor.fingerprint
        if (index := self.model.indices.get(id(tensor))) is not None:
            return index
        entry = self._replicated.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def admit(self, tensor: Tensor, is_read: bool) -> int:
        """Return a fingerprint for a tensor that no tracked call has made. Its contents count if they are read."""
        if active_functorch_transform():
            raise transforms_inside("a torch.func transform such as vmap")
        if tensor.requires_grad and not self._is_from_this_call(tensor):
            raise uses_foreign_gradient()
        fingerprint = content_hash(tensor) if is_read else 0
        self.has_admitted |= tensor.device == self.model.device
        if _has_storage(tensor):
            self._outside.add(tensor.untyped_storage())
        self.record(tensor, fingerprint)
        return fingerprint

    def _is_from_this_call(self, tensor: Tensor) -> bool:
        node = tensor.grad_fn
        return node is not None and self._first_node <= sequence_number(node) < next_sequence_number()

    def note_copy(self, copy: Tensor, source: Tensor) -> None:
        """Remember that the model holds a view of a gathered copy, where the plain model has a view of `source`."""
        self._copied_from[copy.untyped_storage()] = local_of(source).untyped_storage()

    def before_edit(self, tensor: Tensor) -> None:
        """Raise `CannotSplit` if editing `tensor` in place would not do what it does in the plain model."""
        if not _has_storage(local := local_of(tensor)):
            return
        storage = local.untyped_storage()
        if storage in self.model.weights:
            raise edits_parameter()
        if storage in self._arguments:
            raise edits_argument()
        if self._copied_from and (storage in self._copied_from or storage in self._copied_from.values()):
            raise edits_gathered_view()
        if self._outside and storage in self._outside:
            self._outside.discard(storage)
            self._undo.append((storage, storage.clone()))

    def is_temporary(self, tensor: Tensor) -> bool:
        """Tell whether a replicated tensor has memory that only this call knows of."""
        storage, model = tensor.untyped_storage(), self.model
        others = model.weights, model.buffers, self._arguments, self._outside, self._copied_from, dict(self._undo)
        return self.known(tensor) is not None and not any(storage in group for group in others)

    def restore_buffers(self) -> None:
        """Give the replaced buffers their own memory back, with the new values, unless a view still reads the old."""
        while self.replaced_buffers:
            buffer, old = self.replaced_buffers.popitem()
            if (buffer.shape, buffer.dtype) == (old.shape, old.dtype) and tensors_using(old.untyped_storage()) == 1:
                buffer.data = old.copy_(buffer.detach())

    def undo_edits(self) -> None:
        """Restore the tensors from outside the model, which the call will edit again if it is repeated."""
        for storage, before in self._undo:
            if storage.nbytes() == before.nbytes():
                storage.copy_(before)
        self.keep_edits()

    def keep_edits(self) -> None:
        """Forget how to undo this call's edits, and stop guarding its arguments."""
        self._undo, self._arguments = [], set()

    def hold(self, holder: object) -> None:
        """Leave out of `survivors` the tensors that a closure or container keeps for the backward pass."""
        level = [holder]
        for _ in range(_DEEPEST_HOLDER):
            self._held.update({id(it): weakref.ref(it) for it in level if isinstance(it, Tensor)})
            level = [member for it in level for member in _members(it)]

    def survivors(self) -> list[Tensor]:
        """Return this replica's sharded or non-leaf tensors that something else, such as a global, still holds."""
        found: dict[int, Tensor] = {}
        for reference in [*self.sharded, *(reference for reference, _ in self._replicated.values())]:
            key = id(reference())
            is_held = key in self._held and self._held[key]() is reference()
            if not is_held and _is_tied(reference()) and key not in found and is_referenced_from_python(reference):
                found[key] = reference()  # type: ignore[assignment]
        return sorted(found.values(), key=lambda tensor: self.known(tensor) or 0)

    def end_pass(self) -> None:
        """Leave the tensors that exist by now out of the next pass's survivors."""
        self.sharded = []
        self._held.update(
            {key: reference for key, (reference, _) in self._replicated.items() if reference() is not None}
        )


def _members(holder: object) -> list[Any]:
    if isinstance(holder, FunctionType):
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__]
    if isinstance(holder, Tensor | nn.Module | type | ModuleType):
        return []
    members = gc.get_referents(holder)
    return members if len(members) <= _MOST_MEMBERS else []


def _is_tied(tensor: Tensor | None) -> bool:
    return tensor is not None and (type(tensor) is Sharded or tensor.grad_fn is not None)


def _has_storage(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta


def content_hash(tensor: Tensor) -> int:
    """Return a hash of a tensor's values that is the same in every process."""
    if tensor.is_meta or tensor.is_nested or not tensor.numel():
        return 0
    with without_function_modes():
        values = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        flat = torch.empty(values.numel(), dtype=values.dtype, device="cpu")
        flat.view(values.shape).copy_(values)
        return zlib.crc32(flat.view(torch.uint8).numpy().data)


def edits_argument() -> CannotSplit:
    return CannotSplit("forward() edits an argument in place", "Have it work on a copy, and return what it changes.")


def edits_parameter() -> CannotSplit:
    return CannotSplit("forward() edits a parameter in place or uses its .grad", USE_A_SUBMODULE)


def edits_gathered_view() -> CannotSplit:
    return CannotSplit(
        f"near {users_line()}, a tensor is edited in place while it shares its memory with a view or a NumPy array "
        "for which the rows had to be gathered",
        "Take that view or array of a clone, or do not edit in place.",
    )


def uses_foreign_gradient() -> CannotSplit:
    return CannotSplit(
        "forward() uses a tensor that requires grad but is neither an argument nor one of the model's parameters",
        "Pass it as an argument, or make it a parameter.",
    )


def transforms_inside(transform: str) -> CannotSplit:
    return CannotSplit(
        f"at {users_line()}, forward() uses {transform}, through which rows cannot be followed",
        "If the function that applies it treats each row by itself, call abreast.rowwise(function) in its place.",
    )
