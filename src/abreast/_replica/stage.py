"""The conditions under which a throwaway replica rehearses: no randomness, little rounding, no lasting effects."""

import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._errors import USE_A_SUBMODULE, CannotSplit
from .._private_torch import DispatchMode, Operator, written_arguments
from .mixing import Tracker
from .still import STILL

_written_arguments = cache(written_arguments)


def promoted(dtype: torch.dtype, least: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, least) if dtype.is_floating_point or dtype.is_complex else dtype


def prepared(data: Tensor, least: torch.dtype, index: int, is_weight: bool) -> Tensor:
    """A rehearsing replica's version of one of the model's tensors: in most cases that very tensor."""
    data = data.to(promoted(data.dtype, least))
    if is_weight and data.is_floating_point() and data.numel() and not data[(0,) * data.ndim] and not data.any():
        # Zeros, as in a fresh head or gate, would hide all that happens before them.
        return torch.empty_like(data).normal_(std=0.02, generator=torch.Generator().manual_seed(index))
    return data


class Stage(DispatchMode):
    """Sees every operator that the replica runs, below autograd."""

    def __init__(self, least: torch.dtype, weights: Collection[Tensor], private: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracker: Tracker | None = None
        self.could_pool = False
        self._least = least
        self._weights = {weight.untyped_storage() for weight in weights}
        self._private = {tensor.untyped_storage() for tensor in private} - self._weights
        self._arguments: set[UntypedStorage] = set()
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    @contextmanager
    def running(self, arguments: Sequence[Tensor] | None = None) -> Iterator[None]:
        """Around a forward pass on `arguments`, or without them around a backward pass."""
        self.tracker = None
        if arguments is not None:
            self._arguments = {argument.untyped_storage() for argument in arguments}
            self.tracker = Tracker()
            self.tracker.start_from(arguments)
        eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
        with eager, self:
            yield

    def __torch_dispatch__(
        self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        inputs = _tensors_in((*args, *kwargs.values()))
        written = [args[at] if at < len(args) else kwargs.get(key) for at, key in _written_arguments(func)]
        if torch.Tag.inplace_view not in func.tags:
            self._guard_writes(_tensors_in(written))
        if self.tracker is not None:
            self._guard_gradients(inputs)
        self.could_pool |= name.startswith("nll_loss") or (name == "native_batch_norm" and args[5])

        if isinstance(kwargs.get("dtype"), torch.dtype):
            kwargs = kwargs | {"dtype": promoted(kwargs["dtype"], self._least)}
        run: Callable[..., Any] = STILL.get(name, _as_it_is)
        result = run(func, *args, **kwargs)
        is_new = name == "lift_fresh" or not (func.is_view or written)
        if is_new and isinstance(result, Tensor):
            result = result.to(promoted(result.dtype, self._least))

        outputs = _tensors_in((result,))
        if is_new or any(isinstance(arg, Tensor) and arg.is_nested for arg in args):
            aliased = {tensor.untyped_storage() for tensor in inputs if name != "lift_fresh"}
            self._made.update({output.untyped_storage() for output in outputs} - aliased)
        if self.tracker is not None:
            self.tracker.observe(func, name, inputs, outputs)
            if name in STILL:
                self.tracker.start_from(outputs)
        return result

    def _guard_writes(self, written: list[Tensor]) -> None:
        """Stops, before it happens, a write that would reach the real model or happen once in every replica."""
        for storage in map(Tensor.untyped_storage, written):
            if storage in self._arguments:
                raise edits_argument()
            if storage in self._weights:
                raise edits_parameter()
            if storage not in self._made and storage not in self._private:
                raise CannotSplit("forward() edits a tensor from outside the model in place", USE_A_SUBMODULE)

    def _guard_gradients(self, inputs: list[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in inputs if tensor.requires_grad):
            if storage not in self._made and storage not in self._weights and storage not in self._arguments:
                raise uses_foreign_gradient()


def edits_argument() -> CannotSplit:
    return CannotSplit("forward() edits an argument in place", "Have it work on a copy, and return what it changes.")


def edits_parameter() -> CannotSplit:
    return CannotSplit("forward() edits a parameter in place or fills its .grad", USE_A_SUBMODULE)


def uses_foreign_gradient() -> CannotSplit:
    return CannotSplit(
        "forward() uses a tensor that requires grad but is neither an argument nor one of the model's parameters",
        "Pass it as an argument, or make it a parameter.",
    )


def _as_it_is(func: Operator, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else (value,)))
    return [item for item in flat if isinstance(item, Tensor) and item.layout == torch.strided and not item.is_nested]
