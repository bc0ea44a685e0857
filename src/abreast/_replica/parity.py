"""This module proves that some code computes on a plain share just what it computes in a tracked run.

Compiled code must be given plain tensors, so it sees a share's size and not the batch's. The code is therefore run
twice, call by call: on a share without data, and tracked. If it makes the same calls, with the same operands and
numbers except for the sizes in shapes, and its rows meet only where `CompiledLayers` has them meet, the two agree.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._errors import users_line
from .._sharding.calls import Call, describe, names_in, tensors_in
from .._sharding.functions import traits_of
from .._sharding.placement import Placement
from .._sharding.tensor import Sharded, Spec, local_of
from .._sharding.tracker import Tracker
from .._torch.rng import RngState
from .compiled_layers import is_diverted

_RESHAPING = names_in("view reshape unflatten")
_UNIFORM = names_in("expand broadcast_to repeat zeros ones empty full new_zeros new_ones new_empty new_full")
"""Along an axis whose size follows the batch's, the results of these are the same at every index."""
_SLICING = names_in("__getitem__ __setitem__ narrow split split_with_sizes chunk tensor_split")
_WITH_DROPOUT = ("dropout", "attention", "lstm", "gru", "rnn_")


class _TracedCall(NamedTuple):
    """This is one call of a torch function."""

    func: Any
    operands: list[object]
    """Where each tensor comes from."""
    numbers: list[Any]
    """All other arguments."""
    shapes: list[torch.Size]


