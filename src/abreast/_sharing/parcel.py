"""`share` moves tensors to shared memory, and returns a `Parcel` that carries them to other processes."""

import pickle
import sys
from collections.abc import Collection, Sequence
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn

from .._batch.leaves import describe
from .._batch.tree import flatten, leaf_paths
from .._errors import is_out_of_memory, summarize
from .._model.pickling import WorkerPickler, is_found_by_name
from .._system.support import require_support
from .._torch.private import can_swap_memory, sparse_parts
from .._transport.shared_memory.parameters import SharedLocation, share_for_good, storage_for_good
from .._transport.shared_memory.segment import SharedSegment
from .in_process import InProcessPickler, Loader
from .names import Names
from .tensors import TensorSpec, first_users
from .transit import PicklableSegment

Contents = TypeVar("Contents")


def share(obj: Contents) -> "Parcel[Contents]":
    """Move the tensors in `obj` to shared memory, in place, and return a parcel from which any process gets them.

    `obj` is a tensor, a module or any container of them. Send the parcel as a process's argument, or through a queue,
    a pipe or a pool. A `.grad` that exists now is shared too. One that is `None` stays each process's own.
    """
    require_support("share")
    leaves, tree_spec = flatten(obj)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and not leaf.is_leaf:
            raise RuntimeError(
                f"{leaf_paths(tree_spec, 'obj')[index]} is a non-leaf tensor that requires grad, and a graph cannot "
                "reach another process. Share its detach()."
            )
    return Parcel(obj)


class Parcel(Generic[Contents]):
    """A parcel carries what was given to `share`. Its tensors are shared, and all else is a copy as of that call."""

    __module__ = "abreast"

    def __init__(self, obj: Contents) -> None:
        pickler = _ParcelPickler()
        try:
            pickler.dump(obj)
            extras = _extras_of(pickler.tensors)
            pickler.dump(extras)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            objects = [*pickler.objects.values()]
            culprit = Names(objects).of(objects[-1], "obj") if objects else "obj"
            raise TypeError(
                f"{culprit} cannot be sent to another process ({summarize(error)}). Leave it out of what you share."
            ) from None
        for tensor in pickler.tensors:
            _require_shareable(tensor, pickler.objects.values())
        # For this process and those forked from it, where loading a class that was sent by value would rewrite it.
        in_process = InProcessPickler(pickler.indices)
        in_process.dump(obj)
        in_process.dump(extras)
        self._in_process: tuple[bytes, Sequence[Any]] | None = in_process.file.getvalue(), in_process.kept

        parts = [sparse_parts(tensor.detach()) if tensor.is_sparse else (tensor,) for tensor in pickler.tensors]
        dense = [part for group in parts for part in group]
        specs = map(TensorSpec.of, dense, first_users(dense))
        recipes = [
            _TensorRecipe.of(tensor, [next(specs) for _ in group])
            for tensor, group in zip(pickler.tensors, parts, strict=True)
        ]
        self._memories, places = _share_storages(dense)
        for tensor, group in zip(pickler.tensors, parts, strict=True):
            if tensor.is_sparse and not can_swap_memory():  # Only the aliases of its indices and values have moved.
                tensor.data = _sparse_around(group[0], group[-1], tensor.shape, tensor.is_coalesced())
        # In shared memory too, so that a parcel fits in any pipe, and its sender can exit before it is read.
        self._manifest = PicklableSegment.of(_segment_with(pickle.dumps((pickler.file.getvalue(), recipes, places))))

    def open(self) -> Contents:
        """Return a new object like the original, around the shared memory. Call it as often as you like."""
        pickled, recipes, places = pickle.loads(self._manifest.segment.memory(1))
        storages = {index: self._storage(*place) for index, place in places.items()}
        with torch.inference_mode(False):
            tensors = [recipe.build(storages) for recipe in recipes]
        pickled, kept = self._in_process or (pickled, ())
        loader = Loader(pickled, tensors, kept)
        try:
            obj: Contents = loader.load()
            extras = loader.load()
        except (AttributeError, ImportError) as error:
            raise RuntimeError(
                f"The parcel needs code that this process lacks ({summarize(error)}). Define its classes in a module, "
                "or in the script outside the __main__ guard."
            ) from None
        for tensor, (cls, attributes, gradient) in zip(tensors, extras, strict=False):
            tensor.__class__, tensor.grad = cls, gradient
            vars(tensor).update(attributes)
        return obj

    def _storage(self, number: int, offset: int, size: int) -> UntypedStorage:
        memory = self._memories[number]
        if isinstance(memory, _SharedByTorch):
            return memory.tensor.untyped_storage()
        return storage_for_good(SharedLocation(memory.segment, offset, size))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_in_process": None}


