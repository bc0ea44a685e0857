"""`rowwise` is the user's promise that a function or module treats each row by itself."""

import inspect
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from .._batch.arguments import ITEMS, Arguments, Axis
from .._batch.dims import AUTO, Dims, check_dims, positional_names, stated_axes
from .._batch.tree import flatten, leaf_key_paths
from .._errors import CannotSplit, NotSplitWarning, users_line, users_stack_level
from .._model.hidden import hidden_value, hide, remove_hidden
from .._model.overrides import Overrides
from .._program.whole_batch_layers import has_fused_path, without_modes
from .._sharding.collectives import current_communicator
from .._sharding.placement import Partition
from .._torch.compilers import break_graph, is_tracing_split_call, may_break_graph, never_compile
from .controller import Controller
from .fused_layers import fused_axes
from .joining import Misfit
from .on_shares import CallOnShares
from .sessions import current

Target = TypeVar("Target", bound=Callable[..., Any])

_PROMISE = "_abreast_rowwise"
"""The attribute that marks a module. It holds plain data, so that a saved model loads without abreast."""


def rowwise(function_or_module: Target, in_dims: Dims = 0, out_dims: Dims = 0) -> Target:
    """Promise that a function or module treats each row by itself, so that it may be given one share's plain tensors.

    That is the way to split a custom kernel, a scripted function or NumPy code, which abreast cannot see into. Nothing
    checks the promise. The function is pickled for the workers on every call. In a plain model this changes nothing.

    Args:
        function_or_module: A function is wrapped, so use the result in its place. A module is marked and returned.
        in_dims: The axis on which the tensor arguments have their rows. A tuple or a dict by name gives one for each
            argument, with `None` for what is needed whole. So is any tensor that is not as long as the first.
        out_dims: The same for the results, which may also be the shares' `"mean"` or `"sum"`.
    """
    if not callable(function_or_module):
        raise TypeError(f"rowwise() takes a function or a module, not a {type(function_or_module).__name__}.")
    check_dims(lambda *args, **kwargs: None, in_dims, out_dims)
    if any(word in (AUTO, ITEMS) for word in flatten([in_dims, out_dims])[0]):
        raise ValueError(f"rowwise() takes neither {AUTO!r} nor {ITEMS!r}. Give an axis, or None.")
    if isinstance(function_or_module, nn.Module) and current.controller is None and current_communicator() is None:
        vars(function_or_module)[_PROMISE] = in_dims, out_dims
        take_over(function_or_module)
        return function_or_module
    return cast(Target, _Rowwise(function_or_module, in_dims, out_dims))


class _Rowwise:
    """A wrapper of a function, which is given plain shares when it is called within a split call."""

    def __init__(self, function: Callable[..., Any], in_dims: Dims, out_dims: Dims) -> None:
        update_wrapper(self, function, updated=())
        self._function, self._dims = function, (in_dims, out_dims)

    @never_compile
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _stays_in_graph() or (controller := current.controller) is None:
            return self._function(*args, **kwargs)
        return _call(controller, self._function, args, kwargs, *self._dims)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Rowwise(MethodType(self._function, instance), *self._dims)


@never_compile
def _stays_in_graph(is_promised: bool = True) -> bool:
    """Tell whether the compiler is tracing this call. In a split call, it leaves a promised one to us if it may."""
    if is_promised and torch.compiler.is_dynamo_compiling() and is_tracing_split_call() and may_break_graph():
        break_graph()
    return torch.compiler.is_compiling()


