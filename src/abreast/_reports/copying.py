"""A private copy of a model, on which `check` and `profile` can make calls without touching the original.

It is a pickle that never leaves the process, because `copy.deepcopy` neither looks into a closure nor lets its caller
decide what to share. A shared object is pickled as its place in a list.
"""

import copy
import io
import operator
import pickle
import warnings
import weakref
from collections import deque
from contextlib import suppress
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._batch.tree import SCALARS
from .._errors import CannotSplit, is_out_of_memory, summarize, tolerating
from .._model.pickling import is_found_by_name, itself
from .._system.interrupts import is_from_a_handler, run_interruptibly
from .._torch.compilers import compiler_of, is_compiler, uncompiled
from .._torch.operators import is_operator

_PROTOCOL = pickle.HIGHEST_PROTOCOL
_STRUCTURE = (nn.Module, Tensor, dict, list, tuple, set, frozenset, deque, CellType)
"""Objects of these types are copied whatever they hold."""


def private_copy(model: nn.Module) -> nn.Module:
    """Return a plain, deep copy of a model, which shares with it the objects that cannot be copied.

    Those are locks, open files and the like, an object that holds one, such as a trainer, and an object that a module's
    `__getstate__` leaves out. Closures and hooks refer to the copy. Classes and importable functions stay themselves.
    Raise `CannotSplit` if a part of the model can be taken apart, but not put together again.
    """
    file = io.BytesIO()
    try:
        with torch.inference_mode(False):
            run_interruptibly((copier := _Copier(file, model)).dump, model)
            duplicate: nn.Module = run_interruptibly(_Rebuilder(file.getvalue(), copier.shared).load)
    except Exception as error:
        if is_out_of_memory(error) or is_from_a_handler(error):
            raise
        raise CannotSplit("it cannot be copied", "Keep what raises outside the model.", summarize(error)) from error
    return duplicate


class _AsItIs:
    """A value in a recipe that is to arrive as the very same object."""

    def __init__(self, value: object) -> None:
        self.value = value


