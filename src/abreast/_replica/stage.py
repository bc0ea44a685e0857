"""The conditions under which a throwaway replica rehearses: no randomness, little rounding, no lasting effects."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn.utils import rnn

from .._errors import USE_A_SUBMODULE, CannotSplit
from .._private_torch import DispatchMode, Operator, written_arguments
from .mixing import Sighting, Tracker
from .still import STILL

_PADDING = (rnn.pack_padded_sequence.__code__, rnn.pad_packed_sequence.__code__, rnn.pad_sequence.__code__)


class Notes(NamedTuple):
    """What the stage saw of a forward pass."""

    could_pool: bool
    """Whether BatchNorm, a loss or padding ran."""
    lines: Counter[str]
    """If those were pooled, how often each line of the model called them."""
    sightings: list[Sighting]
    work: int
    """How many elements were computed from the arguments."""
    from_rows: list[int]
    """The model's tensors into which something computed from the arguments was written."""


class _Traits(NamedTuple):
    """What the stage needs to know of an operator, which torch is slow to tell."""

    name: str
    written: list[tuple[int, str]]
    is_view: bool
    edits_only_sizes: bool
    run: Callable[..., Any] | None


@cache
def _traits(operator: Operator) -> _Traits:
    name = operator.overloadpacket.__name__
    only_sizes = torch.Tag.inplace_view in operator.tags
    return _Traits(name, written_arguments(operator), operator.is_view, only_sizes, STILL.get(name))


def promoted(dtype: torch.dtype, least: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, least) if dtype.is_floating_point or dtype.is_complex else dtype


def prepared(data: Tensor, least: torch.dtype, index: int, is_weight: bool) -> Tensor:
    """A rehearsing replica's version of one of the model's tensors: in most cases that very tensor."""
    data = data.to(promoted(data.dtype, least))
    if is_weight and data.is_floating_point() and data.numel() and not data[(0,) * data.ndim] and not data.any():
        # Zeros, as in a fresh head or gate, would hide all that happens before them.
        noise = torch.empty_like(data, device="cpu").normal_(std=0.02, generator=torch.Generator().manual_seed(index))
        return noise.to(data.device)
    return data


class Stage(DispatchMode):
    """Sees every operator that the replica runs, below autograd."""

    def __init__(self, least: torch.dtype, weights: Collection[Tensor], private: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations = 0
        """How far the last forward pass got."""
        self._tracker: Tracker | None = None
        self._could_pool = False
        self._lines = Counter[str]()
        self._tensors = private
        self._least = least
        self._weights = {weight.untyped_storage() for weight in weights}
        self._private = {tensor.untyped_storage() for tensor in private} - self._weights
        self._arguments: set[UntypedStorage] = set()
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    @contextmanager
    def running(
        self, arguments: Sequence[Tensor] | None = None, fixed: Sequence[Tensor] = ()
    ) -> Iterator[Counter[str] | None]:
        """Around a forward pass on `arguments`, of which it must not edit `fixed`. Or around a backward pass."""
        self._tracker = None
        if arguments is not None:
            self._arguments = {argument.untyped_storage() for argument in fixed}
            self._made.update(argument.untyped_storage() for argument in arguments)
            self.operations, self._could_pool, self._lines = 0, False, Counter()
            self._tracker = Tracker()
            self._tracker.start_from(arguments)
        eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
        with eager, self:
            yield None if arguments is None else self._lines

    def notes(self) -> Notes:
        tracker = self._tracker
        assert tracker is not None
        from_rows = [index for index, tensor in enumerate(self._tensors) if tracker.follows(tensor)]
        return Notes(self._could_pool, self._lines, tracker.sightings, tracker.work, from_rows)

    def __torch_dispatch__(
        self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name, written, is_view, edits_only_sizes, stand_in = _traits(func)
        if written and not edits_only_sizes:
            self._guard_writes(_tensors_in(args[at] if at < len(args) else kwargs.get(key) for at, key in written))
        tracker = self._tracker
        if tracker is not None:
            inputs = _tensors_in((*args, *kwargs.values()))
            self.operations += 1
            if name != "detach":
                self._guard_gradients(inputs)
            if name.startswith("nll_loss") or (name == "native_batch_norm" and args[5]):
                self._could_pool = True
            self._could_pool |= sys._getframe(1).f_code in _PADDING

        if isinstance(kwargs.get("dtype"), torch.dtype):
            kwargs = kwargs | {"dtype": promoted(kwargs["dtype"], self._least)}
        result = func(*args, **kwargs) if stand_in is None else stand_in(func, *args, **kwargs)
        is_new = name == "lift_fresh" or not (is_view or written)
        if is_new and isinstance(result, Tensor) and result.dtype != self._least:
            result = result.to(promoted(result.dtype, self._least))

        if tracker is not None and (is_new or written or (isinstance(args[0], Tensor) and args[0].is_nested)):
            outputs = _tensors_in((result,))
            if not written:
                aliased = {tensor.untyped_storage() for tensor in inputs if name != "lift_fresh"}
                self._made.update({output.untyped_storage() for output in outputs} - aliased)
            if not is_view:
                tracker.observe(func, name, inputs, outputs)
                if stand_in is not None:
                    tracker.start_from(outputs)
        return result

    def _guard_writes(self, written: list[Tensor]) -> None:
        """Stops, before it happens, a write that would reach the real model or happen once in every replica."""
        for storage in map(Tensor.untyped_storage, written):
            if storage in self._arguments:
                raise edits_argument()
            if storage in self._weights:
                raise edits_parameter()
            # A backward pass has only the forward pass's code to run, so what it makes is not kept track of.
            if self._tracker is not None and storage not in self._made and storage not in self._private:
                raise CannotSplit("forward() edits a tensor from outside the model in place", USE_A_SUBMODULE)

    def _guard_gradients(self, inputs: list[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in inputs if tensor.requires_grad):
            if storage not in self._made and storage not in self._weights:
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


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else (value,)))
    return [item for item in flat if isinstance(item, Tensor) and item.layout == torch.strided and not item.is_nested]
