"""A parcel that is opened in the process which made it copies its contents without sending any code by value."""

import io
import pickle
from collections.abc import Sequence
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from .._batch.leaves import is_atom
from .._batch.tree import SCALARS
from .._model.overrides import plain_function
from .._model.pickling import ModelPickler, function_recipe
from .._torch.compilers import compiler_of, is_compiler


class InProcessPickler(ModelPickler):
    """A pickler for a copy in the same process: classes and globals are referred to, never copied.

    Loading a `WorkerPickler`'s pickle here instead would rewrite the methods of every class that the script defines.
    """

    def __init__(self, indices: dict[int, int]) -> None:
        super().__init__()
        self.kept: list[Any] = []
        self._indices = indices

    def persistent_id(self, obj: Any) -> Any:
        """Return `None` for what is to be copied, and otherwise what `Loader.persistent_load` takes."""
        if isinstance(obj, Tensor) and id(obj) in self._indices:
            return self._indices[id(obj)]
        if type(obj) in SCALARS or not _is_identity(obj):
            return None
        self.kept.append(obj)
        return ~(len(self.kept) - 1)

    def reducer_override(self, obj: Any) -> Any:
        # A closure may hold the model or its parts, and the copy's must hold the copy's.
        if isinstance(obj, FunctionType) and plain_function(obj) is None and compiler_of(obj) is None:
            return function_recipe(obj, attrgetter("__globals__"), FunctionType(_nothing.__code__, obj.__globals__))
        return super().reducer_override(obj)


def _nothing() -> None:
    """A function without a closure is referred to, so one with this code carries its globals through a pickle."""


def _is_identity(obj: object) -> bool:
    """Tell whether a copy of `obj` would be no use, or not the same thing. A bare `object()` is a sentinel."""
    if isinstance(obj, FunctionType):
        return is_atom(obj) or not (obj.__closure__ or obj.__defaults__ or obj.__kwdefaults__)
    is_definition = isinstance(obj, type | ModuleType | torch.jit.ScriptFunction)
    return is_definition or isinstance(obj, Tensor) or type(obj) is object or is_compiler(obj)


class Loader(pickle.Unpickler):
    """An unpickler that puts other tensors in the place of those that were left out."""

    def __init__(self, pickled: bytes, tensors: Sequence[Tensor], kept: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors
        self._kept = kept

    def persistent_load(self, index: Any) -> Any:
        """Take a tensor's index, or the complement of one into `kept`."""
        return self._tensors[index] if index >= 0 else self._kept[~index]
