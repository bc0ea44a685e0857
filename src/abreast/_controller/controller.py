"""The controller is the torch function mode under which the user's code runs. It sees every torch call.

A call that involves rows, and that a rule covers, becomes an instruction for all replicas, and gives proxies. Any other
call runs in the caller alone, on ordinary tensors and with ordinary autograd. So whatever abreast has no rule for is
right by construction: its operands are made whole first, and the next layer shards its input again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import UninitializedBuffer, UninitializedParameter

from .._sharding.calls import operands_of
from .._sharding.context import Division
from .._sharding.functions import traits_of
from .._sharding.shortcuts import BUILTINS
from .._system.interrupts import run_interruptibly
from .._torch.compilers import around_each_compilation, called_while_tracing, never_compile, replace_backend
from .._torch.modes import (
    active_transform,
    are_function_subclasses_on,
    overloaded_arguments,
)
from . import buffers, special
from .escapes import Escapes
from .graphs import split_graph
from .proxies import show_histories
from .sessions import current
from .split_calls import SplitCalls
from .weights import Weights

_QUERIES: set[Any] = set()
"""The functions met so far that a proxy answers by itself, such as `dim`. They are most of all calls."""
_PLAINLY_RULED: set[Any] = set()
"""The functions met so far for which there is no more to do than to follow their rule."""


@called_while_tracing
def _split_the_graph() -> None:
    replace_backend(split_graph)


class Controller(SplitCalls):
    """The function mode of one call of the model. The user's code in that call's backward passes runs under it too."""

    def __init__(self, weights: Weights, division: Division, escapes: Escapes) -> None:
        super().__init__(weights, division, escapes)
        self._opened: list[Callable[..., Any]] = []

    @contextmanager
    def following(self) -> Iterator[None]:
        """Run the user's code under this controller."""
        with self.session(), around_each_compilation(self._compiling), self.resumed(), self.escapes.watching(self):
            yield

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """The compiler's own calls, on its fake tensors, are none of the user's."""
        before, current.controller = current.controller, None
        try:
            show_histories(self)
            yield
        finally:
            current.controller = before

    @partial(never_compile, nor_its_callees=True)
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        if is_dynamo_compiling():
            _split_the_graph()
            return func(*args, **kwargs)
        if func in _QUERIES or current.controller is not self:
            return func(*args, **kwargs)
        if types and types != (Tensor,):
            if any(issubclass(it, UninitializedParameter | UninitializedBuffer) for it in types):
                return func(*args, **kwargs)
            if (result := self._through_subclasses(func, types, args, kwargs)) is not NotImplemented:
                return result
        if func in BUILTINS and (builtin := BUILTINS[func](*args, **kwargs)):
            (func, args), kwargs = builtin, {}
        result = self.split(func, args, kwargs) if func in _PLAINLY_RULED else self._by_traits(func, args, kwargs)
        if result is NotImplemented and (result := buffers.write_rows(self, func, args, kwargs)) is NotImplemented:
            return self.run_whole(func, args, kwargs)
        return result

    def _by_traits(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        traits = traits_of(func)
        if traits.asks == "whole":
            _QUERIES.add(func)
            return func(*args, **kwargs)
        handler = special.HANDLERS.get(traits.full_name)
        if handler is not None and (result := handler(self, func, args, kwargs)) is not NotImplemented:
            return result
        if traits.body is not None and func not in self._opened:
            self._opened.append(func)  # If the body leads back to `func`, that inner call has no rule.
            try:
                with self:
                    return traits.body(*args, **kwargs)
            finally:
                self._opened.pop()
        if traits.rule is None:
            return NotImplemented
        if traits.rule.kind == "composite":
            if not any(self.spec_of(id(it)) for it in operands_of(args, kwargs)):
                return NotImplemented
            with self:
                return traits.rule.function(func, *args, **kwargs)
        if handler is None:
            _PLAINLY_RULED.add(func)
        return self.split(func, args, kwargs)

    def _through_subclasses(self, func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Give tensor subclasses their turn first, so that the calls which they make come back here."""
        for operand in overloaded_arguments(operands_of(args, kwargs)) if are_function_subclasses_on() else ():
            if type(operand) is not Tensor:
                with self:
                    if (result := operand.__torch_function__(func, types, args, kwargs)) is not NotImplemented:
                        return result
        return NotImplemented

    def can_resume(self) -> bool:
        return current.controller is None and not active_transform()

    def resume(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return run_interruptibly(self._resume, func, args, kwargs)

    def _resume(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self.session(updates_weights=False), self.resumed():
            with self.paused():  # Such a call seldom uses a weight, so any is sent like other tensors.
                self.weights.before_any_edit()
            self.returned = func(*args, **kwargs)
            return self.returned

    def gather_output(self, proxy: Tensor) -> None:
        def gather() -> None:
            with self.session(updates_weights=False):
                self.make_whole([proxy], are_outputs=True)

        run_interruptibly(gather)

    def serve_escaped(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.escapes.serve(self, func, args, kwargs)
