"""A tracker runs torch functions on one replica's sharded tensors. All replicas' trackers make the same calls.

For each call it finds a plan, which depends only on the function, the operands' specs and the other arguments, and so
is made once (`planning.py`).
"""

from collections.abc import Callable, Sequence
from typing import Any

from .._system.caches import BoundedCache
from .._torch.modes import without_function_modes
from . import planning, rules  # noqa: F401  Importing the rules registers them.
from .calls import Call, describe
from .collectives import Communicator
from .context import Context
from .functions import Traits, edited_by, traits_of
from .tensor import Sharded, Spec, current, local_of
from .work import operations

CACHE_BYTES = 32 << 20

plans = BoundedCache[Any, planning.Step | None](CACHE_BYTES)


def bytes_of_plan(key: Sequence[Any], step: Any = None) -> int:
    """Estimate the memory that a plan takes with its key. Lists, scattered rows and many results make it large."""
    results = getattr(getattr(step, "shortcut", None), "spec", None)
    parts = [*key, *(results if type(results) is tuple else [results])]
    specs = {it for part in parts for it in (part if type(part) is tuple else [part]) if type(it) is Spec}
    return 2048 + 64 * len(parts) + sum(128 * len(it.placement.partition.runs) for it in specs)


class Tracker(Context):
    """One replica's means of running torch functions on sharded tensors."""

    def __init__(self, communicator: Communicator) -> None:
        super().__init__(communicator)
        self._opened: list[Callable[..., Any]] = []
        self._outer: list[Tracker | None] = []

    def __enter__(self) -> None:
        """Run the calls that rules make in this thread."""
        self._outer.append(current.tracker)
        current.tracker = self

    def __exit__(self, *_: object) -> None:
        current.tracker = self._outer.pop()

    def plan(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Call]:
        """Return the step that runs a call on shares, or `None` if no rule allows that, and the call."""
        key: list[Any] = [func, self.digest, self.rank, *kwargs]
        call = Call(func, args, kwargs, [])
        describe([*args, *kwargs.values()], key, call.tensors)
        try:
            return plans[tuple(key)], call
        except KeyError:
            pass
        step = planning.step_for(self, traits_of(func), call)
        return plans.put(tuple(key), step, bytes_of_plan(key, step)), call

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        traits = traits_of(func)
        if traits.asks == "local":
            return func(*map(local_of, args), **kwargs)
        if traits.asks == "whole":
            with without_function_modes():
                return func(*args, **kwargs)
        if traits.body is not None and func not in self._opened:
            self._opened.append(func)  # If the body leads back to `func`, that inner call has no rule.
            try:
                return traits.body(*args, **kwargs)
            finally:
                self._opened.pop()
        step, call = self.plan(func, args, kwargs)
        result = NotImplemented if step is None else step(self, call)
        return _on_gathered(self, traits, call) if result is NotImplemented else result


def _on_gathered(context: Context, traits: Traits, call: Call) -> Any:
    """Gather the sharded operands, call the function, and write its edits of the copies back to the shares."""
    copies = {id(tensor): context.whole(tensor) for tensor in call.tensors}
    result = call.on(copies[id(tensor)] for tensor in call.tensors)
    context.work.repeat(operations(traits.name, call, result))
    for tensor in edited_by(traits, call):
        if type(tensor) is Sharded:
            tensor.local.copy_(tensor.spec.placement.part(copies[id(tensor)], context.rank).reshape(tensor.local.shape))
    return next((tensor for tensor in call.tensors if copies[id(tensor)] is result), result)
