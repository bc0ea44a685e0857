"""A function that is compiled with `fullgraph=True` has the model's calls inside its graph.

Each is marked there while it is traced. The graph is then cut at the marks, so that the engine gets the call after all.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, fx, nn

from .._errors import NotSplitWarning
from .._torch.backends import Backend
from .._torch.compilers import (
    Compiler,
    called_while_tracing,
    compiled_within_a_graph,
    is_tracing_outermost_graph,
    replace_backend,
)

_CONSTANTS = (int, float, str, type(None), torch.dtype, torch.device)


class Handler(Protocol):
    """A handler takes the calls of a model. It must hold the model only through the overrides' reference."""

    def __call__(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Compiler | None) -> Any:
        """Run a method, which was called under `compiler`."""

    def forget_model(self) -> None:
        """Let go of all that was taken from the model's `__dict__`, since the user has dropped the model."""


HANDLERS: dict[int, Callable[[], Any]] = {}
"""Weak references to the handlers, by their `id`, since a graph can only hold constants."""


class GraphPart(nn.Module):
    """The nodes of a graph that lie between two marks."""

    def __init__(self, module: fx.GraphModule, backend: Backend) -> None:
        super().__init__()
        self.module, self.backend = module, backend
        self.split: Callable[..., Any] | None = None
        """The engine keeps here what runs them in a split call."""
        marks = [it for it in module.graph.nodes if it.target in (_begin, _end)]
        self._call: Any = marks[0].args if marks else None
        self._inputs = module.graph.find_nodes(op="placeholder")
        for mark in marks:
            module.graph.erase_node(mark)
        module.recompile()

    @cached_property
    def whole(self) -> Callable[..., Any]:
        self.module.recompile()  # Dynamo skips the code that FX has generated during a compilation.
        return compiled_within_a_graph(self.module.forward, self.backend)

    def forward(self, *values: Any) -> Any:
        if self._call is None:
            return self.whole(*values)
        key, name, args, kwargs = fx.map_arg(self._call, dict(zip(self._inputs, values, strict=True)).__getitem__)
        return HANDLERS[key]()(name, tuple(args), dict(kwargs), TracedCall(self, values))


@dataclass
class TracedCall:
    """A `Compiler` for a call that has been traced already. What it returns runs that trace, whatever it is given."""

    part: GraphPart
    values: tuple[Any, ...]

    def __call__(self, _: Callable[..., Any], /) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.part.whole(*self.values)


def traced(key: int, name: str, method: Callable[..., Any], model: nn.Module, args: Any, kwargs: Any) -> Any:
    """Have the compiler trace a call of a model's method, between marks for the handler with this key."""
    if not _prepare_marks(_fits_in_graph((args, kwargs))):
        return method(model, *args, **kwargs)
    _begin(key, name, args, kwargs)
    output = method(model, *args, **kwargs)
    _end()
    return output


def _fits_in_graph(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all([_fits_in_graph(it) for it in (value.values() if type(value) is dict else value)])  # noqa: C419
    return isinstance(value, (Tensor, *_CONSTANTS))


@called_while_tracing
def _prepare_marks(arguments_fit: bool) -> bool:
    if not (arguments_fit and is_tracing_outermost_graph()):
        warnings.warn(
            "A parallelized model runs whole inside a function that is compiled with fullgraph=True, since it is given "
            "objects other than tensors, numbers and their lists and dicts, or is under a checkpoint. Compile the "
            "model itself, or leave out fullgraph=True.",
            NotSplitWarning,
            stacklevel=1,
        )
        return False
    torch.compiler.allow_in_graph([_begin, _end])
    replace_backend(_cut_at_marks)
    return True


def _begin(*_: Any) -> None:
    pass


def _end() -> None:
    pass


def _cut_at_marks(backend: Backend, module: fx.GraphModule) -> Callable[..., Any]:
    from torch.fx.passes.split_module import split_module

    numbers, number, depth = {}, 0, 0
    for node in module.graph.nodes:
        depth += node.target is _begin
        number += node.target is _begin and depth == 1
        numbers[node] = number
        number += node.target is _end and depth == 1
        depth -= node.target is _end
    outer = split_module(module, module, numbers.__getitem__, keep_original_order=True)
    for node in outer.graph.find_nodes(op="call_module"):
        setattr(outer, node.target, GraphPart(getattr(outer, node.target), backend))
    return outer.forward
