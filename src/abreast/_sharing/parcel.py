"""`share` moves tensors to shared memory, and returns a `Parcel` that carries them to other processes."""

import pickle
import re
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn

from .._batch.leaves import describe
from .._batch.tree import flatten, is_branch, leaf_paths
from .._errors import is_out_of_memory, summarize
from .._model.pickling import WorkerPickler, is_found_by_name
from .._system.interrupts import run_interruptibly
from .._system.support import require_support
from .._torch.modules import MEMBER_TABLES
from .._torch.storage import is_plain
from .._torch.swapping import can_swap_memory
from .._torch.tensors import sparse_parts
from .._transport.shared_memory.parameters import SharedLocation, share_for_good, storage_for_good
from .._transport.shared_memory.segment import SharedSegment
from .in_process import InProcessPickler, Loader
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
    return run_interruptibly(Parcel, obj)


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
            culprit = _path_to([*pickler.objects.values()], obj)
            raise TypeError(
                f"{culprit} cannot be sent to another process ({summarize(error)}). Leave it out of what you share."
            ) from None
        for tensor in pickler.tensors:
            _require_shareable(tensor, obj)
        # For this process and those forked from it, where loading a class that was sent by value would rewrite it.
        in_process = InProcessPickler(pickler.indices)
        in_process.dump(obj)
        in_process.dump(extras)
        self._in_process: tuple[bytes, Sequence[Any]] | None = in_process.file.getvalue(), in_process.kept

        parts = [sparse_parts(tensor.detach()) if tensor.is_sparse else (tensor,) for tensor in pickler.tensors]
        self._memories, places = _share_storages([part for group in parts for part in group])
        recipes = list(map(_TensorRecipe.of, pickler.tensors, parts))
        for tensor, group in zip(pickler.tensors, parts, strict=True):
            if tensor.is_sparse and not can_swap_memory():  # Only the aliases of its indices and values have moved.
                tensor.data = _sparse_around(group[0], group[-1], tensor.shape, tensor.is_coalesced())
        # In shared memory too, so that a parcel fits in any pipe, and its sender can exit before it is read.
        self._manifest = PicklableSegment.of(_segment_with(pickle.dumps((pickler.file.getvalue(), recipes, places))))

    def open(self) -> Contents:
        """Return a new object like the original, around the shared memory. Call it as often as you like."""
        pickled, recipes, places = pickle.loads(self._manifest.segment.memory(1))
        storages = {place: self._storage(*place) for place in {*places}}
        in_order = map(storages.__getitem__, places)
        with torch.inference_mode(False):
            tensors = [recipe.build(in_order) for recipe in recipes]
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
    """A pickler that names a script's classes as multiprocessing does, so that `isinstance` holds in a child."""

    def reducer_override(self, obj: Any) -> Any:
        in_script = isinstance(obj, type | FunctionType) and obj.__module__ == "__main__" and is_found_by_name(obj)
        if in_script and hasattr(sys.modules["__main__"], "__file__"):
            return NotImplemented
        return super().reducer_override(obj)


def _extras_of(tensors: list[Tensor]) -> list[tuple[type, dict[str, Any], Tensor | None]]:
    return [(type(tensor), vars(tensor), tensor.grad if tensor.is_leaf else None) for tensor in tensors]


def _require_shareable(tensor: Tensor, root: object) -> None:
    if nn.parameter.is_lazy(tensor):
        kind, way_out = "lazy and has no shape yet", "Call the module once first."
    elif tensor.is_conj() or tensor.is_neg():
        kind, way_out = "a lazily conjugated view", "Share its clone()."
    elif tensor.device.type not in ("cpu", "cuda") or not (tensor.is_sparse or is_plain(tensor)):
        kind, way_out = describe(tensor), "Dense and sparse COO tensors on the CPU or CUDA can be."
    else:
        return
    raise TypeError(f"{_path_to([tensor], root)} is {kind}, so it cannot be shared. {way_out}")


def _path_to(suspects: Sequence[object], root: object) -> str:
    """Return an expression such as `obj.encoder.cache[0]`, for the last of the `suspects` that one leads to."""
    leaves, tree_spec = flatten(root, lambda it: is_branch(it) or isinstance(it, nn.Module))
    paths = dict(zip(map(id, leaves), leaf_paths(tree_spec, "obj"), strict=True))
    path = next((paths[id(it)] for it in reversed(suspects) if id(it) in paths), "obj")
    return re.sub(rf"\.(?:{'|'.join(MEMBER_TABLES)})\['(\w+)'\]", r".\1", path)


class _TensorRecipe(NamedTuple):
    """A recipe says how to rebuild one tensor on the shared memory."""

    parts: list[tuple[torch.dtype, int, torch.Size, tuple[int, ...]]]
    """The dtype, offset, shape and strides of the tensor itself, or of a sparse one's indices and values."""
    sparse: tuple[torch.Size, bool] | None
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor, parts: Sequence[Tensor]) -> "_TensorRecipe":
        layouts = [(it.dtype, int(it.storage_offset()), it.shape, it.stride()) for it in parts]
        sparse = (tensor.shape, tensor.is_coalesced()) if tensor.is_sparse else None
        # A non-leaf on a module is left over from its last call, as with the old `weight_norm`.
        return cls(layouts, sparse, tensor.requires_grad and tensor.is_leaf)

    def build(self, storages: Iterator[UntypedStorage]) -> Tensor:
        pairs = zip(self.parts, storages, strict=False)
        data, *values = (torch.empty(0, dtype=it[0], device=on.device).set_(on, *it[1:]) for it, on in pairs)
        if self.sparse is not None:
            data = _sparse_around(data, values[0], *self.sparse)
        return data.requires_grad_(self.requires_grad)


def _sparse_around(indices: Tensor, values: Tensor, shape: torch.Size, is_coalesced: bool) -> Tensor:
    """Return a sparse tensor on the memory of `indices` and `values`."""
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, is_coalesced=is_coalesced, check_invariants=False
    )


class _SharedByTorch:
    """A wrapper that leaves it to torch to send CUDA memory, or memory that `share_memory_()` has shared.

    Moving such memory would cut off the processes that use it.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())

    def __getstate__(self) -> bytes:
        return bytes(ForkingPickler.dumps(self.tensor))  # Outright, since any other pickler would copy it.

    def __setstate__(self, pickled: bytes) -> None:
        self.tensor = ForkingPickler.loads(pickled)


def _share_storages(tensors: list[Tensor]) -> tuple[list[Any], list[tuple[int, int, int]]]:
    """Move the tensors to shared memory. Return those memories, and for each tensor its memory, offset and size."""
    ours = [it for it in tensors if not it.untyped_storage().is_shared()]
    homes = dict(zip(map(id, ours), share_for_good(ours), strict=True))
    numbers: dict[PicklableSegment | _SharedByTorch, int] = {}
    places = {}
    for storage, tensor in {it.untyped_storage(): it for it in tensors}.items():
        home = homes.get(id(tensor))
        memory = _SharedByTorch(tensor) if home is None else PicklableSegment.of(home.segment)
        places[storage] = numbers.setdefault(memory, len(numbers)), *((0, 0) if home is None else home[1:])
    return list(numbers), [places[it.untyped_storage()] for it in tensors]


def _segment_with(contents: bytes) -> SharedSegment:
    segment = SharedSegment()
    segment.grow(len(contents))
    segment.memory(len(contents))[:] = contents
    return segment
