"""This module runs a user's `torch.autograd.Function` on sharded tensors.

`Function.apply` does not pass through `__torch_function__`, and would record its node on wrappers that autograd
otherwise never sees. So it is diverted to a function of ours, which autograd applies to the local tensors, and which
runs the user's `forward` and `backward` on sharded ones.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._errors import CannotSplit, users_line
from .backward_code import BackwardCode, Gradients
from .calls import name_hash
from .checkpointing import recomputed_by
from .gradients import GradientSpec, as_local, as_totals, in_backward
from .tensor import Sharded, current, local_of

if TYPE_CHECKING:
    from .tracker import Tracker


def divert(apply: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `function.apply`. `apply` is torch's own, which any thread that runs no tracked code gets."""
    tracker = current.tracker
    if tracker is None or _is_left_to_torch(function):
        return apply(*args, **kwargs)
    if kwargs:
        leading = [] if _has_setup(function) else [None]
        args = inspect.signature(function.forward).bind(*leading, *args, **kwargs).args[len(leading) :]

    tracker.has_backward_code = True
    with tracker.paused(), recomputed_by(tracker):
        parts = [name_hash(function), torch.is_grad_enabled()]
        parts += [tracker.fingerprint_of(arg) for arg in args if isinstance(arg, Tensor)]
        application = _Application(tracker, function, args)
        results = _OnLocals.apply(application, *map(local_of, args))  # type: ignore[no-untyped-call]
        outputs = []
        for inner, result in zip(application.outputs, results, strict=True):
            if isinstance(inner, Tensor):
                if type(inner) is Sharded:
                    result = inner if inner.local is result else Sharded.of(result, inner.spec)
                tracker.provenance.record(result, hash((*parts, tracker.fingerprint_of(inner))))
            outputs.append(result)
    return tuple(outputs) if application.returns_tuple else outputs[0]


def refuse_undiverted(function: type) -> None:
    """Give up the split if tracked code has reached torch's own `apply`, which would lose the function's gradients."""
    if current.tracker is not None and not _is_left_to_torch(function):
        name = function.__name__
        current.tracker.refuse(
            CannotSplit(
                f"at {users_line()}, {name}.apply is called through a reference that abreast cannot follow",
                f"Write {name}.apply(...) there, or wrap the function that calls it in abreast.rowwise.",
            )
        )


def _is_left_to_torch(function: type) -> bool:
    # Before torch 2.13, a checkpoint keeps its inputs with a function of the second kind, and takes them as they are.
    return function.__module__.startswith("abreast.") or function.__name__ == "_NoopSaveInputs"


def _has_setup(function: Any) -> bool:
    return bool(function.setup_context != Function.setup_context)


class _Application:
    """This carries one application of a user's function into `_OnLocals`, and its sharded outputs back out."""

    def __init__(self, tracker: "Tracker", function: Any, args: Sequence[Any]) -> None:
        self.tracker, self.function, self.args = tracker, function, args
        self.outputs: Sequence[Any] = ()
        self.returns_tuple = False


class _OnLocals(Function):
    """Autograd applies this function to the local tensors, and it runs the user's function on the sharded ones."""

    @staticmethod
    def forward(ctx: Any, application: _Application, *locals_: Any) -> tuple[Any, ...]:
        tracker, function, args = application.tracker, application.function, application.args
        ctx.abreast_tracker, ctx.abreast_function, ctx.abreast_saved = tracker, function, []
        context, ctx.abreast_code = _Context(ctx), BackwardCode(tracker)
        with tracker.following():
            output = function.forward(*args) if _has_setup(function) else function.forward(context, *args)
            if _has_setup(function):
                function.setup_context(context, args, output)
        application.returns_tuple = isinstance(output, tuple)
        application.outputs = output if application.returns_tuple else (output,)
        ctx.abreast_specs = _gradient_specs(args), _gradient_specs(application.outputs)
        return tuple(map(local_of, application.outputs))

    @staticmethod
    def backward(ctx: Any, *own: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.abreast_code.run(partial(_users_backward, ctx), own)


def _users_backward(ctx: Any, own: Gradients) -> Gradients:
    tracker, function, (of_inputs, of_outputs) = ctx.abreast_tracker, ctx.abreast_function, ctx.abreast_specs
    totals = as_totals(tracker, of_outputs, own)
    backward = function.backward if function.backward is not Function.backward else function.vjp
    with in_backward(tracker, totals):
        results = backward(_Context(ctx), *totals)
    results = list(results) if isinstance(results, tuple) else [results]
    if len(results) < len(of_inputs) or any(extra is not None for extra in results[len(of_inputs) :]):
        raise RuntimeError(f"{function.__name__}.backward gave {len(results)} gradients for {len(of_inputs)} inputs.")
    wanted = zip(of_inputs, results, ctx.needs_input_grad[1:], strict=False)
    return [as_local(tracker, spec, total) if is_needed else None for spec, total, is_needed in wanted]


def _gradient_specs(values: Sequence[Any]) -> list[GradientSpec | None]:
    return [GradientSpec.of(value) if isinstance(value, Tensor) else None for value in values]


class _Context:
    """The user's function gets this as its `ctx`. It passes everything on to the real one, with local tensors."""

    def __init__(self, ctx: Any) -> None:
        vars(self).update(_ctx=ctx, needs_input_grad=ctx.needs_input_grad[1:])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ctx.abreast_tracker.provenance.hold(value)
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._ctx, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._ctx, name)

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        known = self._ctx.abreast_tracker.provenance.known
        self._ctx.abreast_saved = [(getattr(it, "spec", None), None if it is None else known(it)) for it in tensors]
        self._ctx.save_for_backward(*map(local_of, tensors))

    @property
    def saved_tensors(self) -> tuple[Tensor | None, ...]:
        tracker, tensors = self._ctx.abreast_tracker, []
        with tracker.paused():
            for local, (spec, fingerprint) in zip(self._ctx.saved_tensors, self._ctx.abreast_saved, strict=True):
                tensors.append(tensor := local if spec is None else Sharded.of(local, spec))
                if fingerprint is not None:
                    tracker.provenance.record(tensor, fingerprint)
        return tuple(tensors)

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._ctx.mark_dirty(*map(local_of, tensors))

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._ctx.mark_non_differentiable(*map(local_of, tensors))
