"""A custom autograd function is one node of the user's graph, between two segments.

Autograd is given tokens in the place of the proxies. The user's `forward` and `backward` run under the controller, with
proxies, so the work in them is divided like any other.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._errors import CannotSplit, users_line
from .._sharding.placement import Placement
from .._system.interrupts import run_interruptibly
from .._torch.autograd import backward_keeps_graph, context_class, has_node_hooks
from .._torch.compilers import never_compile
from .._torch.swapping import profiled
from .._torch.tensors import version_of
from .backward import deliver, refuse_vectorized
from .controller import Controller
from .escapes import is_escape
from .nodes import blank, named, passing_on
from .ports import Port, running_pass
from .proxies import HANDLES
from .sessions import current

_ON_WHOLE_TENSORS = ("BackwardHookFunction",)
"""A module's backward hooks hang on this function's node, and must see whole gradients."""
_LEFT_TO_TORCH = ("_NoopSaveInputs",)
"""Before torch 2.13, a checkpoint keeps its inputs with this function. It is never given proxies."""


@never_compile
def divert(apply: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `function.apply`. `apply` is torch's own, which any thread without a controller gets."""
    controller: Controller | None = current.controller
    if controller is None or _is_left_to_torch(function):
        return apply(*args, **kwargs)
    return _apply_under(controller, apply, function, args, kwargs)