@partial(never_compile, nor_its_callees=True)
def _call(
    controller: Controller,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    in_dims: Dims,
    out_dims: Dims,
) -> Any:
    names: tuple[str, ...] = ()
    with suppress(ValueError, TypeError):  # A builtin or scripted function has no signature.
        names = () if isinstance(in_dims, int) else positional_names(function)
    with controller.paused():
        controller.configure()
        controller.work.function = "rowwise"
        leaves, tree_spec = flatten((tuple(args), kwargs))
        stated = stated_axes(in_dims, Arguments(tuple(args), kwargs, names))
        with_rows = [
            (leaf, axis)
            for leaf, axis in zip(leaves, map(stated.get, leaf_key_paths(tree_spec)), strict=True)
            if axis is not None and not (isinstance(in_dims, int) and controller.weights.has(leaf))
        ]
        rows = None if controller.is_intercepted else _partition(controller, with_rows)
        if rows is not None:
            axes: dict[int, Axis] = {id(leaf): axis for leaf, axis in with_rows if leaf.shape[axis] == rows.size}
            try:
                return CallOnShares(controller, function, args, kwargs, axes, rows).run(out_dims)
            except CannotSplit as obstacle:
                message = f"The rowwise function at {users_line()} ran whole: {obstacle}"
            except Misfit:
                raise ValueError(
                    f"The results of the rowwise function at {users_line()} do not fit together as "
                    f"out_dims={out_dims!r} says. Give the axis of each one's rows, or None, 'mean' or 'sum'."
                ) from None
            warnings.warn(message, NotSplitWarning, stacklevel=users_stack_level())
        controller.make_all_whole_for("rowwise")
        result = function(*args, **kwargs)
        tensors = [it for it in leaves if isinstance(it, Tensor)]
        controller.work.repeat(max((it.numel() for it in tensors), default=0))
        return result


def _partition(controller: Controller, with_rows: Sequence[tuple[Any, int]]) -> Partition | None:
    """Return how the rows are divided, so that every replica has some, or `None` if there are too few for that."""
    tracker = controller.team.replica.tracker
    if any(isinstance(leaf, Tensor) and not controller.inputs.can_load(leaf) for leaf, _ in with_rows):
        return None
    for leaf, axis in with_rows:
        placement = None if (spec := controller.spec_of(id(leaf))) is None else spec.placement
        if placement and placement.axis == axis and [rank for rank, _ in placement.partition.runs] == [*tracker.ranks]:
            return placement.partition
    size = next((leaf.shape[axis] for leaf, axis in with_rows if leaf.shape[axis] > 1), 0)
    rows = tracker.partition_for(size)
    return rows if all(map(rows.count, tracker.ranks)) else None


@never_compile
def call_module(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a module's `forward`: on plain shares if it is marked, or if only that keeps torch's fused path."""
    if _stays_in_graph(hasattr(module, _PROMISE)):
        return forward(*args, **kwargs)
    controller, is_fused = current.controller, not module.training and has_fused_path(module)
    if controller is None:
        return (
            without_modes(forward, *args, **kwargs) if is_fused and current_communicator() else forward(*args, **kwargs)
        )
    if _PROMISE in vars(module):
        return _call(controller, forward, args, kwargs, *vars(module)[_PROMISE])
    if is_fused and (
        in_dims := fused_axes(module, named := inspect.signature(forward).bind(*args, **kwargs).arguments)
    ):
        return _call(controller, forward, (), dict(named), in_dims, 0)
    return forward(*args, **kwargs)


def needs_taking_over(module: nn.Module) -> bool:
    return _PROMISE in vars(module) or has_fused_path(module)


def take_over(module: nn.Module) -> None:
    """Send a module's calls through `call_module`, by an attribute that no copy gets. An engine does so by itself."""
    if Overrides.of(module) is None and hidden_value(module, "forward") is None:
        hide(module, "forward", _TakenOver(module))


def hand_back(module: nn.Module) -> None:
    if type(hidden_value(module, "forward")) is _TakenOver:
        remove_hidden(module, "forward")


def is_marked(module: nn.Module) -> bool:
    return _PROMISE in vars(module)


class _TakenOver(partial[Any]):
    """A module's `forward` that leads through `call_module`. It does not keep the module alive."""

    def __new__(cls, module: nn.Module) -> Any:
        own = vars(module).get("forward")
        self = super().__new__(cls, _call_taken_over, weakref.ref(module), own)
        with suppress(ValueError, TypeError):
            vars(self)["__signature__"] = inspect.signature(module.forward)
        return self


@never_compile
def _call_taken_over(
    reference: "weakref.ref[nn.Module]", own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any
) -> Any:
    module = reference()
    assert module is not None
    bind = partial if torch.compiler.is_dynamo_compiling() else MethodType  # Not every compiler can make a method.
    return call_module(module, own or bind(type(module).forward, module), *args, **kwargs)
