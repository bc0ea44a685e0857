"""This module finds the variables outside a model that its code reads: globals and closures."""

import builtins
import dis
import sys
from collections.abc import Iterable, Iterator, MutableMapping
from functools import lru_cache
from itertools import repeat
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from .._batch.leaves import Mark, is_running_script

_UNSET = Mark.ABSENT


class Variables(MutableMapping[str, Any]):
    """This is a live view of some of a module's globals. One that does not exist reads as `Mark.ABSENT`."""

    def __init__(self, function: FunctionType, names: frozenset[str]) -> None:
        self.function = function
        self._namespace = function.__globals__
        self._names = sorted(names)

    def __getitem__(self, name: str) -> Any:
        return self._namespace.get(name, _UNSET)

    def __setitem__(self, name: str, value: Any) -> None:
        if value is _UNSET:
            self._namespace.pop(name, None)
        else:
            self._namespace[name] = value

    def __delitem__(self, name: str) -> None:
        self[name] = _UNSET

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def live_values(self) -> Iterable[Any]:
        """Return a view like `values()`, which is quicker to go through."""
        return _LiveValues(self._namespace, self._names)


class _LiveValues:
    """Each iteration over this reads some globals anew."""

    def __init__(self, namespace: dict[str, Any], names: list[str]) -> None:
        self._get, self._names = namespace.get, names

    def __iter__(self) -> Iterator[Any]:
        return map(self._get, self._names, repeat(_UNSET))


class Closure(Variables):
    """This is a live view of the variables in a function's closure."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._names = list(self._cells)

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents
        except ValueError:
            return _UNSET

    def __setitem__(self, name: str, value: Any) -> None:
        if value is _UNSET:
            del self._cells[name].cell_contents
        else:
            self._cells[name].cell_contents = value

    def live_values(self) -> Iterable[Any]:
        return self.values()


def scopes_of(functions: list[FunctionType]) -> list[Variables]:
    """Return views of the closures of some functions, and of the globals that they name."""
    namespaces = {id(function.__globals__): function for function in reversed(functions)}
    names = dict.fromkeys(namespaces, frozenset[str]())
    for function in functions:
        names[id(function.__globals__)] |= _global_names(function.__code__)
    closures = [Closure(f) for f in functions if set(f.__code__.co_freevars) - {"__class__"}]
    return [*(Variables(namespaces[key], names[key]) for key in namespaces if names[key]), *closures]


def scope_of(function: FunctionType, name: str) -> Variables:
    """Return the scope in which a function finds a variable that is not its own."""
    return Closure(function) if name in function.__code__.co_freevars else Variables(function, frozenset([name]))


def shares_variable(function: FunctionType, name: str, objects: Iterable[Any]) -> bool:
    """Tell whether another function among `objects` closes over that variable. A copy of each would have its own."""
    cell = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)).get(name)
    others = (obj for obj in objects if isinstance(obj, FunctionType) and obj is not function)
    return any(cell is theirs for other in others for theirs in other.__closure__ or ())


def has_own_globals(function: object, model: nn.Module) -> bool:
    """Tell whether this is an imported function of the user's with global variables that the model does not use."""
    if type(function) is not FunctionType or not is_importable(function) or is_installed(function.__module__):
        return False
    own = {name for name in _global_names(function.__code__) if not _is_definition(function.__globals__.get(name))}
    own.difference_update(dir(builtins))
    classes = {base for module in model.modules() for base in type(module).__mro__}
    methods = [it for cls in classes for it in vars(cls).values() if isinstance(it, FunctionType)]
    neighbours = [method for method in methods if method.__globals__ is function.__globals__]
    return bool(own) and all(own.isdisjoint(_global_names(method.__code__)) for method in neighbours)


def _is_definition(value: object) -> bool:
    return isinstance(value, type | FunctionType | ModuleType)


@lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> frozenset[str]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    return frozenset(own).union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def is_found_by_name(definition: type | FunctionType) -> bool:
    found: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def is_importable(definition: type | FunctionType) -> bool:
    """Tell whether a worker finds this class or function by its name. Otherwise it is sent by value."""
    return not is_running_script(definition.__module__) and is_found_by_name(definition)


def imported_names(objects: list[Any]) -> list[tuple[str, str]]:
    """Return the attributes of the user's imported classes among `objects`, and the globals that their methods name.

    Each is a module and a dotted path in it. A worker imports these afresh, so it never sees a change to them.
    """
    classes = {base for obj in objects if isinstance(obj, type) for base in obj.__mro__ if _is_users_import(base)}
    names = {
        (cls.__module__, f"{cls.__qualname__}.{name}") for cls in classes for name in vars(cls) if name[:2] != "__"
    }
    for method in (member for cls in classes for member in vars(cls).values() if isinstance(member, FunctionType)):
        names |= {(method.__globals__["__name__"], name) for name in _global_names(method.__code__)}
    return sorted(names)


def plain_values(names: Iterable[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """Return, as text, what this process has under those of `names` that hold a number, a string or `None`."""
    found = {}
    for module, path in names:
        value: Any = sys.modules.get(module)
        for name in path.split("."):
            value = getattr(value, name, _UNSET)
        if value is None or isinstance(value, int | float | str):
            found[module, path] = repr(value)
    return found


def is_installed(module: str) -> bool:
    """Tell whether a module is a library's, and not the user's own."""
    if module == "__main__" or module not in sys.modules:
        return False
    file = getattr(sys.modules[module], "__file__", None)
    return module.partition(".")[0] in {"torch", *sys.stdlib_module_names} or "-packages" in str(file)


def _is_users_import(cls: type) -> bool:
    has_file = getattr(sys.modules.get(cls.__module__), "__file__", None) is not None
    return has_file and not is_installed(cls.__module__) and is_importable(cls)
