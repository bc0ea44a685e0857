"""Remembering how each kind of call is to be run, and deciding when that has to be rehearsed again."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._batch.arguments import Arguments, Batch, Layout, sizes_of
from .._batch.tree import Structure, flatten
from .._errors import CannotSplit
from .plan import Plan
from .sampling import odd_row

_FIRST_SPOT_CHECK, _SPOT_CHECK_GROWTH = 16, 8
_RETRY_GROWTH = 4
_FEW_VALUES, _FEW_FLOATS = 3, 1
_CALM_CALLS, _CALM_GROWTH = 16, 4
_MOST_VERDICTS, _MOST_LAYOUTS = 256, 16


@dataclass
class Verdict:
    """A plan, or the reason why there is none, for one kind of call."""

    plan: Plan | None = None
    obstacle: CannotSplit | None = None
    calls: int = 0
    due: float = 0
    """The call that is to be rehearsed next."""
    setbacks: int = 0

    def is_due(self, batch: Batch) -> bool:
        """Also if this batch can show something that the rehearsed ones could not."""
        uniform = self.plan.uniform if self.plan else ()
        return self.calls >= self.due or any(odd_row(batch, index) is not None for index in uniform)

    def adopt(self, plan: Plan) -> None:
        self.plan = plan if self.plan is None else replace(plan, uniform=plan.uniform & self.plan.uniform)
        self.obstacle = None
        self.due = _FIRST_SPOT_CHECK if self.calls < _FIRST_SPOT_CHECK else self.calls * _SPOT_CHECK_GROWTH
        if plan.saw_nan:  # Which equals nothing, and so proves nothing.
            self.retry_soon()

    def refuse(self, obstacle: CannotSplit) -> None:
        # A copy, since the traceback would keep the call's tensors alive.
        self.plan, self.obstacle = None, CannotSplit(*obstacle.args)
        if obstacle.passing:
            self.retry_soon()
        else:  # For good: a later batch might hide what this one has shown.
            self.due = float("inf")

    def retry_soon(self) -> None:
        self.due = self.calls + _RETRY_GROWTH**self.setbacks
        self.setbacks += 1


@dataclass
class _Variable:
    """An attribute, a flag among the arguments, a sequence length: anything that may alter what `forward` does."""

    values: set[Hashable] = field(default_factory=set)
    last_novelty: int = 0

    def aspect(self, value: Hashable, now: int) -> Hashable:
        """What counts of a value in telling calls apart.

        All of it, at first and after ever longer calms. But of a step counter or an annealed weight, only the type
        and the sign: the other values are left to the spot checks.
        """
        exact = type(value), value
        if exact not in self.values:
            surplus = len(self.values) - (_FEW_FLOATS if isinstance(value, float) else _FEW_VALUES)
            is_restless = surplus >= 0 and now - self.last_novelty <= _CALM_CALLS * _CALM_GROWTH**surplus
            self.last_novelty = now
            if is_restless:
                return type(value), isinstance(value, int | float) and (value > 0) - (value < 0), "and so on"
            self.values.add(exact)
        return exact


class Verdicts:
    def __init__(self) -> None:
        self._verdicts: OrderedDict[Hashable, Verdict] = OrderedDict()
        self._layouts: OrderedDict[Layout, set[Structure]] = OrderedDict()
        """Each with the structures of the arguments that it has been seen to split. The latest is last."""
        self._variables: defaultdict[Hashable, _Variable] = defaultdict(_Variable)
        self._first_sizes: dict[Hashable, Hashable] = {}
        self._initial: dict[str, Hashable] = {}
        self._departures: dict[str, Hashable] = {}
        self._model_state = frozenset[Hashable]()
        self._calls = 0

    def note(self, changes: Mapping[str, tuple[Hashable, Hashable]]) -> None:
        """Take in changes to the model. Undoing them, as `train()` does `eval()`, brings back the earlier verdicts."""
        for name, (before, after) in changes.items():
            if self._initial.setdefault(name, (type(before), before)) == (type(after), after):
                self._departures.pop(name, None)
            else:
                self._departures[name] = self._variables[name].aspect(after, self._calls)
        if changes:
            self._model_state = frozenset(self._departures.items())

    def count_call(self) -> None:
        self._calls += 1

    def known_batches(self, arguments: Arguments) -> Iterator[Batch]:
        """The arguments under each earlier layout that fits them, the latest first."""
        return filter(None, (Batch.under(layout, arguments) for layout in reversed(list(self._layouts))))

    def has_worked(self, batch: Batch, for_these_arguments: bool = False) -> bool:
        structures = self._layouts.get(batch.layout, set())
        return batch.structure in structures if for_these_arguments else bool(structures)

    def layouts(self) -> list[Layout]:
        return list(self._layouts)

    def note_success(self, batch: Batch) -> None:
        self._use(batch.layout).add(batch.structure)

    def kind(self, batch: Batch, circumstances: Hashable) -> Hashable:
        """What tells this call from others that might have to be split differently."""
        first_of_state = len(batch.leaves) - _leaves_of_state(batch)
        leaves = tuple([self._aspect(batch, index, index >= first_of_state) for index in range(len(batch.leaves))])
        return batch.layout, batch.structure, leaves, self._model_state, circumstances

    def find(self, batch: Batch, kind: Hashable) -> Verdict | None:
        if verdict := self._verdicts.get(kind):
            self._verdicts.move_to_end(kind)
            self._use(batch.layout)
        return verdict

    def add(self, batch: Batch, kind: Hashable) -> Verdict:
        self._verdicts[kind] = verdict = Verdict()
        if len(self._verdicts) > _MOST_VERDICTS:
            self._verdicts.popitem(last=False)
        self._use(batch.layout)
        return verdict

    def remove(self, kind: Hashable) -> None:
        self._verdicts.pop(kind, None)

    def forgive(self) -> None:
        """The plain model has raised too, so a recent failure said more about that batch than about the model."""
        for verdict in list(self._verdicts.values()):
            if verdict.obstacle is not None and verdict.obstacle.passing:
                verdict.due = verdict.setbacks = 0

    def _use(self, layout: Layout) -> set[Structure]:
        structures = self._layouts.setdefault(layout, set())
        self._layouts.move_to_end(layout)
        if len(self._layouts) > _MOST_LAYOUTS:
            self._layouts.popitem(last=False)
        return structures

    def _aspect(self, batch: Batch, index: int, is_state: bool) -> Any:
        leaf, axis = batch.leaves[index], batch.axes[index]
        key = batch.layout, batch.structure, index
        if isinstance(leaf, PackedSequence):
            return _form(leaf.data), leaf.sorted_indices is None
        if isinstance(leaf, list | tuple):
            return frozenset(map(_form, flatten(leaf[0])[0])), type(leaf[0])
        if not isinstance(leaf, Tensor | np.ndarray):
            return self._variables[key].aspect(leaf, self._calls)
        if not leaf.ndim:  # A number in all but name.
            return _form(leaf), self._variables[key].aspect(leaf.item(), self._calls)
        sizes = tuple([size for at, size in sizes_of(leaf).items() if at != axis])
        if is_state:  # `forward` may keep or reset it, by whether it fits the batch.
            return _form(leaf), tuple([size == batch.rows for size in sizes])
        # A second sequence length is rehearsed, and stands for all others. Only a size of 1 is broadcast.
        is_first = self._first_sizes.setdefault(key, sizes) == sizes
        return _form(leaf), is_first, tuple([size == 1 for size in sizes])


def _leaves_of_state(batch: Batch) -> int:
    return sum(route[0] == (True, 2) for route in batch.routes()) if batch.arguments.value[2] else 0


def _form(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.ndim, leaf.requires_grad, leaf.is_cpu
    return (leaf.dtype.kind, leaf.ndim) if isinstance(leaf, np.ndarray) else type(leaf)
