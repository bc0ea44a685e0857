"""Refers to a parallelized model without keeping it alive.

A model's `__dict__` leads to its engine. If that led back to the model, a dropped model's workers would run on until
the cycle collector came by. So what must hold on to the model holds its *alias*: an empty object of the same class,
which has the very same `__dict__`. When the model goes, the alias takes its place, for those who have kept a method.
"""

import copy
import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from .._system.lifetimes import keeping_signals
from .._torch.compilers import never_compile


class ModelReference:
    """An ordinary reference to a model, until it is loosened."""

    def __init__(self, model: nn.Module) -> None:
        self.alias = model
        self._weak = weakref.ref(model)

    @never_compile
    def get(self) -> nn.Module:
        """Return the model, or its alias if it has gone."""
        model = self._weak()
        return self.alias if model is None else model

    def loosen(self, on_drop: Callable[[], None]) -> None:
        """Stop keeping the model alive, if an alias can be all that it is. Its `__dict__` must stay the same object."""
        model = self.get()
        if not hasattr(type(model), "__del__") and not any(vars(it).get("__slots__") for it in type(model).__mro__):
            self.alias = object.__new__(type(model))
            object.__setattr__(self.alias, "__dict__", vars(model))
            self._weak = weakref.ref(model, keeping_signals(on_drop))

    def tighten(self) -> None:
        """Become an ordinary reference again."""
        self.alias = self.get()
        self._weak = weakref.ref(self.alias)


class LooseMethod(partial[Any]):
    """A method that is bound through a `ModelReference`. It passes for an ordinary one, also in `isinstance`.

    It is a `partial` because the compiler knows how to call one without asking for its class.
    """

    __slots__ = ("__func__", "covered", "reference")
    __func__: Callable[..., Any]
    reference: ModelReference
    covered: Any
    """The attribute of the model whose place it has taken."""

    def __new__(cls, function: Callable[..., Any], reference: Any) -> Any:
        if not isinstance(reference, ModelReference):  # `weakref.WeakMethod` binds anew with a method's type.
            return MethodType(function, reference)

        @never_compile
        def bound(*args: Any, **kwargs: Any) -> Any:
            return function(reference.get(), *args, **kwargs)

        self = super().__new__(cls, bound)
        self.__func__, self.reference = function, reference
        vars(self).update(vars(function), __doc__=function.__doc__, __module__=function.__module__)
        return self

    @property
    def __self__(self) -> nn.Module:
        return self.reference.get()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return MethodType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def as_ordinary(self) -> MethodType:
        return MethodType(self.__func__, self.__self__)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.as_ordinary().__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> MethodType:
        return copy.deepcopy(self.as_ordinary(), memo)

    def __eq__(self, other: object) -> bool:
        return self is other or self.as_ordinary() == other

    def __hash__(self) -> int:
        return hash(self.as_ordinary())

    def __repr__(self) -> str:
        return repr(self.as_ordinary())
