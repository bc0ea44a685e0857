"""`check`: the rehearsal's findings as a report."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from .._batch.arguments import ITEMS, Axis, Batch
from .._batch.joins import Join
from .._batch.leaves import Mark
from .._caller.api import home_of
from .._caller.engine import Engine
from .._caller.plan import Plan
from .._caller.planner import Decision, Options
from .._errors import CannotSplit, OneRow
from .._mirror.copying import private_copy
from .._mirror.overrides import Overrides
from .._replica.messages import result_names
from .._streams import preserved
from .._workers.sites import LocalSite
from .tables import Report

_LARGEST_GRADIENTS = 3
_JOINS = {
    "concatenate": "concatenated on axis {}",
    "interleave": "interleaved on axis {}",
    "items": "one list of all rows' items",
    "packed": "packed together",
    "same": "the same in every replica",
    "mean": "mean, weighted by rows",
    "sum": "sum",
    "increment": "each replica's increment added",
}


class Finding(NamedTuple):
    name: str
    how: str
    """How an argument is split, or a result joined."""
    error: float | None = None
    """How far the split was from the whole, relative to the value's size."""


@dataclass(frozen=True, repr=False)
class Check(Report):
    """What `check` has found. It prints as a table, in a terminal and in a notebook."""

    model: str
    reason: str | None
    """Why such a call would run whole and the way out, or `None` if it would be split."""
    arguments: tuple[Finding, ...] = ()
    results: tuple[Finding, ...] = ()
    """The outputs, and what `forward` writes."""
    gradients: tuple[Finding, ...] = ()
    """The largest errors first."""

    @property
    def ok(self) -> bool:
        """Whether such a call would be split."""
        return self.reason is None

    def __bool__(self) -> bool:
        return self.ok

    def _headline(self) -> str:
        if self.ok:
            return f"{self.model} can be split: in a rehearsal, the shares gave what the whole did."
        return f"{self.model} would run whole: {self.reason}"

    def _table(self) -> list[tuple[str, str, str]]:
        findings = [*self.arguments, *self.results, *self.gradients[:_LARGEST_GRADIENTS]]
        rows = [(name, how, "" if error is None else f"{error:.0e}" if error else "0") for name, how, error in findings]
        return [("what", "split or joined", "relative error"), *rows] if rows else []


class _Found(BaseException):
    """Ends the call, through whatever hooks and wrappers it has come."""


def check(model: nn.Module, /, *args: Any, **kwargs: Any) -> Check:
    """Rehearse `model(*args, **kwargs)` as `parallelize` would, and report whether and how it would be split.

    It works on a copy, with a worker of its own, and leaves the model and the random generators as they are. For a
    parallelized model, it uses its `in_dims` and `out_dims`.
    """
    home = home_of(model, "check")
    name, parallelized = type(model).__name__, Engine.of(model)
    options = parallelized.options._replace(verify=True) if parallelized else Options()
    try:
        with preserved(home):
            decision = _rehearse(private_copy(model), home, options, args, kwargs)
    except OneRow:
        return Check(name, "the batch has only one row. Pass two or more.")
    except CannotSplit as obstacle:
        return Check(name, str(obstacle))
    arguments, plan = _arguments(decision.batch), decision.verdict.plan
    if plan is None:
        return Check(name, str(decision.verdict.obstacle), arguments)
    prefix = "the gradient of "
    gradients = [Finding(key, "sum", error) for key, error in plan.errors.items() if key.startswith(prefix)]
    return Check(name, None, arguments, _results(plan), tuple(sorted(gradients, key=lambda it: -(it.error or 0))))


def _rehearse(
    model: nn.Module, home: torch.device, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Decision:
    def stop_at_forward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Found(args, kwargs)

    with Engine(model, LocalSite.of([home, home]), options) as engine:
        overrides = Overrides.of(model)
        assert overrides is not None
        overrides.handler = stop_at_forward
        try:
            model(*args, **kwargs)  # For the model's own hooks, which may change the arguments.
        except _Found as found:
            args, kwargs = found.args
        overrides.handler = engine
        decision: Decision = engine.with_state(engine.rehearsed, args, kwargs)
        return decision


def _arguments(batch: Batch) -> tuple[Finding, ...]:
    named = zip(batch.names(), batch.leaves, batch.axes, strict=True)
    return tuple(Finding(name, _split(axis)) for name, leaf, axis in named if leaf is not Mark.ABSENT)


def _split(axis: Axis | None) -> str:
    return "whole to every replica" if axis is None else "split by item" if axis == ITEMS else f"split on axis {axis}"


def _results(plan: Plan) -> tuple[Finding, ...]:
    named: list[tuple[str, Join]] = [*zip(result_names(plan.structure), plan.joins, strict=True), *plan.buffers.items()]
    return tuple(Finding(name, _JOINS[join.kind].format(join.axis), plan.errors.get(name)) for name, join in named)