class _Probe(pickle.Pickler):
    """A pickler that raises if an object holds something that cannot be copied. It stops at modules and code."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), _PROTOCOL, buffer_callback=lambda _: None)  # Which leaves arrays' data out.
        self.met: dict[int, object] = {}

    def persistent_id(self, obj: object) -> int | None:
        if type(obj) in SCALARS:
            return None
        if callable(obj) or isinstance(obj, Tensor | ModuleType):
            return 0
        self.met[id(obj)] = obj
        return None


class _Copier(pickle.Pickler):
    """A pickler that refers to what the copy shares, and has recipes for what `pickle` refuses."""

    def __init__(self, file: io.BytesIO, model: nn.Module) -> None:
        super().__init__(file, _PROTOCOL)
        self.shared: list[object] = []
        self._parts = {id(part) for part in (*model.modules(), *model.parameters(), *model.buffers())}
        self._probed: dict[int, object] = {}
        self._refused = {id(it): it for module in model.modules() for it in _left_out_by(module)}
        self._tensor_memo: dict[int, Any] = {}

    def persistent_id(self, obj: Any) -> int | None:
        """Return the place of a shared object in `shared`, or `None` for one that is to be copied."""
        if type(obj) in SCALARS:
            return None
        if type(obj) is not _AsItIs and self._is_copied(obj):
            return None
        self.shared.append(obj.value if type(obj) is _AsItIs else obj)
        return len(self.shared) - 1

    def _is_copied(self, obj: Any) -> bool:
        if type(obj) in weakref.ProxyTypes or type(obj) is weakref.ref:
            return id(_referent(obj)) in self._parts  # Nothing might hold a copy of anything else.
        if _is_definition(obj) or id(obj) in self._refused:
            return False
        if issubclass(type(obj), _STRUCTURE) or isinstance(obj, FunctionType | MethodType) or id(obj) in self._probed:
            return True
        with tolerating(Exception):
            if callable(obj):  # It may be a hook that holds the model, so only its own recipe counts.
                return _is_only_attributes(obj) or not isinstance(obj.__reduce_ex__(_PROTOCOL), str)
            (probe := _Probe()).dump(obj)
            self._probed |= probe.met
            return True
        self._refused[id(obj)] = obj
        return False

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in weakref.ProxyTypes or type(obj) is weakref.ref:
            return weakref.ref if type(obj) is weakref.ref else weakref.proxy, (_referent(obj),)
        if isinstance(obj, Tensor):
            return _recipe(itself, [_AsItIs(_copy_of(obj, self._tensor_memo))], vars(obj))
        if isinstance(obj, torch.jit.ScriptModule):
            return itself, (_AsItIs(_reloaded(obj)),)
        if isinstance(obj, MethodType):
            is_the_class_own = getattr(type(obj.__self__), getattr(obj, "__name__", ""), None) is obj.__func__
            return MethodType, (_AsItIs(obj.__func__) if is_the_class_own else obj.__func__, obj.__self__)
        if isinstance(obj, FunctionType):
            return _function_recipe(obj)
        if isinstance(obj, CellType):
            with suppress(ValueError):  # A variable that has no value yet.
                return CellType, (), {"cell_contents": obj.cell_contents}, None, None, _assign
            return CellType, ()
        # `__getstate__` is for files. It refuses parametrizations, and drops what `forward` may need.
        if callable(obj) and _is_only_attributes(obj):
            return _recipe(_blank, [type(obj)], vars(obj))
        return NotImplemented


class _Rebuilder(pickle.Unpickler):
    """An unpickler for what a `_Copier` has written."""

    def __init__(self, pickled: bytes, shared: list[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._shared = shared

    def persistent_load(self, place: int) -> object:
        return self._shared[place]


def _left_out_by(module: nn.Module) -> list[object]:
    """Return the objects that a module keeps out of its pickles, as a `LightningModule` does its trainer."""
    with tolerating(Exception):
        state = module.__getstate__()
        omitted = [value for name, value in vars(module).items() if state.get(name) is None]
        return [it for it in omitted if not (callable(it) or issubclass(type(it), _STRUCTURE))]
    return []


def _is_definition(obj: object) -> bool:
    """Tell whether a copy of an object would be of no use, or not the same thing. A bare `object()` is a sentinel."""
    if isinstance(obj, FunctionType):
        # Our closures hold an engine. Given any model but that engine's, they run it plain.
        is_ours = obj.__globals__.get("__name__", "").startswith("abreast.")
        return is_found_by_name(obj) or is_ours or not (obj.__closure__ or obj.__defaults__ or obj.__kwdefaults__)
    if isinstance(obj, BuiltinFunctionType):
        return not issubclass(type(obj.__self__), _STRUCTURE)
    return isinstance(obj, type | ModuleType | CodeType) or type(obj) is object or is_operator(obj) or is_compiler(obj)


def _is_only_attributes(obj: object) -> bool:
    """Tell whether all of an object's state is in its `__dict__`, and none in slots or a base that is written in C."""
    return type(obj).__basicsize__ == nn.Module.__basicsize__ and hasattr(obj, "__dict__")


def _referent(reference: Any) -> object:
    """Return what a weak reference or proxy refers to, or `None` if that has gone."""
    with suppress(ReferenceError):
        return reference() if type(reference) is weakref.ref else reference.__init__.__self__
    return None


def _copy_of(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        lazy: Any = type(tensor)
        duplicate: Tensor = lazy(tensor.requires_grad, tensor.device, tensor.dtype)
        return duplicate
    duplicate = copy.deepcopy(tensor.detach(), memo)  # The memo keeps views of one storage together.
    if isinstance(tensor, nn.Parameter):
        duplicate.__class__ = type(tensor)
    return duplicate.requires_grad_(tensor.requires_grad and tensor.is_leaf)


def _reloaded(module: torch.jit.ScriptModule) -> Any:
    """Return a copy of a scripted module, whose weights are held in C++."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # The user has been told that TorchScript is deprecated.
        torch.jit.save(module, file)
        return torch.jit.load(io.BytesIO(file.getvalue()))


def _recipe(make: Any, arguments: list[Any], attributes: dict[str, Any]) -> tuple[Any, ...]:
    # Unlike `dict(attributes)`, `items` leaves out the hidden attributes of a parallelized model.
    return make, tuple(arguments), dict(attributes.items()), None, None, _fill


def _function_recipe(function: FunctionType) -> tuple[Any, ...]:
    if compiler := compiler_of(function):
        return operator.call, (compiler, uncompiled(function))
    arguments = function.__code__, _AsItIs(function.__globals__), function.__name__, None, function.__closure__
    names = "__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__", "__doc__"
    return FunctionType, arguments, {name: getattr(function, name) for name in names}, None, None, _assign


def _blank(cls: type) -> object:
    return object.__new__(cls)


def _fill(obj: object, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)


def _assign(obj: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(obj, name, value)