class Trace(TorchFunctionMode):
    """A trace records the calls that the model's code makes."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps: list[_TracedCall] = []
        self._origins: dict[int, tuple[Any, object]] = {}
        self._note_origins(arguments, "argument")

    def origin_of(self, tensor: Tensor) -> object:
        """Return the argument or the call that a tensor is from. One from outside is the same object in both runs."""
        reference, origin = self._origins.get(id(tensor), (None, None))
        return origin if reference is not None and reference() is tensor else id(tensor)

    def _note_origins(self, tensors: Sequence[Tensor], source: object) -> None:
        for position, tensor in enumerate(tensors):
            self._origins[id(tensor)] = weakref.ref(tensor), (source, position)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if traits_of(func).asks or sys._getframe(1).f_globals.get("__name__", "").startswith("abreast."):
            return func(*args, **kwargs)
        tensors: list[Tensor] = []
        describe([*args, *kwargs.values()], [], tensors)
        step = _TracedCall(
            func, list(map(self.origin_of, tensors)), [*kwargs, *_numbers([*args, *kwargs.values()])], []
        )
        result = self.run(step, args, kwargs, tensors)
        results = tensors_in(result)
        # A function may return its operand in one run and a copy in the other, as `contiguous` does.
        self._note_origins(results, len(self.steps))
        self.steps.append(step._replace(shapes=[local_of(it).shape for it in results]))
        return result

    def run(self, step: _TracedCall, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        raise NotImplementedError


class DryRun(Trace):
    """Follows the run on a share. It gives each function stand-ins without data, so that no buffer is changed."""

    def __init__(self, arguments: Sequence[Tensor], stand_in: Callable[[Tensor], Tensor]) -> None:
        super().__init__(arguments)
        self._stand_in = stand_in

    def run(self, step: _TracedCall, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        stand_ins = list(map(self._stand_in, tensors))
        result = Call(step.func, args, kwargs, tensors).on(stand_ins)
        return next((tensor for tensor, it in zip(tensors, stand_ins, strict=True) if it is result), result)


def _numbers(values: Sequence[Any]) -> list[Any]:
    """Return the arguments as values that can be compared, with `Tensor` for each tensor."""
    numbers: list[Any] = []
    for value in values:
        if isinstance(value, slice):
            numbers.append((slice, *_numbers([value.start, value.stop, value.step])))
        elif isinstance(value, list | tuple):
            numbers.append(_numbers(value))
        elif isinstance(value, Tensor):
            numbers.append(Tensor)
        else:
            describe([value], numbers, [])
    return numbers


class Comparison(Trace):
    """Follows the tracked run, and compares each call with that of the run on a share."""

    def __init__(self, tracker: Tracker, arguments: Sequence[Tensor], expected: Sequence[_TracedCall]) -> None:
        super().__init__(arguments)
        self.objection: str | None = None
        self.has_dropout = False
        self.diversions = 0
        self.row_numbers: set[object] = set()
        """The origins of `torch.arange(len(x))` and its views. Either run may use them to pick each row of its own."""
        self._tracker = tracker
        self._expected = expected

    def object_to(self, what: str) -> None:
        self.objection = self.objection or f"at {users_line()}, {what}"

    def run(self, step: _TracedCall, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        work, name = self._tracker.work, traits_of(step.func).name
        collectives, gathers, random = work.collectives, work.gathers, RngState.capture(self._tracker.device)
        result = step.func(*args, **kwargs)
        if self.objection is not None:
            return result

        if random[:2] != RngState.capture(self._tracker.device)[:2]:
            self.has_dropout = True
            if not any(word in name for word in _WITH_DROPOUT):
                self.object_to(f"{name} draws random numbers for the whole batch")
        diverted = is_diverted(step.func, args, kwargs)
        self.diversions += diverted
        if work.gathers > gathers or (work.collectives > collectives) != diverted:
            self.object_to(f"{name} combines rows" if not diverted else f"{name} is not over the rows of the batch")

        if len(self.steps) >= len(self._expected):
            self.object_to(f"{name} depends on the values or the size of the batch")
            return result
        expected = self._expected[len(self.steps)]
        if step[:2] == expected[:2] and self._gives_row_numbers(name, step, expected, args):
            self.row_numbers.add((len(self.steps), 0))
            return result
        if not self.row_numbers.isdisjoint(step.operands) and not self._picks_each_row(name, step, args):
            self.object_to(f"{name} uses the numbers of the rows")
        if name in _UNIFORM and step.func == expected.func and type(result) is Tensor and len(expected.shapes) == 1:
            result = self._divided_like(result, expected.shapes[0], tensors[0] if name == "repeat" else None)
        is_same_call = step[:2] == expected[:2] and _agree(name, step.numbers, expected.numbers)
        results = tensors_in(result)
        if not is_same_call or [local_of(it).shape for it in results] != expected.shapes:
            self.object_to(f"{name} depends on the size of the batch")
        elif _picks_rows(name, tensors, results, args):
            self.object_to(f"{name} picks some of the rows")
        return result

    def _gives_row_numbers(self, name: str, step: _TracedCall, expected: _TracedCall, args: Any) -> bool:
        if name == "arange":
            sizes = self._tracker.rows.size, self._tracker.rows.count(self._tracker.rank)
            return len(args) == 1 and type(args[0]) is int and (args[0], *expected.shapes[0]) == sizes
        if len(step.operands) != 1 or step.operands[0] not in self.row_numbers or step.numbers != expected.numbers:
            return False
        entries = args[1] if name == "__getitem__" and isinstance(args[1], tuple) else [0]
        return name == "unsqueeze" or all(entry is None or entry == slice(None) for entry in entries)

    def _picks_each_row(self, name: str, step: _TracedCall, args: Any) -> bool:
        if name != "__getitem__" or type(args[0]) is not Sharded or not self.row_numbers.isdisjoint(step.operands[2:]):
            return False
        first = args[1][0] if isinstance(args[1], tuple) else args[1]
        is_by_rows = args[0].spec.placement == Placement(0, self._tracker.rows)
        return is_by_rows and isinstance(first, Tensor) and self.origin_of(first) in self.row_numbers

    def _divided_like(self, whole: Tensor, shape: torch.Size, repeated: Tensor | None) -> Tensor:
        """Shard a tensor such as `torch.zeros(len(x), width)` on the axis that is shorter in the run on a share."""
        axes = [axis for axis, (size, own) in enumerate(zip(whole.shape, shape, strict=False)) if size != own]
        if len(axes) != 1 or (repeated is not None and ((1,) * whole.ndim + repeated.shape)[axes[0] - whole.ndim] > 1):
            return whole
        tracker = self._tracker
        placement = Placement(axes[0], tracker.partition_for(whole.shape[axes[0]]))
        with tracker.paused():
            sharded = Sharded.of(
                placement.part(whole, tracker.rank), Spec.of(whole.shape, whole.stride(), whole, placement)
            )
            tracker.provenance.record(sharded, tracker.fingerprint_of(whole))
        return sharded


def _agree(name: str, ours: list[Any], theirs: list[Any]) -> bool:
    """The sizes in a shape need not agree here, since the results' shapes are compared."""
    if name not in _RESHAPING and name not in _UNIFORM:
        return ours == theirs
    is_fill = name.endswith("full")
    return [it for it in ours if not _is_shape(it, is_fill)] == [it for it in theirs if not _is_shape(it, is_fill)]


def _is_shape(number: Any, is_fill: bool) -> bool:
    return isinstance(number, list) or (type(number) is int and not is_fill)


def _picks_rows(name: str, operands: list[Any], results: list[Any], args: Any) -> bool:
    """A slice of the rows may have the same size in both runs by chance."""
    if any(type(it) is Sharded and it.spec.placement.owner is not None for it in results):
        return True
    if name not in _SLICING or type(operands[0]) is not Sharded:
        return False
    rows = operands[0].spec.placement.partition
    if name == "__setitem__":
        return not _is_whole_along(operands[0], args[1])
    return any(type(it) is not Sharded or it.spec.placement.partition != rows for it in results)


def _is_whole_along(target: Sharded, index: Any) -> bool:
    """Tell whether an index is a mask for every row, or plainly leaves the sharded axis alone."""
    entries, axis = index if isinstance(index, tuple) else (index,), target.spec.placement.axis
    if axis == 0 and (entries[0] is Ellipsis and len(entries) <= target.ndim):
        return all(isinstance(entry, int | slice) for entry in entries[1:])
    leading = entries[: (axis or 0) + 1]
    is_mask = type(index) is Sharded and index.dtype == torch.bool
    return is_mask or all(type(entry) is slice and entry == slice(None) for entry in leading)
