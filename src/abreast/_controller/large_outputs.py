"""Where bringing a large output to the caller is costly, it stays with the replicas until something needs it whole.

It remains a proxy. No function mode is on after the call, so it gets a class that hands each torch function to the
controller. Between that controller's sessions it has no entry in `HANDLES`, so to others it is a foreign tensor.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from .._batch.tree import flatten
from .._sharding.calls import operands_of
from .._sharding.functions import traits_of
from .._torch.compilers import never_compile
from .._torch.modes import without_function_subclasses
from .proxies import STAYING, Handle, stay


class LargeOutput(Tensor):
    """An output whose rows are still with the replicas. When needed whole, it becomes a `torch.Tensor`."""

    @classmethod
    @partial(never_compile, nor_its_callees=True)
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, traits_of(func)
        tensors = [] if traits.asks == "whole" or traits.name == "requires_grad" else operands_of(args, kwargs)
        if idle := _idle_among(tensors):
            owner = idle[0].owner
            if {*types} <= {cls, Tensor} and owner.can_resume():
                gather(it for it in tensors if id(it) in STAYING and STAYING[id(it)].handle.owner is not owner)
                return owner.resume(func, args, kwargs)
            gather(tensors)
            return func(*args, **kwargs)
        with without_function_subclasses():
            return func(*args, **kwargs)

    @classmethod
    @partial(never_compile, nor_its_callees=True)
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"A large output of a split call is still with the replicas, and has reached {func} through code that "
            "abreast cannot see into, such as a C extension. Call its data_ptr() first, which makes it whole."
        )


def _idle_among(values: Iterable[Any]) -> list[Handle]:
    handles = [it.handle for value in values if (it := STAYING.get(id(value))) is not None]
    return [it for it in handles if not it.owner.is_in_session_here()]


def leave_with_replicas(living: Sequence[Handle], returned: Any, least_bytes: float) -> set[Handle]:
    """Choose the proxies that are to stay: those on large memory that only outputs share. Return their handles."""
    large = {it.root for it in living if it.root.spec.shape.numel() * it.root.spec.dtype.itemsize >= least_bytes}
    outputs, staying = set[int](), set[Handle]()
    with suppress(RecursionError, NotImplementedError):
        outputs = {id(it) for it in flatten(returned)[0] if type(it) is Tensor} if large else outputs
    for root in large:
        family = {it: proxy for it in root.relatives() if (proxy := it.proxy()) is not None}
        if all(id(it) in outputs or id(it) in STAYING for it in family.values()):
            staying.update(family)
            for proxy in family.values():
                stay(proxy, LargeOutput)
    return staying


def gather(values: Iterable[Any]) -> None:
    """Make ordinary tensors of the large outputs among some values."""
    for handle in _idle_among(values):
        if (proxy := handle.proxy()) is not None:  # It may have become whole with a view of it.
            handle.owner.gather_output(proxy)


@partial(never_compile, nor_its_callees=True)
def gather_within(value: Any) -> None:
    """Make ordinary tensors of the large outputs in a nested value."""
    if STAYING:
        gather(flatten(value)[0])


def gather_all(team: object = None) -> None:
    """Make ordinary tensors of the large outputs that stay with a team, or with any whose workers are running."""
    handles = [it.handle for it in [*STAYING.values()] if team in (None, it.handle.owner.team)]
    gather([it.proxy() for it in handles if it.owner.team.is_usable()])
