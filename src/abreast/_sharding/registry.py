"""The table of sharding rules, and the terms in which a rule is written.

A rule has the signature of the torch function that it is for. If a call does not fit that signature, or the rule
returns `None` or raises, the inputs are gathered. So a rule needs to be right only for what it accepts.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from .placement import Placement

Function = TypeVar("Function", bound=Callable[..., Any])


class Operand:
    """A rule sees each tensor argument as an operand. Its answer is cached, so it must use no other facts of it."""

    def __init__(self, index: int, shape: Sequence[int], dtype: torch.dtype, placement: Placement | None) -> None:
        self.index = index
        self.shape = tuple(shape)
        self.ndim = len(shape)
        self.numel = math.prod(shape)
        self.dtype = dtype
        self.placement = placement

    def axes(self, dims: Any) -> list[int]:
        """Return an axis or a sequence of axes as a list of non-negative numbers."""
        dims = dims if isinstance(dims, list | tuple) else [dims]
        return [range(self.ndim)[dim] for dim in dims]


Label: TypeAlias = int | str | None
"""A label says what a function does along one axis of an operand.

A number is the axis of the result that runs along it, so that each index can be computed by itself. A string names an
axis that is summed over. `None` marks an axis that is needed whole.
"""


class Labels(NamedTuple):
    """A rule answers with labels, from which `planning.py` works out what to shard and what to gather."""

    operands: Mapping[Any, Sequence[Label]]
    """The label of each axis. An operand that is left out is needed whole. Any other key is ignored."""
    layer_input: Operand | None = None
    """The operand that is a layer's input, and so is worth sharding if it arrives replicated."""
    only_rows: bool = False
    """Whether `layer_input` may be sharded only along an axis that is as long as the batch."""
    result_axes: Mapping[int, Sequence[int]] | None = None
    """For a function whose results differ in layout: the axis that a label stands for in each."""
    draws: bool = False
    """Whether the function draws dropout masks."""
    takes_empty: bool = True
    """Whether the function may be tried on an empty share. Say no if it accepts one, but its backward pass fails."""
    instead: Callable[..., torch.Tensor] | None = None
    """For a function in which the rows meet, what every replica calls in its place, even without rows.

    It is given the context, the function, and the arguments with local tensors.
    """


class Rule(NamedTuple):
    """A rule tells the planner how to run one torch function on sharded tensors."""

    function: Callable[..., Any]
    kind: str
    """The decorator that registered it: `"labels"`, `"view"`, `"handler"` or `"composite"`."""
    for_replicated: bool
    """Whether the rule also applies to a call without a sharded operand."""
    otherwise: Callable[..., Any] | None = None
    """The handler for a call that a view rule does not take."""


RULES: dict[str, Rule] = {}


def _registrar(
    kind: str, names: str, for_replicated: bool, in_place: bool, otherwise: Any = None
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names.split():
            for form in (name, f"{name}_") if in_place else (name,):
                assert form not in RULES, form
                RULES[form] = Rule(function, kind, for_replicated, otherwise)
        return function

    return register


def labels(names: str, *, for_replicated: bool = False, in_place: bool = False) -> Callable[[Function], Function]:
    """Register a rule that takes `Operand`s and returns `Labels`. The function itself then runs on the local tensors.

    It may also return a handler, for a call that labels cannot describe. `in_place` adds each name with an underscore.
    """
    return _registrar("labels", names, for_replicated, in_place)


def view(names: str, otherwise: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """Register a rule for a function that returns a view of one sharded tensor.

    The rule is given the rank, the function, and the arguments with a `Spec` for that tensor, and returns a step.
    """
    return _registrar("view", names, False, False, otherwise)


def handler(names: str, *, for_replicated: bool = False, in_place: bool = False) -> Callable[[Function], Function]:
    """Register a rule that computes the result itself, on every call, or returns `NotImplemented`.

    It is given the context, the function and the real arguments. What it does with sharded tensors is tracked too.
    """
    return _registrar("handler", names, for_replicated, in_place)


def composite(names: str) -> Callable[[Function], Function]:
    """Register a rule that only calls other torch functions, which have rules. It is given the function first."""
    return _registrar("composite", names, False, False)
