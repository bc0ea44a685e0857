"""A parcel that is opened in the process which made it copies its contents without sending any code by value."""

import io
import pickle
from collections.abc import Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from .._batch.leaves import is_atom
from .._batch.tree import SCALARS
from .._model.overrides import plain_function
from .._model.pickling import ModelPickler, fill_function, state_of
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
            return _empty_function, (_Original(obj),), state_of(obj), None, None, fill_function
        return super().reducer_override(obj)


class _Original:
    """This carries a function through a pickle by reference, so that its copy can be built from it."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function


def _is_identity(obj: object) -> bool:
    """Tell whether a copy of `obj` would be no use, or not the same thing. A bare `object()` is a sentinel."""
    if isinstance(obj, FunctionType):
        return is_atom(obj) or not (obj.__closure__ or obj.__defaults__ or obj.__kwdefaults__)
    is_definition = isinstance(obj, type | ModuleType | torch.jit.ScriptFunction | _Original)
    return is_definition or isinstance(obj, Tensor) or type(obj) is object or is_compiler(obj)


def _empty_function(original: _Original) -> FunctionType:
    function = original.function
    cells = tuple(CellType() for _ in function.__closure__ or ())
    duplicate = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    vars(duplicate).update(vars(function))
    return duplicate


class Loader(pickle.Unpickler):
    """An unpickler that puts other tensors in the place of those that were left out."""

    def __init__(self, pickled: bytes, tensors: Sequence[Tensor], kept: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors
        self._kept = kept

    def persistent_load(self, index: Any) -> Any:
        """Take a tensor's index, or the complement of one into `kept`."""
        return self._tensors[index] if index >= 0 else self._kept[~index]
