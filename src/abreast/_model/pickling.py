"""Picklers that send the user's functions and modules to another process, and bring objects of their classes back."""

import copyreg
import importlib
import io
import marshal
import operator
import pickle
import pkgutil
import sys
import warnings
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from .._batch.leaves import is_running_script
from .._batch.tree import SCALARS, flatten
from .._system.lifetimes import WeakValueMap
from .._torch.compilers import compiler_of, is_compiler, reduce_compiler, uncompiled
from .._torch.operators import is_operator
from .layers import MODULE_ATTRIBUTES
from .overrides import plain_function
from .reference import LooseMethod

_sent = WeakValueMap[tuple[str, str], type]()
"""The classes that have been sent by value. They come back by name, since loading one would rewrite the original."""


def is_found_by_name(definition: type | FunctionType) -> bool:
    found: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def is_importable(definition: type | FunctionType) -> bool:
    """Tell whether a worker finds this class or function by its name. Otherwise it is sent by value."""
    return not is_running_script(definition.__module__) and is_found_by_name(definition)


def is_installed(module: str) -> bool:
    """Tell whether a module is a library's, and not the user's own."""
    if module == "__main__" or module not in sys.modules:
        return False
    file = getattr(sys.modules[module], "__file__", None)
    return module.partition(".")[0] in {"torch", *sys.stdlib_module_names} or "-packages" in str(file)


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that writes to its own `file`, and sends by value the code that another process could not import."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is CodeType:  # cloudpickle would drop its file's name, and so a traceback's lines.
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, torch.jit.ScriptFunction):
            return _load_script, (obj.save_to_buffer({}),)
        if is_compiler(obj):
            return reduce_compiler(obj)
        if type(obj) is FunctionType and (compiler := compiler_of(obj)) and not is_importable(obj):
            return operator.call, (compiler, uncompiled(obj))
        if is_operator(obj):
            return pkgutil.resolve_name, (f"torch:ops.{obj}",)
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:  # Such as `torch.ops`.
            return pkgutil.resolve_name, (obj.__name__,)
        if isinstance(obj, type | FunctionType) and obj.__module__ != "__main__" and is_running_script(obj.__module__):
            cloudpickle.register_pickle_by_value(module := sys.modules[obj.__module__])
            try:
                return super().reducer_override(obj)
            finally:
                cloudpickle.unregister_pickle_by_value(module)
        return super().reducer_override(obj)


def _load_script(saved: bytes) -> Any:
    with warnings.catch_warnings(action="ignore"):  # The user has been told that TorchScript is deprecated.
        return torch.jit.load(io.BytesIO(saved)).forward


class ReturnPickler(ByValuePickler):
    """A worker's pickler for the caller, which names the classes that the caller has sent by value."""

    def dumps(self, obj: object) -> bytes:
        self.dump(obj)
        return self.file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ != "builtins" and not is_importable(obj):
            return _sent_class, (obj.__module__, obj.__name__)
        if type(obj) is PackedSequence:  # Its constructor would refuse the tensors that stand for a worker's.
            return PackedSequence._make, (tuple(obj),)
        return super().reducer_override(obj)


def _sent_class(module: str, name: str) -> type:
    return _sent[module, name]


def load_returned(pickled: bytes, persistent_load: Callable[[Any], Any] | None = None) -> Any:
    """Load what a `ReturnPickler` has dumped."""
    methods = {"persistent_load": staticmethod(persistent_load)} if persistent_load else {}
    return type("Unpickler", (pickle.Unpickler,), methods)(io.BytesIO(pickled)).load()


