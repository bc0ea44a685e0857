"""This module saves and restores what a model's code can reach outside the model: globals, closures and classes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from io import IOBase
from itertools import islice
from operator import delitem, is_, setitem
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import nn

from .._batch.leaves import Mark
from .._errors import CannotSplit
from .._model.scopes import is_installed, scopes_of
from .._model.stand_ins import StandIn
from .._torch.rng import is_generator, set_state_of, state_of

_MOST_MEMBERS = 256
"""Of a longer container, all references are saved, but only so many are followed."""
_LARGEST_ARRAY = 1 << 24


@contextmanager
def restored(roots: Iterable[Any]) -> Iterator[None]:
    """Undo what the user's code that `roots` lead to writes within this context.

    Raise `CannotSplit` if that code names something that cannot be put back.
    """
    waiting, met = list(roots), dict[int, Any]()
    with ExitStack() as undo:
        while waiting:
            if id(obj := waiting.pop()) not in met:
                met[id(obj)] = obj
                waiting += _save(obj, undo.callback)
        yield


def is_users(module: object) -> bool:
    """Tell whether the module of that name is neither a library's nor ours."""
    return str(module).partition(".")[0] != "abreast" and not is_installed(str(module))


def _save(obj: Any, later: Callable[..., Any]) -> Iterable[Any]:
    """Have `later` put one object back, and return the objects that it leads to."""
    cls = type(obj)
    if cls is StandIn:
        return ()
    if issubclass(cls, dict):
        later(_restore_entries, obj, before := dict(obj.items()))
        return islice(before.values(), _MOST_MEMBERS)
    if issubclass(cls, list | set | deque):
        later(_restore_items, obj, items := list(obj))
        return items[:_MOST_MEMBERS]
    if issubclass(cls, tuple):
        return obj[:_MOST_MEMBERS]  # type: ignore[no-any-return]
    if cls is FunctionType:
        return _save_variables(obj, later)
    if issubclass(cls, MethodType | staticmethod | classmethod):
        return obj.__func__, getattr(obj, "__self__", None)
    if cls is partial:
        return obj.func, obj.args, obj.keywords
    if cls is property:
        return [obj.fget]
    if issubclass(cls, type):
        if not is_users(obj.__module__):
            return ()
        later(_restore_entries, vars(obj), before := dict(vars(obj)), obj)
        return *before.values(), *obj.__bases__
    if cls is ModuleType:
        return [vars(obj)] if is_users(obj.__name__) else ()
    if is_generator(obj):
        later(set_state_of, obj, state_of(obj))
    elif cls is np.ndarray and obj.flags.writeable and obj.nbytes <= _LARGEST_ARRAY:
        later(np.copyto, obj, obj.copy())
    elif issubclass(cls, IOBase) or (issubclass(cls, Iterator) and not is_users(cls.__module__)):
        raise CannotSplit(f"its code can reach a {cls.__name__}, which a trial would use up or write to", "")
    elif issubclass(cls, nn.Module | SimpleNamespace) or is_users(cls.__module__):
        return cls, getattr(obj, "__dict__", None)
    return ()


def _save_variables(function: FunctionType, later: Callable[..., Any]) -> list[Any]:
    found = [vars(function).get("__wrapped__")]
    if is_users(function.__globals__.get("__name__")):
        found += function.__defaults__, function.__kwdefaults__, vars(function)
        for scope in scopes_of([function]):
            later(_restore_entries, scope, before := dict(scope))
            found += before.values()
    return found


def _restore_entries(entries: Mapping[Any, Any], before: dict[Any, Any], cls: type | None = None) -> None:
    remove: Any
    assign: Any
    target, remove, assign = (entries, delitem, setitem) if cls is None else (cls, delattr, setattr)
    now = dict(entries.items())
    for key in now.keys() - before.keys():
        remove(target, key)
    for key, value in before.items():
        if now.get(key, Mark.ABSENT) is not value:
            assign(target, key, value)


def _restore_items(items: Any, before: list[Any]) -> None:
    if len(items) != len(before) or not all(map(is_, items, before)):
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(before)
