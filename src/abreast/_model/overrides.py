"""Overrides are the hidden attributes that divert a model's calls, while its class and its copies stay plain."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from types import FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import nn

from .._integrations.transformers import trainer_advice
from .._torch.compilers import (
    break_graph,
    compiler_of,
    is_exporting,
    is_tracing_split_call,
    may_break_graph,
    never_compile,
    outside_of_compiler,
)
from .._torch.private import CALL_IMPLEMENTATION, COMPILED_CALL, DATA_PARALLEL_COPY
from .hidden import hidden_value, hide, remove_hidden
from .reference import LooseMethod, ModelReference
from .traced_calls import HANDLERS, Handler, traced

_PLAIN = "_abreast_plain"


def plain_function(function: FunctionType) -> Callable[..., Any] | None:
    """Return the original behind the function of a diverted method, which a library may have kept, or else `None`."""
    owner, plain = vars(function).get(_PLAIN, (None, None))
    return plain if owner == id(function) else None  # `functools.wraps` copies the entry to its wrapper.


def _without_model(method: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


class Overrides:
    """This sends the calls of some of a model's methods to `handler`, until `remove` is called.

    Only those methods keep the handler alive. They leave a model that is dropped, so its handler goes at once, unless
    someone has kept one of them.
    """

    def __init__(self, reference: ModelReference, methods: Sequence[str], handler: Handler) -> None:
        model = reference.get()
        self.reference = reference
        self._handler = weakref.ref(handler)
        HANDLERS[id(handler)] = handler
        self._is_diverting = self._is_installed = True
        self.stays_plain: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], bool] | None = None
        """It tells which calls of `forward` need not reach the handler."""
        self._plain = {name: _unbound(getattr(model, name), model) for name in methods}
        self._of_class = {name for name, it in self._plain.items() if it is getattr(type(model), name, None)}
        """These methods are looked up on every call, since the class's may be replaced."""
        for name in methods:
            hide(model, name, self._diverting(name, handler))
        hide(model, DATA_PARALLEL_COPY, self._refuse_data_parallel)
        if compiler := compiler_of(vars(model).get(COMPILED_CALL)):
            # From torch 2.14, `compile()` traces the whole call if `forward` is torch's own, which it no longer is.
            vars(model)[COMPILED_CALL] = compiler(getattr(model, CALL_IMPLEMENTATION))
        reference.loosen(self._on_drop)

    @property
    def model(self) -> nn.Module:
        return self.reference.get()

    @property
    def handler(self) -> Handler | None:
        return self._handler() if self._is_diverting else None

    @staticmethod
    def of(model: object) -> "Overrides | None":
        """Return the overrides of a parallelized model, or `None` for anything else."""
        overrides = getattr(hidden_value(model, DATA_PARALLEL_COPY), "__self__", None)
        return overrides if isinstance(overrides, Overrides) and overrides.model is model else None

    def plain_method(self, name: str) -> Callable[..., Any]:
        """Return what the model's method would be without us."""
        model = self.model
        return MethodType(getattr(type(model), name) if name in self._of_class else self._plain[name], model)

    def remove(self) -> None:
        self._is_diverting = False
        self._uninstall()

    def _uninstall(self) -> None:
        self.reference.tighten()
        for name in [*self._plain, DATA_PARALLEL_COPY] if self._is_installed else ():
            remove_hidden(self.model, name)
        self._is_installed = False

    def _on_drop(self) -> None:
        if (handler := self.handler) is not None:
            handler.forget_model()
            self._uninstall()

    def _diverting(self, name: str, handler: Handler) -> Any:
        original, is_of_class, key = self._plain[name], name in self._of_class, id(handler)

        # It is given the model, since libraries that wrap `forward` reach for its `__func__` and bind that to copies.
        @never_compile
        def diverted(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            plain = getattr(type(model), name) if is_of_class else original
            if is_exporting():
                return plain(model, *args, **kwargs)
            if torch.compiler.is_dynamo_compiling():
                if is_tracing_split_call():
                    return plain(model, *args, **kwargs)
                if not may_break_graph():
                    return traced(key, name, plain, model, args, kwargs)
                break_graph()
            if not self._is_diverting or model is not self.reference.get():
                return plain(model, *args, **kwargs)
            if name == "forward" and self.stays_plain is not None and self.stays_plain(model, args, kwargs):
                return plain(model, *args, **kwargs)
            return outside_of_compiler(handler, name, args, kwargs)

        if isinstance(original, partial):
            signature = inspect.signature(getattr(self.model, name))
            receiver = inspect.Parameter("_model", inspect.Parameter.POSITIONAL_ONLY)
            vars(diverted)["__signature__"] = signature.replace(parameters=[receiver, *signature.parameters.values()])
        else:
            update_wrapper(diverted, original, updated=())
        vars(diverted)[_PLAIN] = id(diverted), original
        return LooseMethod(diverted, self.reference)

    def _refuse_data_parallel(self) -> NoReturn:
        raise RuntimeError(
            f"{type(self.model).__name__} is parallelized by abreast, so DataParallel cannot copy it. "
            "Remove the DataParallel wrapper, or call abreast.release(model) first." + trainer_advice()
        )


def _unbound(method: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    is_bound = isinstance(method, MethodType) and method.__self__ is model
    return method.__func__ if is_bound else partial(_without_model, method)  # type: ignore[attr-defined]
