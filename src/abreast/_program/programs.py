"""A program is a run of calls from a compiled graph, in which no rows meet. Each replica compiles it for its own rows.

To the rest of a replica it is a template like any other, with a shortcut.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, fx

from .._sharding.calls import Form, describe
from .._sharding.dropout import seed_masks
from .._sharding.placement import in_layout
from .._sharding.steps.dry_runs import tied_to, without_computing
from .._sharding.tensor import Spec
from .._sharding.tracker import Tracker
from .._system.caches import remembering
from .._torch.backends import Backend, Compiled, InputAxis, compile_graph, layouts_of
from .._torch.settings import Settings
from .._torch.tensors import is_view
from .instructions import DefineProgram, ProgramCall
from .templates import CallTemplate

_MOST_KINDS, _MOST_VARIANTS = 256, 32


class _Variant(NamedTuple):
    """One compiled form of a kind of program."""

    compiled: Compiled
    numbers: list[int]
    """The integers in the calls that it was compiled for."""
    shapes: list[torch.Size]
    free: list[int]
    """The positions of those integers that it takes as inputs, after the tensors."""
    dynamic: set[InputAxis]

    def takes(self, parts: Sequence[Tensor], numbers: Sequence[int]) -> bool:
        differing = {at for at, it in enumerate(numbers) if it != self.numbers[at]}
        return differing <= {*self.free} and self.compiled.takes([*parts, *[numbers[at] for at in self.free]])


Variants = OrderedDict[Hashable, list[_Variant]]
"""What a replica has compiled. Programs that differ only in sizes have the same key, such as those of two layers."""


class Program:
    """Some calls that a replica makes at once, through the user's backend."""

    shortcut = may_save = True

    def __init__(
        self,
        definition: DefineProgram,
        templates: Sequence[CallTemplate],
        tracker: Tracker,
        variants: Variants,
        backend: Backend | None = None,
    ) -> None:
        """The caller has the user's own `backend`. A worker unpickles a copy."""
        self._definition, self._tracker, self._variants = definition, tracker, variants
        self._backend = backend or _unpickled(definition.backend)
        self._calls = [
            _LocalCall(it.form, call, it.spec.strides if it.shortcut and it.needs_copy else None)
            for it, call in zip(templates, definition.calls, strict=True)
        ]
        self.function: Callable[..., Any] = tuple
        """What the backend has made of the calls, for the last operands."""
        self._numbers: list[int] = []
        self._layouts: list[Any] = []
        self.spec: tuple[Spec, ...] = ()

    def run(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Return the local results for some local tensors."""
        tracker, wanted = self._tracker, self._definition.results
        if tracker.rank not in tracker.ranks:
            shapes = [it.placement.local_shape(it.layout.shape, tracker.rank) for it in wanted]
            examples = [SimpleNamespace(dtype=it.layout.dtype, requires_grad=it.requires_grad) for it in wanted]
            results = without_computing(parts, examples, shapes, _device_of(parts))
        else:
            if (layouts := layouts_of(parts)) != self._layouts:
                self._compile_for(parts)
                self._layouts = layouts
            if self._definition.draws:
                seed_masks(tracker.rank, tracker.seed, _device_of(parts))
            results = self.function(*parts, *self._numbers)
            if tracker.ranks.start:
                results = tied_to(parts, results)
            elif any(map(is_view, results)):  # One from a backend's autograd function could not be edited.
                results = tied_to((), results)
        if not self.spec:
            self.spec = tuple(
                Spec.of(it.layout.shape, it.layout.strides, local, it.placement)
                for it, local in zip(wanted, results, strict=True)
            )
        return [in_layout(local, spec.strides) for local, spec in zip(results, self.spec, strict=True)]

    def _compile_for(self, parts: Sequence[Tensor]) -> None:
        numbers: list[int] = []
        key: list[Any] = [self._definition.backend, Settings.capture(*[_device_of(parts).type] * 2)]
        for form, call, strides in self._calls:
            key += form.func, *call[1:], strides and _order(strides), *form.kwargs
            describe(_mapped([*form.args, *form.kwargs.values()], "tensor", partial(_noted, numbers)), key, [])
        key += [(it.slot, it.requires_grad) for it in self._definition.results]
        key += [(it.dtype, it.device, it.ndim, it.requires_grad, it.is_inference()) for it in parts]

        known = self._variants.setdefault(kind := tuple(key), [])
        self._variants.move_to_end(kind)
        if len(self._variants) > _MOST_KINDS:
            self._variants.popitem(last=False)
        if (variant := next((it for it in known if it.takes(parts, numbers)), None)) is None:
            known.append(variant := self._compile(parts, numbers, known if self._definition.is_dynamic else ()))
            del known[:-_MOST_VARIANTS]
        self.function, self._numbers = variant.compiled.function, [numbers[at] for at in variant.free]

    def _compile(self, parts: Sequence[Tensor], numbers: list[int], known: Sequence[_Variant]) -> _Variant:
        """Compile the calls. The sizes in which they differ from the nearest known variant become dynamic."""
        shapes = [it.shape for it in parts]
        changes = [_changes(it, shapes, numbers) for it in known]
        free, dynamic = min(changes, key=lambda it: len(it[0]) + len(it[1]), default=([], set[InputAxis]()))
        graph = fx.Graph()
        slots: list[Any] = [graph.placeholder(f"tensor_{at}") for at in range(len(parts))]
        values, positions = {at: graph.placeholder(f"size_{at}") for at in free}, count()
        for call in self._calls:
            slots += call.add_to(graph, slots, lambda it: values.get(next(positions), it))
        results = [(slots[it.slot], it.requires_grad) for it in self._definition.results]
        graph.output(tuple(it if has_grad else graph.call_method("detach", (it,)) for it, has_grad in results))
        inputs = [*parts, *[numbers[at] for at in free]]
        places = dynamic | {(at, None) for at in range(len(parts), len(inputs))}
        return _Variant(compile_graph(self._backend, graph, inputs, places), numbers, shapes, free, dynamic)


class _LocalCall(NamedTuple):
    """One call of a program, as this replica makes it."""

    form: Form
    call: ProgramCall
    strides: tuple[int, ...] | None
    """If its result has to be copied into another layout, those of the whole."""

    def add_to(self, graph: fx.Graph, slots: Sequence[fx.Node], on_number: Callable[[int], Any]) -> list[fx.Node]:
        """Add the call to a graph, and return the nodes of its results."""
        (func, args, kwargs), operands = self.form, iter([slots[at] for at in self.call.operands])
        values = _mapped([*args, *kwargs.values()], operands, on_number)
        args, kwargs = tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))
        name = getattr(func, "__name__", "")
        if name == "__get__":  # That of a property, such as `T`.
            node = graph.call_function(getattr, (*args, func.__self__.__name__))  # type: ignore[attr-defined]
        elif getattr(Tensor, name, None) is func:
            node = graph.call_method(name, args, kwargs)
        else:
            node = graph.call_function(func, args, kwargs)
        if self.strides is not None:
            node = graph.call_function(in_layout, (node, _order(self.strides)))
        if self.call.results is None:
            return [node]
        return [graph.call_function(operator.getitem, (node, at)) for at in range(self.call.results)]


def _device_of(parts: Sequence[Tensor]) -> torch.device:
    return next((it.device for it in parts if not it.is_cpu), parts[0].device)


def _order(strides: Sequence[int]) -> tuple[int, ...]:
    """Return strides that order the axes as these do, and that are the same for any sizes."""
    return tuple(sorted(strides).index(it) + 1 for it in strides)


def _noted(numbers: list[int], number: int) -> str:
    numbers.append(number)
    return "number"


def _mapped(value: Any, tensors: Iterator[Any] | str, on_number: Callable[[int], Any]) -> Any:
    """Return a form's argument with other things in the place of its tensors and integers."""
    if value is Tensor:
        return tensors if isinstance(tensors, str) else next(tensors)
    if type(value) is slice:
        return slice(*_mapped([value.start, value.stop, value.step], tensors, on_number))
    if isinstance(value, list | tuple):
        items = [_mapped(it, tensors, on_number) for it in value]
        return items if isinstance(value, list) else tuple(items)
    return on_number(value) if type(value) is int else value


def _changes(
    variant: _Variant, shapes: Sequence[torch.Size], numbers: Sequence[int]
) -> tuple[list[int], set[InputAxis]]:
    """Return the integers and axes that are dynamic in a variant, or differ from it. Compilers specialize 0 and 1."""
    free = [at for at, it in enumerate(numbers) if it > 1 and (it != variant.numbers[at] or at in variant.free)]
    return free, {
        (position, axis)
        for position, (shape, known) in enumerate(zip(shapes, variant.shapes, strict=True))
        for axis, size in enumerate(shape)
        if size != known[axis] or (position, axis) in variant.dynamic
    }


@remembering(16)
def _unpickled(backend: bytes) -> Backend:
    return cloudpickle.loads(backend)  # type: ignore[no-any-return]
