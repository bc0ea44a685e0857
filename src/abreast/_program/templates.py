"""A template is a call of a torch function without its tensors. It is sent once, and then run by its register."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._sharding.calls import Call, Form
from .._sharding.shortcuts import Shortcut
from .._sharding.tensor import Sharded, Spec
from .._sharding.tracker import Tracker
from .._system.caches import remembering
from .._torch.modes import with_function_subclasses
from .instructions import Define

_NAMESPACES = Tensor, F
_LONGEST_CACHED = 1000


def definition_of(call: Call, copies_target: bool) -> Define | None:
    """Return the instruction that defines a call's template, or `None` if workers cannot be told its function."""
    name = _portable(call.func)
    return None if name is None else Define(name, *call.arguments(repeat(Tensor)), copies_target)


@remembering(4096)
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

    __slots__ = (
        *("_bind", "_layout", "_on_shares", "_specs", "_tracker"),
        *("copies_target", "form", "func", "may_save", "shortcut", "spec"),
    )

    def __init__(self, definition: Define, tracker: Tracker) -> None:
        func, args, kwargs, self.copies_target = definition
        self.func, self._tracker = _function(func), tracker
        self._bind = _binder(args, kwargs)
        self.shortcut: Shortcut | None = None
        self.form = Form(self.func, args, kwargs)
        """Once there is a shortcut, the call that it makes on the local tensors."""
        self.spec: Any = None
        """What the shortcut says, for the result which `run` has given last."""
        self.may_save = True
        """Whether the call may save tensors for the backward pass."""

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        return self._bind(self.func)(*tensors)

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Return the positional and keyword arguments, with these tensors."""
        return self._bind(lambda *args, **kwargs: (args, kwargs))(*tensors)  # type: ignore[no-any-return]

    def adopt(self, shortcut: Shortcut, specs: Sequence[Spec | None]) -> None:
        """Prepare `run`, for operands with these specs."""
        self.shortcut, self.spec, self._specs = shortcut, shortcut.spec, specs
        self._layout = (self.spec.dtype, shortcut.local_strides) if shortcut.wrap else None
        if (view := shortcut.view) is not None:
            self.form, self.may_save, self._on_shares = view, False, _binder(view.args, view.kwargs)(view.func)
        elif shortcut.instead is not None:
            self._on_shares = self._bind(partial(shortcut.instead, self._tracker, self.func))
        else:
            self._on_shares = self._bind(self.func)

    @property
    def needs_copy(self) -> bool:
        """Whether the function's result is not laid out as `spec` says, as can happen with a single row."""
        return self._layout is not None and self._layout[1] is None

    def run(self, parts: Sequence[Tensor]) -> Any:
        """Take the shortcut: return the local result for some local tensors."""
        local = self._on_shares(*parts)
        if self._layout is None or (local.dtype, local.stride()) == self._layout:
            return local
        assert self.shortcut is not None
        assert self.shortcut.wrap is not None
        tensors = [it if spec is None else Sharded.of(it, spec) for it, spec in zip(parts, self._specs, strict=True)]
        with self._tracker, with_function_subclasses():
            fitted: Any = self.shortcut.wrap(Call(self.func, *self.arguments(tensors), tensors), local)
        self.spec, self._layout = fitted.spec, (local.dtype, local.stride() if fitted.local is local else None)
        return fitted.local


Binder = Callable[[Callable[..., Any]], Callable[..., Any]]


def _binder(args: Sequence[Any], kwargs: dict[str, Any]) -> Binder:
    """Return what turns a function into one that takes only the tensors, which the class `Tensor` marks.

    It is compiled from source, since no loop that puts them in their places is as quick.
    """
    tensors: list[str] = []
    constants: dict[str, Any] = {}
    given = [_source(it, tensors, constants) for it in args]
    given += [f"**{{{name!r}: {_source(it, tensors, constants)}}}" for name, it in kwargs.items()]
    text = f"lambda {', '.join([*constants, 'func'])}: lambda {', '.join(tensors)}: func({', '.join(given)})"
    return partial((_compile_once if len(text) < _LONGEST_CACHED else _compile)(text), *constants.values())


def _source(value: Any, tensors: list[str], constants: dict[str, Any]) -> str:
    if value is Tensor:
        tensors.append(f"t{len(tensors)}")
        return tensors[-1]
    if _has_tensor(value):
        items = "".join([f"{_source(it, tensors, constants)}, " for it in _items(value)])
        return {list: "[{}]", tuple: "({})", slice: "slice({})"}[type(value)].format(items)
    constants[name := f"c{len(constants)}"] = value
    return name


def _compile(text: str) -> Any:
    return eval(compile(text, __file__, "eval"))


_compile_once = remembering(1024)(_compile)


def _items(value: Any) -> Sequence[Any]:
    return (value.start, value.stop, value.step) if type(value) is slice else value


def _has_tensor(value: Any) -> bool:
    return value is Tensor or (type(value) in (list, tuple, slice) and any(map(_has_tensor, _items(value))))
