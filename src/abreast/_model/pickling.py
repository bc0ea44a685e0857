"""This module pickles a model without its tensors, for another process or for a copy in this one."""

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
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._batch.leaves import is_atom, is_running_script
from .._batch.tree import SCALARS
from .._integrations.accelerate import reduce_wrapper
from .._integrations.torch_geometric import reduce_generated, regenerates_on_loading
from .._torch.compilers import compiler_of, is_compiler, reduce_compiler, uncompiled
from .._torch.private import COMPILED_CALL, FORWARD_HOOK_TABLES, HOOK_TABLES, is_operator
from .cargo import Manifest
from .omissions import may_omit, with_omissions
from .overrides import Overrides, plain_function
from .reference import LooseMethod
from .scopes import has_own_globals, is_importable, is_installed
from .stand_ins import Placeholder, Tripwire

COMPILER = "_abreast_compiler"
"""In a replica, the attribute of a module whose original has been compiled in place."""


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This pickler writes to its own `file`, and sends by value the code that another process could not import."""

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
        return reduce_generated(obj) or super().reducer_override(obj)


def _load_script(saved: bytes) -> Any:
    with warnings.catch_warnings(action="ignore"):  # The user has been told that TorchScript is deprecated.
        return torch.jit.load(io.BytesIO(saved)).forward


class _ModelPickler(ByValuePickler):
    """This pickles modules as their plain selves. `root`, if given, is the parallelized one, and loses its hooks."""

    def __init__(self, root: nn.Module | None, restores_omissions: bool, manifest: Manifest | None) -> None:
        super().__init__()
        self._manifest = manifest = manifest or Manifest()
        self._withheld, self._copies = manifest.entries, manifest.copies
        self.temporary: dict[int, Any] = {}
        """The dicts that were made only to be pickled, which nobody can change."""
        self._root = root
        self._restores_omissions = restores_omissions

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, nn.Module):
            return self._reduce_module(obj)
        if type(obj) is LooseMethod:
            return _itself, (obj.as_ordinary(),)
        if type(obj) is MethodType and getattr(type(obj.__self__), getattr(obj, "__name__", ""), None) is obj.__func__:
            return _method_of_class, (obj.__self__, obj.__name__)  # Not a copy of it, as of a decorated one.
        if type(obj) is weakref.ref and obj() is not None:
            return weakref.ref, (obj(),)
        if type(obj) is FunctionType and (plain := plain_function(obj)) is not None:
            return _itself, (plain,)
        if self._restores_omissions and may_omit(obj):
            reduced = self._withholding(obj, obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL))
            return with_omissions(obj, reduced, self._withheld.get(id(obj), {}))
        if (wrapper := reduce_wrapper(obj)) or id(obj) not in self._withheld:
            return wrapper or super().reducer_override(obj)
        return self._withholding(obj, obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL))

    def _withholding(self, obj: Any, reduced: Any) -> Any:
        """Put placeholders for an object's withheld attributes and items into the recipe that rebuilds it."""
        if not (withheld := self._withheld.get(id(obj))) or isinstance(reduced, str):
            return reduced
        own, parts = obj if isinstance(obj, dict) else vars(obj), list(reduced)

        def replaced(items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
            return {key: withheld[key] if key in withheld and it is dict.get(own, key) else it for key, it in items}

        if len(parts) > 2 and isinstance(parts[2], dict) and parts[2] is not obj:
            parts[2] = replaced(parts[2].items())
        if len(parts) > 4 and parts[4] is not None:
            parts[4] = iter(replaced(parts[4]).items())
        return tuple(parts)

    def _reduce_module(self, module: nn.Module) -> Any:
        is_root, original = module is self._root, module
        if is_root and (overrides := Overrides.of(module)):
            module = overrides.unwrapped_twin()
        # A parametrized module refuses pickling only because its class has no name to import it by.
        reduced: Any = (
            (copyreg.__newobj__, (type(module),), vars(module))  # type: ignore[attr-defined]
            if parametrize.is_parametrized(module)
            else module.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        )
        reduced = self._withholding(original, reduced)
        if len(reduced) > 2 and isinstance(reduced[2], dict):
            state = dict(reduced[2].items())
            if is_root:  # Its own hooks run around the split call, on the whole batch.
                state |= {table: OrderedDict() for table in HOOK_TABLES}
            elif compiler := compiler_of(vars(module).get(COMPILED_CALL)):  # Pickling drops what `compile()` sets.
                state[COMPILER] = compiler
            reduced = *reduced[:2], state, *reduced[3:]
            if type(module).__setstate__.__module__.startswith("torch."):  # Another may keep the dict.
                self.temporary[id(state)] = state
        if regenerates_on_loading(module):
            return *reduced[:3], None, None, nn.Module.__setstate__
        if self._restores_omissions and may_omit(module):
            return with_omissions(module, reduced, self._withheld.get(id(original), {}))
        return reduced


class WorkerPickler(_ModelPickler):
    """This pickles for another process, and lists the tensors and other objects that it reaches on the way."""

    def __init__(
        self, root: nn.Module | None, restores_omissions: bool = True, manifest: Manifest | None = None
    ) -> None:
        super().__init__(root, restores_omissions, manifest)
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        self.indices: dict[int, int] = {}
        self._met: set[int] = set()
        self._hooks: set[int] = set()

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) in SCALARS:
            return None
        if type(obj) is Placeholder:
            return tuple(obj)
        if isinstance(obj, Tensor):
            if id(obj) not in self.indices:
                self.indices[id(obj)] = len(self.tensors)
                self.tensors.append(obj)
            return self.indices[id(obj)]
        if id(obj) not in self._met and id(obj) not in self.temporary and _can_change(obj):
            self._met.add(id(obj))
            self.objects.append(obj)
        return self._copies.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, nn.Module) and obj is not self._root:
            hooks = [hook for table in FORWARD_HOOK_TABLES for hook in vars(obj).get(table, {}).values()]
            self._hooks.update(id(getattr(hook, "func", hook)) for hook in hooks)
        elif id(obj) in self._hooks and self._root is not None and has_own_globals(obj, self._root):
            # Sent by value, it brings along the globals in which it stores things, and they are watched.
            duplicate = FunctionType(obj.__code__, obj.__globals__, None, obj.__defaults__, obj.__closure__)
            duplicate.__kwdefaults__ = obj.__kwdefaults__
            return _itself, (duplicate,)
        # A closure that a library made, such as a hook, needs that library's globals and not copies of them.
        if type(obj) is FunctionType and not (is_importable(obj) or plain_function(obj) or compiler_of(obj)):
            home = obj.__globals__.get("__name__", "")
            if is_installed(home) and vars(sys.modules[home]) is obj.__globals__:
                return _library_function, (obj.__code__, home), _state_of(obj), None, None, _fill_function
        reduced = super().reducer_override(obj)
        if type(obj) is FunctionType and obj.__name__ == "__init__" and isinstance(reduced, tuple) and reduced[2:]:
            self._withhold_variables(reduced[2][1])
        return reduced

    def _withhold_variables(self, state: dict[str, Any]) -> None:
        """A constructor that is sent by value would bring along the cargo that it takes from a global or a closure."""
        withheld = self._manifest.values
        state["__globals__"] = {name: withheld.get(id(it), it) for name, it in state["__globals__"].items()}
        if cells := state["__closure__"]:
            found = [withheld.get(id(cell.cell_contents)) if is_set(cell) else None for cell in cells]
            state["__closure__"] = tuple([CellType(it) if it else cell for it, cell in zip(found, cells, strict=True)])