class ModelPickler(ByValuePickler):
    """A pickler that takes modules as their plain selves."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, nn.Module):
            if parametrize.is_parametrized(obj):  # It refuses only because its class has no name to import it by.
                return copyreg.__newobj__, (type(obj),), vars(obj).copy()  # type: ignore[attr-defined]
            return obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if type(obj) is LooseMethod:
            return itself, (obj.as_ordinary(),)
        if type(obj) is MethodType and getattr(type(obj.__self__), getattr(obj, "__name__", ""), None) is obj.__func__:
            return _method_of_class, (obj.__self__, obj.__name__)  # Not a copy of it, as of a decorated one.
        if type(obj) is weakref.ref and obj() is not None:
            return weakref.ref, (obj(),)
        if type(obj) is FunctionType and (plain := plain_function(obj)) is not None:
            return itself, (plain,)
        return super().reducer_override(obj)


class WorkerPickler(ModelPickler):
    """A pickler for another process. It leaves out the tensors, and lists them and the other objects that it meets."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.indices: dict[int, int] = {}
        """The position of each among `tensors`, by its `id`."""
        self.objects: dict[int, Any] = {}

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) in SCALARS or type(obj) is tuple:
            return None
        if not isinstance(obj, Tensor):
            self.objects.setdefault(id(obj), obj)
            return None
        if id(obj) not in self.indices:
            self.indices[id(obj)] = len(self.tensors)
            self.tensors.append(obj)
        return self.indices[id(obj)]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and not is_importable(obj):
            _sent[obj.__module__, obj.__name__] = obj
        # A closure that a library made, such as a hook, needs that library's globals and not copies of them.
        if type(obj) is FunctionType and not (is_importable(obj) or plain_function(obj) or compiler_of(obj)):
            home = obj.__globals__.get("__name__", "")
            if is_installed(home) and vars(sys.modules[home]) is obj.__globals__:
                return function_recipe(obj, _globals_of, home)
        return super().reducer_override(obj)


class CallPickler(WorkerPickler):
    """A pickler for modules that are to compute as the originals do.

    A `__getstate__` is meant for files. The tensors and numbers that it leaves out are sent all the same.
    """

    def reducer_override(self, obj: Any) -> Any:
        reduced: Any = super().reducer_override(obj)
        if not isinstance(obj, nn.Module) or not _has_own_state(type(obj)):
            return reduced
        make, arguments, state, items, entries, restore = [*reduced, None, None, None, None][:6]
        data = {name: it for name, it in vars(obj).items() if name not in MODULE_ATTRIBUTES and _is_data(it)}
        return make, arguments, (restore, state, data), items, entries, _restore_with_data


def _has_own_state(cls: type) -> bool:
    authors = (it for it in cls.__mro__[:-1] if not it.__module__.startswith("torch."))
    return any(vars(it).keys() & {"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"} for it in authors)


def _is_data(value: object) -> bool:
    leaves, _ = flatten(value, lambda it: type(it) in (tuple, list, dict))
    return all(type(it) in SCALARS or isinstance(it, Tensor | np.ndarray) for it in leaves)


def _restore_with_data(module: nn.Module, parts: tuple[Any, Any, dict[str, Any]]) -> None:
    restore, state, data = parts
    if state is not None:
        (restore or type(module).__setstate__)(module, state)
    vars(module).update(data)


def is_set(cell: CellType) -> bool:
    """Tell whether a closure's cell holds a value."""
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _method_of_class(instance: Any, name: str) -> MethodType:
    return MethodType(getattr(type(instance), name), instance)


def itself(obj: Any) -> Any:
    return obj


def function_recipe(function: FunctionType, get_globals: Callable[[Any], Any], source: Any) -> tuple[Any, ...]:
    """Return how to pickle a function with a copy of its closure, and with `get_globals(source)` as its globals."""
    cells = {index: cell.cell_contents for index, cell in enumerate(function.__closure__ or ()) if is_set(cell)}
    state = cells, function.__defaults__, function.__kwdefaults__, vars(function)
    return _empty_function, (function.__code__, get_globals, source), state, None, None, _fill_function


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _empty_function(code: CodeType, get_globals: Callable[[Any], Any], source: Any) -> FunctionType:
    return FunctionType(code, get_globals(source), None, None, tuple(CellType() for _ in code.co_freevars))


def _fill_function(function: Any, state: tuple[dict[int, Any], Any, Any, Any]) -> None:
    cells, function.__defaults__, function.__kwdefaults__, function.__dict__ = state
    for index, value in cells.items():
        function.__closure__[index].cell_contents = value
