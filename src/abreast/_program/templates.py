"""A template is a call of a torch function without its tensors. It is sent once, and then run by its register."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._sharding.calls import Call
from .._sharding.shortcuts import Shortcut
from .instructions import Define

_NAMESPACES = Tensor, F


def definition_of(call: Call, copies_target: bool) -> Define | None:
    """Return the instruction that defines a call's template, or `None` if workers cannot be told its function."""
    name = _portable(call.func)
    return None if name is None else Define(name, *call.arguments(repeat(Tensor)), copies_target)


@lru_cache(maxsize=4096)
def _portable(func: Callable[..., Any]) -> Any:
    if getattr(func, "__name__", None) == "__get__":  # That of a property, such as `T`.
        return func.__self__.__name__  # type: ignore[attr-defined]
    try:
        pickle.dumps(func)
    except (pickle.PicklingError, AttributeError):  # A decorator has given it the name of another function.
        places = ((at, name) for at, space in enumerate(_NAMESPACES) for name, it in vars(space).items() if it is func)
        return next(places, None)
    return func


def _function(portable: Any) -> Callable[..., Any]:
    if type(portable) is str:
        portable = getattr(Tensor, portable).__get__
    return getattr(_NAMESPACES[portable[0]], portable[1]) if type(portable) is tuple else portable  # type: ignore[no-any-return]


class CallTemplate:
    """A call of a torch function, to which any tensors can be given."""

    __slots__ = ("_args", "_kwargs", "_positions", "copies_target", "func", "shortcut")

    def __init__(self, definition: Define) -> None:
        func, self._args, self._kwargs, self.copies_target = definition
        self.func = _function(func)
        self.shortcut: Shortcut | None = None
        self._positions: list[int] | None = [at for at, it in enumerate(self._args) if it is Tensor]
        """Where the tensors go, if all are positional arguments."""
        found: list[None] = []
        self.arguments(found.append(None) for _ in repeat(None))  # type: ignore[func-returns-value]
        if len(found) != len(self._positions):
            self._positions = None

    def arguments(self, tensors: Iterator[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and keyword arguments, with these tensors."""
        return _filled(list(self._args), tensors), {name: _filled(it, tensors) for name, it in self._kwargs.items()}

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if self._positions is None:
            args, kwargs = self.arguments(iter(tensors))
            return self.func(*args, **kwargs)
        args = [*self._args]
        for position, tensor in zip(self._positions, tensors):  # noqa: B905  The check would cost more than the loop.
            args[position] = tensor
        return self.func(*args, **self._kwargs)


def _filled(value: Any, tensors: Iterator[Any]) -> Any:
    if value is Tensor:
        return next(tensors)
    if type(value) in (list, tuple):
        return type(value)([_filled(it, tensors) for it in value])
    return slice(*_filled([value.start, value.stop, value.step], tensors)) if type(value) is slice else value
