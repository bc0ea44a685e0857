"""Remembering how each kind of call is to be run, and deciding when that has to be rehearsed again."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from .._batch.arguments import Batch
from .._errors import CannotSplit
from .plan import Plan

_FIRST_SPOT_CHECK, _SPOT_CHECK_GROWTH = 16, 8
_RETRY_GROWTH = 4
_FEW_VALUES, _CALM_CALLS = 4, 16
_MOST_VERDICTS = 256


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
        return self.calls >= self.due or (self.plan is not None and self.plan.is_outgrown_by(batch))

    def adopt(self, plan: Plan) -> None:
        self.plan = plan if self.plan is None else plan._replace(uniform=plan.uniform & self.plan.uniform)
        self.obstacle = None
        self.due = max(_FIRST_SPOT_CHECK, self.calls * _SPOT_CHECK_GROWTH)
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

        All of it, at first and after a calm. But of a step counter or an annealed weight, only the type and the
        sign: the other values are left to the spot checks.
        """
        exact = type(value), value
        if exact not in self.values:
            is_restless = len(self.values) >= _FEW_VALUES and now - self.last_novelty <= _CALM_CALLS
            self.last_novelty = now
            if is_restless:
                return type(value), isinstance(value, int | float) and (value > 0) - (value < 0), "and so on"
            self.values.add(exact)
        return exact


class Verdicts:
    def __init__(self) -> None:
        self._verdicts: OrderedDict[Hashable, Verdict] = OrderedDict()
        self._variables: defaultdict[Hashable, _Variable] = defaultdict(_Variable)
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

    def for_call(self, batch: Batch, circumstances: Hashable) -> Verdict:
        self._calls += 1
        leaves = tuple([self._aspect(batch, index) for index in range(len(batch.leaves))])
        kind = batch.structure, batch.axes, leaves, self._model_state, circumstances
        verdict = self._verdicts.pop(kind, None) or Verdict()
        self._verdicts[kind] = verdict
        if len(self._verdicts) > _MOST_VERDICTS:
            self._verdicts.popitem(last=False)
        verdict.calls += 1
        return verdict

    def forgive(self) -> None:
        """The plain model has raised too, so a recent failure said more about that batch than about the model."""
        for verdict in list(self._verdicts.values()):
            if verdict.obstacle is not None and verdict.obstacle.passing:
                verdict.due = verdict.setbacks = 0

    def _aspect(self, batch: Batch, index: int) -> Hashable:
        leaf, axis = batch.leaves[index], batch.axes[index]
        if not isinstance(leaf, Tensor):
            return self._variables[index].aspect(leaf, self._calls)
        sizes = tuple([size for at, size in enumerate(leaf.shape) if at != axis])
        # A 0-dim tensor is a number in all but name.
        variable = self._variables[index].aspect(sizes if leaf.ndim else leaf.item(), self._calls)
        return leaf.dtype, leaf.ndim, leaf.requires_grad, variable