def _can_change(obj: object) -> bool:
    is_constant = type(obj) is tuple or is_atom(obj) or is_compiler(obj) or compiler_of(obj) is not None
    return isinstance(obj, type) or not is_constant


class InProcessPickler(_ModelPickler):
    """This pickles for a copy in the same process: classes and globals are referred to, never copied.

    Loading a `WorkerPickler`'s pickle here instead would rewrite the methods of every class that the script defines.
    """

    def __init__(
        self,
        root: nn.Module | None,
        indices: dict[int, int],
        restores_omissions: bool = True,
        manifest: Manifest | None = None,
    ) -> None:
        super().__init__(root, restores_omissions, manifest)
        self.kept: list[Any] = []
        self.tensors_met: set[int] = set()
        self._indices = indices
        self._copied: dict[int, Any] = {}
        self._copying = True

    def stop_copying(self) -> None:
        """From now on, refer to every object that has not been copied already."""
        self._copying = False

    def persistent_id(self, obj: Any) -> Any:
        """Return `None` for what is to be copied, and otherwise what `Loader.persistent_load` takes."""
        if type(obj) is tuple or type(obj) in SCALARS:
            return None
        if type(obj) is Placeholder:
            return tuple(obj)
        if isinstance(obj, Tensor) and id(obj) in self._indices:
            if self._copying:
                self.tensors_met.add(self._indices[id(obj)])
            return self._indices[id(obj)]
        if id(obj) in self._copied or (self._copying and not _is_identity(obj)):
            self._copied[id(obj)] = obj
            return self._copies.get(id(obj))
        self.kept.append(obj)
        return ~(len(self.kept) - 1)

    def reducer_override(self, obj: Any) -> Any:
        # A closure may hold the model or its parts, and the copy's must hold the copy's.
        if isinstance(obj, FunctionType) and plain_function(obj) is None and compiler_of(obj) is None:
            return _empty_function, (_Original(obj),), _state_of(obj), None, None, _fill_function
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


def is_set(cell: CellType) -> bool:
    """Tell whether a closure's cell holds a value."""
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _method_of_class(instance: Any, name: str) -> MethodType:
    return MethodType(getattr(type(instance), name), instance)


def _itself(obj: Any) -> Any:
    return obj


def _state_of(function: FunctionType) -> tuple[dict[int, Any], Any, Any]:
    cells = {index: cell.cell_contents for index, cell in enumerate(function.__closure__ or ()) if is_set(cell)}
    return cells, function.__defaults__, function.__kwdefaults__


def _library_function(code: CodeType, home: str) -> FunctionType:
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(importlib.import_module(home)), None, None, cells)


def _empty_function(original: _Original) -> FunctionType:
    function = original.function
    cells = tuple(CellType() for _ in function.__closure__ or ())
    duplicate = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    vars(duplicate).update(vars(function))
    return duplicate


def _fill_function(function: FunctionType, state: tuple[dict[int, Any], Any, Any]) -> None:
    cells, function.__defaults__, function.__kwdefaults__ = state
    for index, cell in enumerate(function.__closure__ or ()):
        if index in cells:
            cell.cell_contents = cells[index]


class Loader(pickle.Unpickler):
    """This loads what the two model picklers have dumped, one `load` for each `dump`, around other tensors."""

    def __init__(
        self, pickled: bytes, tensors: Sequence[Tensor], kept: Sequence[Any], wire: Tripwire | None = None
    ) -> None:
        super().__init__(io.BytesIO(pickled))
        self._wire = wire or Tripwire()
        self._tensors = tensors
        self._kept = kept

    def persistent_load(self, index: Any) -> Any:
        """Take a tensor's index, the complement of one into `kept`, a place in a tuple, or a container's substitute."""
        if type(index) is tuple:
            return self._wire.stand_in(*index)
        if type(index) is not int:
            return index
        return self._tensors[index] if index >= 0 else self._kept[~index]