class _ParcelPickler(WorkerPickler):
    """This pickler names a script's classes as multiprocessing does, so that `isinstance` holds in a child process."""

    def reducer_override(self, obj: Any) -> Any:
        in_script = isinstance(obj, type | FunctionType) and obj.__module__ == "__main__" and is_found_by_name(obj)
        if in_script and hasattr(sys.modules["__main__"], "__file__"):
            return NotImplemented
        return super().reducer_override(obj)


def _extras_of(tensors: list[Tensor]) -> list[tuple[type, dict[str, Any], Tensor | None]]:
    return [(type(tensor), vars(tensor), tensor.grad if tensor.is_leaf else None) for tensor in tensors]


def _require_shareable(tensor: Tensor, objects: Collection[Any]) -> None:
    if nn.parameter.is_lazy(tensor):
        kind, way_out = "lazy and has no shape yet", "Call the module once first."
    elif tensor.is_conj() or tensor.is_neg():
        kind, way_out = "a lazily conjugated view", "Share its clone()."
    elif (
        tensor.device.type not in ("cpu", "cuda")
        or tensor.layout not in (torch.strided, torch.sparse_coo)
        or tensor.is_quantized
        or tensor.is_nested
        or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    ):
        kind, way_out = describe(tensor), "Dense and sparse COO tensors on the CPU or CUDA can be."
    else:
        return
    name = Names([*objects]).of(tensor, "a tensor") if objects else "obj"
    raise TypeError(f"{name} is {kind}, so it cannot be shared. {way_out}")


class _TensorRecipe(NamedTuple):
    """A recipe says how to rebuild one tensor on the shared memory."""

    parts: list[TensorSpec]
    """The spec of the tensor itself, or those of a sparse one's indices and values."""
    sparse: tuple[torch.Size, bool] | None
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor, parts: list[TensorSpec]) -> "_TensorRecipe":
        sparse = (tensor.shape, tensor.is_coalesced()) if tensor.is_sparse else None
        # A non-leaf on a module is left over from its last call, as with the old `weight_norm`.
        return cls(parts, sparse, tensor.requires_grad and tensor.is_leaf)

    def build(self, storages: dict[int, UntypedStorage]) -> Tensor:
        data, *values = (part.data(storages) for part in self.parts)
        if self.sparse is not None:
            data = _sparse_around(data, values[0], *self.sparse)
        return data.requires_grad_(self.requires_grad)


def _sparse_around(indices: Tensor, values: Tensor, shape: torch.Size, is_coalesced: bool) -> Tensor:
    """Return a sparse tensor on the memory of `indices` and `values`."""
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, is_coalesced=is_coalesced, check_invariants=False
    )


class _SharedByTorch:
    """This wrapper leaves it to torch to send CUDA memory, or memory that `share_memory_()` has shared.

    Moving such memory would cut off the processes that use it.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())

    def __getstate__(self) -> bytes:
        return bytes(ForkingPickler.dumps(self.tensor))  # Outright, since any other pickler would copy it.

    def __setstate__(self, pickled: bytes) -> None:
        self.tensor = ForkingPickler.loads(pickled)


def _share_storages(
    tensors: list[Tensor],
) -> tuple[list[PicklableSegment | _SharedByTorch], dict[int, tuple[int, int, int]]]:
    """Move the tensors' storages to shared memory, and return those memories and each storage's place in them.

    A place is the index of a memory, an offset and a size. Its key is the index of the first tensor on that storage.
    """
    firsts = set(first_users(tensors))
    ours = {index: tensor for index, tensor in enumerate(tensors) if not tensor.untyped_storage().is_shared()}
    homes = dict(zip(ours, share_for_good(list(ours.values())), strict=True))
    numbers: dict[PicklableSegment | _SharedByTorch, int] = {}
    places = {}
    for index in firsts:
        home = homes.get(index)
        memory = _SharedByTorch(tensors[index]) if home is None else PicklableSegment.of(home.segment)
        places[index] = numbers.setdefault(memory, len(numbers)), *((0, 0) if home is None else home[1:])
    return list(numbers), places


def _segment_with(contents: bytes) -> SharedSegment:
    segment = SharedSegment()
    segment.grow(len(contents))
    segment.memory(len(contents))[:] = contents
    return segment