@partial(never_compile, nor_its_callees=True)
def _apply_under(
    controller: Controller, apply: Callable[..., Any], function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if kwargs:
        leading = [] if _has_setup(function) else [None]
        args = inspect.signature(function.forward).bind(*leading, *args, **kwargs).args[len(leading) :]
    with controller.paused():
        controller.work.function, code = function.__name__, getattr(function.forward, "__code__", function)
        controller.configure()
        controller.note_not_local(has_edits=True)
        is_opaque = code in controller.escapes.opaque_functions or function.__name__ in _ON_WHOLE_TENSORS
        if not (controller.is_intercepted or is_opaque):
            try:
                return _Application(controller, function, args).run()
            except Exception as error:
                if not is_escape(error):
                    raise
                controller.escapes.latest = None
                controller.escapes.opaque_functions.add(code)
        # Its code may hold further proxies, as a checkpoint's closure does.
        tensors = [it for it in args if isinstance(it, Tensor)]
        controller.make_whole(tensors) if function.__name__ in _ON_WHOLE_TENSORS else controller.make_all_whole()
        for tensor in tensors:
            controller.before_whole_edit(tensor, is_exposed=function.__name__ not in _ON_WHOLE_TENSORS)
        return apply(*args)


def notice_undiverted(function: type) -> None:
    """End the call if the user's code has reached torch's own `apply`, which would lose the function's gradients."""
    if (controller := current.controller) is not None and not _is_left_to_torch(function):
        name = f"{function.__name__}.apply"
        cause = f"at {users_line()}, {name} was called by a name that was bound before the first split call"
        controller.escapes.give_up(CannotSplit(cause, f"Write {name}(...) at the call."))


@never_compile
def _is_left_to_torch(function: type) -> bool:
    return function.__module__.startswith("abreast.") or function.__name__ in _LEFT_TO_TORCH


def _has_setup(function: Any) -> bool:
    return bool(function.setup_context != Function.setup_context)


class _Saved(NamedTuple):
    """What a node remembers of a tensor that the user's function has saved, besides what autograd does."""

    kept: Tensor | None
    """A proxy of its own, if the tensor is sharded."""
    version: int
    placement: Placement | None


class _Handover(threading.local):
    """The application that this thread is about to start."""

    application: "_Application | None" = None


_handover = _Handover()
"""An application reaches `forward` this way, since a further argument would shift `ctx.needs_input_grad`."""


class _Application:
    """One call of a custom function's `apply`."""

    def __init__(self, controller: Controller, function: Any, args: Sequence[Any]) -> None:
        self.controller, self.function, self.args = controller, function, args
        self.outputs: Sequence[Any] = ()
        self.returns_tuple = False
        self.dirty: Sequence[Tensor] = ()
        self._sources: dict[int, Tensor] = {}
        """For each proxy, by its `id`, the tensor that autograd is given in its place."""

    def run(self) -> Any:
        controller, sharded = self.controller, [it for it in self.args if id(it) in HANDLES]
        tokens = controller.tokens(sharded) if torch.is_grad_enabled() else [None] * len(sharded)
        self._sources = {
            id(it): _blank_for(it) if token is None else token for it, token in zip(sharded, tokens, strict=True)
        }
        self.ports = [HANDLES[id(it)].port if id(it) in HANDLES else None for it in self.args]
        for port in filter(None, self.ports):
            port.is_used = True
        _handover.application = self
        with profiled(False):
            results = _diverted(self.function.__name__).apply(*[self._sources.get(id(it), it) for it in self.args])
        outputs = [self._output(*it) for it in zip(self.outputs, results, self.output_ports, strict=True)]
        return tuple(outputs) if self.returns_tuple else outputs[0]

    def forward(self, ctx: Any) -> tuple[Any, ...]:
        controller, function, args = self.controller, self.function, self.args
        ctx.set_materialize_grads(True)
        before = set(vars(ctx))
        with profiled(True), controller.following():
            output = function.forward(*args) if _has_setup(function) else function.forward(ctx, *args)
            if _has_setup(function):
                function.setup_context(ctx, args, output)
        self.returns_tuple, self.dirty = isinstance(output, tuple), ctx.dirty_tensors or ()
        self.outputs = output if self.returns_tuple else (output,)

        results, given = [], dict(self._sources)
        for output in self.outputs:
            if id(output) in HANDLES and not any(output is it for it in self.dirty):
                results.append(token := self._token_for(output))
                self._sources.setdefault(id(output), token)
                given[id(output)] = token
            else:
                results.append(self._source_of(output))
        ctx.dirty_tensors = tuple(map(self._source_of, self.dirty)) or None
        ctx.non_differentiable = (
            tuple([given.get(id(it), it) if id(it) in HANDLES else it for it in ctx.non_differentiable or ()]) or None
        )
        self.output_ports = [Port(self._placement_of(it)) if isinstance(it, Tensor) else None for it in self.outputs]
        for port in filter(None, self.output_ports):
            port.node = weakref.ref(ctx)

        attributes = {name: it for name, it in vars(ctx).items() if name not in before and id(it) in HANDLES}
        for name in attributes:
            delattr(ctx, name)
        saved = [*(ctx.to_save or ()), *attributes.values()]
        ctx.to_save = tuple(map(self._source_of, saved))
        shapes = [(it.shape, it.dtype, it.device) if isinstance(it, Tensor) else None for it in results]
        ctx.abreast_node = _Applied(
            controller, function, self.ports, self.output_ports, shapes, [*map(self._remember, saved)], [*attributes]
        )
        return tuple(results)

    def _token_for(self, output: Tensor) -> Tensor:
        """The token of an input's view is a view of that input's, so that autograd forbids the same edits."""
        handle = HANDLES[id(output)]
        for input in self.args:
            is_view = input is output or (
                handle.is_fragile and id(input) in HANDLES and HANDLES[id(input)].root is handle.root
            )
            if is_view and id(input) in self._sources:
                return self._sources[id(input)].as_strided(output.shape, (0,) * output.ndim)
        return _blank_for(output)

    def _source_of(self, value: Any) -> Any:
        """A proxy that has been made whole meanwhile has become its token, and needs no other."""
        if id(value) not in HANDLES:
            return value
        if id(value) not in self._sources:
            self._sources[id(value)] = _blank_for(value)
        return self._sources[id(value)]

    def _placement_of(self, tensor: Tensor) -> Placement | None:
        return None if (spec := self.controller.spec_of(id(tensor))) is None else spec.placement

    def _remember(self, tensor: Tensor | None) -> _Saved:
        if (handle := HANDLES.get(id(tensor))) is None or tensor is None:
            return _Saved(None, 0, None if tensor is None else self._placement_of(tensor))
        return _Saved(self.controller.duplicate(tensor, is_kept=True), version_of(handle.local), None)

    def _output(self, inner: Any, result: Any, port: Port | None) -> Any:
        """Return what the user's code gets for one output of `forward`, to which autograd has given `result`."""
        controller = self.controller
        if port is None:
            return result
        if (handle := HANDLES.get(id(inner))) is None:
            controller.inputs.hint(result, port.placement)
            port.is_view = True  # Nothing says whether it is observed.
            return result
        is_dirty = any(inner is it for it in self.dirty)
        is_taken = handle.has_history or any(inner is it for it in self.args)
        if (is_dirty and len(handle.relatives()) > 1) or (is_taken and not is_dirty):
            alias = controller.duplicate(inner)
            HANDLES[id(alias)].descend_from(handle, None, 0, is_detached=is_dirty)
            inner, original, handle = alias, inner, HANDLES[id(alias)]
        else:
            original = None
        if result.requires_grad:
            handle.token, handle.port, handle.segment = result, port, None
            handle.has_history, handle.follows_parent = True, False
        if is_dirty and original is not None:  # Its base and the other views must get the new history too.
            with controller.following():
                return original.copy_(inner) if result.requires_grad else original
        return inner


def _blank_for(proxy: Tensor) -> Tensor:
    return blank(proxy.shape, proxy.dtype, proxy.device)


class _Applied(NamedTuple):
    """What the backward pass needs of an application."""

    controller: Controller
    function: Any
    input_ports: Sequence[Port | None]
    output_ports: Sequence[Port | None]
    output_shapes: Sequence[tuple[torch.Size, torch.dtype, torch.device] | None]
    saved: list[_Saved]
    attributes: Sequence[str]
    """The attributes of `ctx` that hold proxies. They are the last of `saved`."""

    def unpack(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return the saved tensors, given those that autograd has."""
        controller, unpacked = self.controller, []
        with controller.paused():
            for tensor, (kept, version, placement) in zip(tensors, self.saved, strict=True):
                if kept is not None and tensor is not None:
                    if version_of(HANDLES[id(kept)].local) != version:
                        raise RuntimeError(
                            f"One of the tensors that {self.function.__name__} has saved for gradient computation has "
                            "been modified by an inplace operation."
                        )
                    # The saved token may be the user's tensor by now, so the duplicate needs its own.
                    with torch.enable_grad():
                        token = passing_on(tensor, _blank_for(tensor)) if tensor.requires_grad else None
                    tensor = controller.duplicate(kept, token)
                    if (
                        _code_of(self.function.backward) in controller.escapes.opaque_functions
                        or not controller.team.is_in_session_here()
                    ):
                        with controller.session():
                            controller.make_whole([tensor])
                elif tensor is not None:
                    controller.inputs.hint(tensor, placement)
                unpacked.append(tensor)
        return unpacked

    def backward(self, ctx: Any, given: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        controller, function = self.controller, self.function
        with controller.session():
            totals = [self._total(ctx, *it) for it in zip(given, self.output_ports, self.output_shapes, strict=True)]
            backward = function.backward if function.backward is not Function.backward else function.vjp
            try:
                results = self._run(ctx, backward, totals)
            except Exception as error:
                if not is_escape(error) or _code_of(backward) in controller.escapes.opaque_functions:
                    raise
                controller.escapes.latest = None
                controller.escapes.opaque_functions.add(_code_of(backward))
                results = self._run(ctx, backward, totals)
            del totals
            count, needs_whole = len(self.input_ports), has_node_hooks(ctx)
            if len(results) < count or any(extra is not None for extra in results[count:]):
                raise RuntimeError(
                    f"function {function.__name__}Backward returned an incorrect number of gradients "
                    f"(expected {count}, got {len(results)})"
                )
            wanted = zip(results, self.input_ports, ctx.needs_input_grad, ctx.abreast_inputs, strict=False)
            gradients = deliver(controller, [self._terms(*it, needs_whole) for it in wanted])
            del results, wanted
            if not backward_keeps_graph():
                self.saved[:] = [it._replace(kept=None) for it in self.saved]
        return tuple(gradients)

    def _run(self, ctx: Any, backward: Callable[..., Any], totals: list[Tensor | None]) -> list[Any]:
        controller = self.controller
        if is_opaque := _code_of(backward) in controller.escapes.opaque_functions:
            controller.make_whole([it for it in totals if it is not None])
        if self.attributes:
            vars(ctx).update(zip(self.attributes, ctx.abreast_saved()[-len(self.attributes) :], strict=True))
        try:
            with controller.paused() if is_opaque else controller.following():
                results = backward(ctx, *totals)
        finally:
            for name in self.attributes:
                vars(ctx).pop(name, None)
            vars(ctx).pop("abreast_unpacked", None)
        return list(results) if isinstance(results, tuple) else [results]

    def _total(self, ctx: Any, gradient: Tensor | None, port: Port | None, layout: Any) -> Tensor | None:
        """Return an output's gradient, from what autograd has brought and what has come on the side."""
        if port is None:
            return None
        terms = [self.controller.release(it) for it in running_pass().sharded.pop(port, ())]
        if gradient is None and not terms and ctx.abreast_materializes:
            gradient = torch.zeros(layout[0], dtype=layout[1], device=layout[2])
        if gradient is not None:
            refuse_vectorized(gradient)
            self.controller.inputs.hint(gradient, port.placement)
            terms.append(gradient)
        if len(terms) < 2:
            return next(iter(terms), None)
        with self.controller.following():
            return reduce(add, terms)

    def _terms(
        self, gradient: Any, port: Port | None, is_needed: bool, layout: Any, needs_whole: bool
    ) -> tuple[Port | None, list[Tensor]]:
        if gradient is None or not is_needed:
            return port if is_needed else None, []
        # Autograd itself sums a gradient that was broadcast, and converts its dtype.
        if needs_whole or port is None or id(gradient) not in HANDLES or (gradient.shape, gradient.dtype) != layout:
            return None, [gradient]
        if HANDLES[id(gradient)].has_history and torch.is_grad_enabled():
            with self.controller.following():
                own = gradient.clone()
            if (handle := HANDLES.get(id(own))) is not None:
                handle.is_kept = True
            return port, [own]
        return port, [self.controller.duplicate(gradient, is_kept=True)]


def _code_of(function: Any) -> object:
    return getattr(inspect.unwrap(function), "__code__", function)


class _Diverted(Function):
    """The function that autograd applies in the place of the user's."""

    @staticmethod
    def forward(ctx: Any, *sources: Any) -> tuple[Any, ...]:
        application, _handover.application = _handover.application, None
        assert application is not None
        ctx.abreast_inputs = [(it.shape, it.dtype) if isinstance(it, Tensor) else None for it in sources]
        return application.forward(ctx)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        node: _Applied = ctx.abreast_node
        return run_interruptibly(node.backward, ctx, gradients)


@lru_cache(maxsize=1024)
def _diverted(name: str) -> Any:
    """Return a `_Diverted` of this name, whose `ctx` gives the user's code proxies for what it has saved."""
    function = named(_Diverted, f"{name}Backward")
    context = context_class(function)
    own_tensors = context.saved_tensors.__get__

    def all_saved(ctx: Any) -> list[Tensor | None]:
        with ctx.abreast_node.controller.paused():
            tensors = own_tensors(ctx)
        unpacked: list[Tensor | None] = ctx.abreast_node.unpack(tensors)
        return unpacked

    def saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
        if not ctx.abreast_node.attributes:
            return tuple(all_saved(ctx))
        return tuple(once(ctx)[: -len(ctx.abreast_node.attributes)])

    def once(ctx: Any) -> list[Tensor | None]:
        """A checkpoint lets each tensor be unpacked only once."""
        if "abreast_unpacked" not in vars(ctx):
            ctx.abreast_unpacked = all_saved(ctx)
        unpacked: list[Tensor | None] = ctx.abreast_unpacked
        return unpacked

    def set_materialize_grads(ctx: Any, value: bool) -> None:
        # Autograd would make zeros of the whole batch's size for each gradient that has come on the side.
        ctx.abreast_materializes, ctx.materialize_grads = value, False

    context.saved_tensors = context.saved_variables = property(saved_tensors)
    context.abreast_saved, context.set_materialize_grads = once, set_materialize_grads
    return function
