"""A snapshot captures a model as it is at one moment, so that replicas can be built from it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._batch.leaves import describe, is_ordinary
from .._errors import CannotSplit, is_out_of_memory, not_rebuilt, summarize
from .cargo import Manifest
from .names import Names
from .pickling import InProcessPickler, Loader, WorkerPickler
from .stand_ins import Tripwire
from .tensors import TensorSpec, first_users, is_weight

_WORTH_LENDING = 4 << 20


class PickledModel(NamedTuple):
    """This is a model in pickled form, which lacks only its tensors."""

    pickled: bytes
    kept: Sequence[Any] = ()
    """The objects of this process that the pickle refers to. A pickle for another process has none."""

    def build(self, tensors: Sequence[Tensor], wire: Tripwire) -> tuple[nn.Module, list[Any]]:
        """Return the model, rebuilt around `tensors`, and its counterpart of each of the snapshot's `objects`."""
        loader = Loader(self.pickled, tensors, self.kept, wire)
        with wire.armed():  # A `__setstate__` may read what is withheld.
            try:
                model, tensor_attributes, objects = loader.load(), loader.load(), loader.load()
            except Exception as error:
                raise not_rebuilt("the model", error) from None
        wire.guard_names(objects)
        for tensor, attributes in zip(tensors, tensor_attributes, strict=False):
            vars(tensor).update(attributes)
        # In a worker, a class is rewritten in place whenever it arrives again, as it does with an argument of its
        # type. So only replica 0, which has the real class, can tell whether `forward` writes to one.
        return model, [obj if self.kept or not isinstance(obj, type) else None for obj in objects]


class Snapshot:
    """A snapshot holds all that `model` reaches: its attributes, and the globals named by code that is sent by value.

    `objects` and `tensors` are the model's own, and their order is the same in every replica. If the model cannot
    be sent, `obstacle` says why, and the lists hold what was reached: enough to notice the user removing it.
    """

    def __init__(self, model: nn.Module, keeps_hooks: bool = False, manifest: Manifest | None = None) -> None:
        """Pickle the model. Unless `keeps_hooks`, leave out its own hooks and wrappers: replicas run inside those."""
        self._root = None if keeps_hooks else model
        for_workers = WorkerPickler(self._root, manifest=manifest)
        self.objects: list[Any] = for_workers.objects
        self.tensors: list[Tensor] = for_workers.tensors
        self.obstacle: CannotSplit | None = None
        self.is_pickled = False
        try:
            self._pickle(model, for_workers, manifest)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.obstacle = CannotSplit(
                f"{self.names.of(self.objects[-1], 'the model')} cannot be sent to another process",
                "Keep it outside the model, or leave it out in __getstate__.",
                summarize(error),
            )
        else:
            self.is_pickled, self.obstacle = True, self._unusual_tensor()

    def _pickle(self, model: nn.Module, for_workers: WorkerPickler, manifest: Manifest | None) -> None:
        for_workers.dump(model)
        tensor_attributes = [vars(tensor) for tensor in self.tensors]
        for_workers.dump(tensor_attributes)
        objects = tuple(self.objects)
        for_workers.dump(objects)
        self.objects = list(objects)
        self.for_workers = PickledModel(for_workers.file.getvalue())

        in_process = InProcessPickler(self._root, for_workers.indices, manifest=manifest)
        in_process.dump(model)
        in_process.dump(tensor_attributes)
        in_process.stop_copying()
        in_process.dump(objects)
        self.for_this_process = PickledModel(in_process.file.getvalue(), in_process.kept)
        # A tensor that is reached only through a global is not the model's: replica 0 would use the original.
        self.own_tensors = sorted(in_process.tensors_met)
        self.weights = [index for index in self.own_tensors if is_weight(self.tensors[index])]

    def drop_pickles(self) -> None:
        """Free the pickles once the replicas are built. Each holds a copy of every array that `forward` reads."""
        del self.for_workers, self.for_this_process

    def _unusual_tensor(self) -> CannotSplit | None:
        for tensor in self.tensors:
            if is_ordinary(tensor) and not (tensor.is_conj() or tensor.is_neg()):
                continue
            name = self.names.of(tensor, "a tensor of the model")
            if nn.parameter.is_lazy(tensor):
                return CannotSplit(f"{name} is lazy and has no shape yet", "Call the module that owns it once.")
            kind = "a lazily conjugated view" if is_ordinary(tensor) else describe(tensor)
            return CannotSplit(f"{name} is {kind}", "Workers can take only plain, dense tensors.")
        return None

    def replace_root(self, alias: nn.Module) -> None:
        """Hold an object with the model's `__dict__` instead of the model, so as not to keep that alive."""
        self._root, self.objects[0] = None, alias
        vars(self).pop("names", None)

    @cached_property
    def names(self) -> Names:
        return Names(self.objects)

    def shared_indices(self) -> list[int]:
        """Return the indices of the tensors on a weight's memory. Replicas read those in place, and copy all others."""
        storages = {tensor.untyped_storage() for tensor in self.tensors if is_weight(tensor)}
        return [index for index, tensor in enumerate(self.tensors) if tensor.untyped_storage() in storages]

    def large_buffers(self) -> list[int]:
        """Return the indices of the tensors on those large storages of the model's own that hold no weight."""
        storages = {self.tensors[index].untyped_storage() for index in self.own_tensors}
        storages -= {it.untyped_storage() for it in self.tensors if it.requires_grad or is_weight(it)}
        large = {it for it in storages if it.nbytes() >= _WORTH_LENDING and it.device.type == "cpu"}
        return [index for index, tensor in enumerate(self.tensors) if tensor.untyped_storage() in large]

    def specs(self) -> list[TensorSpec]:
        return list(map(TensorSpec.of, self.tensors, first_users(self.tensors)))
