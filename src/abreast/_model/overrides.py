"""Overrides are the hidden attributes that divert a model's calls, while its class and its copies stay plain."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from types import FunctionType, MethodType
from typing import Any, NoReturn

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._integrations.transformers import attributes_for_trainer, trainer_advice
from .._torch.compilers import (
    break_graph,
    compiler_of,
    is_exporting,
    is_tracing_split_call,
    may_break_graph,
    never_compile,
    outside_of_compiler,
)
from .._torch.modules import CALL_IMPLEMENTATION, COMPILED_CALL, DATA_PARALLEL_COPY
from .hidden import ABSENT, hidden_value, hide, remove_hidden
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
    """Overrides that send the calls of some of a model's methods to `handler`, until `remove` is called.

    Only those methods keep the handler alive. They leave a model that is dropped, so its handler goes at once, unless
    someone has kept one of them.
    """

    def __init__(self, reference: ModelReference, handler: Handler) -> None:
        self.reference = reference
        self._handler = HANDLERS[id(handler)] = weakref.ref(handler, partial(HANDLERS.pop, id(handler)))
        self._is_diverting = self._is_installed = True
        self.stays_plain: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], bool] | None = None
        """Tells which calls of `forward` need not reach the handler."""
        self._diversions: dict[str, tuple[int, int]] = {}
        """The ids of the latest diverted method of each name, and of its function."""
        self._plain: dict[str, Callable[..., Any] | None] = {}
        """What each method would be without us. For `None`, that is the class's, which may be replaced later."""
        self._watched: list[str] = []

    def install(self, methods: Sequence[str]) -> None:
        """Divert these methods. If that fails, `remove` undoes what has been done."""
        model, handler = self.model, self.handler
        assert handler is not None
        for name in methods:
            self._divert(name, handler)
        # Trainers replace `forward`, and may then call it directly, but not before they have set the model's mode.
        self._watched = [name for name in (CALL_IMPLEMENTATION, "train") if name not in vars(model)]
        for name in self._watched:
            hide(model, name, self._noticing_replacements(name))
        for name, value in attributes_for_trainer().items():
            hide(model, name, value)
            self._watched.append(name)
        hide(model, DATA_PARALLEL_COPY, self._refuse_data_parallel)
        if compiler := compiler_of(vars(model).get(COMPILED_CALL)):
            # From torch 2.14, `compile()` traces the whole call if `forward` is torch's own, which it no longer is.
            vars(model)[COMPILED_CALL] = compiler(getattr(model, CALL_IMPLEMENTATION))
        self.reference.loosen(self._on_drop)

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
        return MethodType(self._plain[name] or getattr(type(model), name), model)

    def remove(self) -> None:
        self._uncover_outdated("forward")
        self._is_diverting = False
        self._uninstall()

    def _uninstall(self) -> None:
        self.reference.tighten()
        for name in [*self._plain, *self._watched, DATA_PARALLEL_COPY] if self._is_installed else ():
            remove_hidden(self.model, name)
        self._is_installed = False

    def _on_drop(self) -> None:
        if (handler := self.handler) is not None:
            handler.forget_model()
            self._uninstall()

    def _noticing_replacements(self, name: str) -> Callable[..., Any]:
        @never_compile
        def call(*args: Any, **kwargs: Any) -> Any:
            model = self.reference.get()
            if not is_dynamo_compiling() and id(model.forward) != self._diversions["forward"][0]:
                self._follow_replacement()
            return getattr(type(model), name)(model, *args, **kwargs)

        return call

    @partial(never_compile, nor_its_callees=True)
    def _follow_replacement(self) -> None:
        """Divert the `forward` that someone has put in the place of ours."""
        if (handler := self.handler) is not None and self._is_installed and callable(self.model.forward):
            self._uncover_outdated("forward")
            self._divert("forward", handler)

    def _uncover_outdated(self, name: str) -> None:
        """If someone has put back a diversion that we had replaced, put back what that stood for."""
        attributes = vars(self.model)
        method = attributes.get(name)
        if (
            type(method) is LooseMethod
            and method.reference is self.reference
            and id(method) != self._diversions[name][0]
        ):
            del attributes[name]
            if method.covered is not ABSENT:
                attributes[name] = method.covered

    def _divert(self, name: str, handler: Handler) -> None:
        model = self.model
        original = _unbound(getattr(model, name), model)
        self._plain[name] = None if original is getattr(type(model), name, None) else original
        method = self._diverting(name, original, handler)
        self._diversions[name] = id(method), id(method.__func__)
        method.covered = vars(model).get(name, ABSENT)
        hide(model, name, method)

    def _diverting(self, name: str, original: Callable[..., Any], handler: Handler) -> Any:
        is_of_class, key = self._plain[name] is None, id(handler)

        # It is given the model, since libraries that wrap `forward` reach for its `__func__` and bind that to copies.
        @never_compile
        def diverted(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            plain = getattr(type(model), name) if is_of_class else original
            if is_exporting():
                return plain(model, *args, **kwargs)
            if is_dynamo_compiling():
                if is_tracing_split_call():
                    return plain(model, *args, **kwargs)
                if not may_break_graph():
                    return traced(key, name, plain, model, args, kwargs)
                break_graph()
            # One that a replacement has wrapped, and that is no longer the outermost, has nothing to do.
            if not self._is_diverting or model is not self.reference.get() or self._diversions[name][1] != own_id:
                return plain(model, *args, **kwargs)
            if name == "forward" and self.stays_plain is not None and self.stays_plain(model, args, kwargs):
                return plain(model, *args, **kwargs)
            return outside_of_compiler(handler, name, args, kwargs)

        own_id = id(diverted)
        if isinstance(original, partial):
            signature = inspect.signature(getattr(self.model, name))
            receiver = inspect.Parameter("_".join(["_model", *signature.parameters]), inspect.Parameter.POSITIONAL_ONLY)
            vars(diverted)["__signature__"] = signature.replace(parameters=[receiver, *signature.parameters.values()])
        else:
            update_wrapper(diverted, original, updated=())
        vars(diverted)[_PLAIN] = own_id, original
        return LooseMethod(diverted, self.reference)

    def _refuse_data_parallel(self) -> NoReturn:
        raise RuntimeError(
            f"{type(self.model).__name__} is parallelized by abreast, so DataParallel cannot copy it. "
            "Remove the DataParallel wrapper, or call abreast.release(model) first." + trainer_advice()
        )


def _unbound(method: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    is_bound = isinstance(method, MethodType) and method.__self__ is model
    return method.__func__ if is_bound else partial(_without_model, method)  # type: ignore[attr-defined]
