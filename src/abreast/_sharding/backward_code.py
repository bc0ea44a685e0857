"""A hook or a custom function's `backward` need not be linear, so it must see all of a gradient, even one in parts.

The gradients from `create_graph` hang on a node of their own in the user's graph. If a loss uses both them and the
outputs, its one backward pass is two in the replicas, and each brings a part of the gradient through the same code.
"""

from collections.abc import Callable, Collection, Sequence
from operator import neg
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._errors import CannotSplit

if TYPE_CHECKING:
    from .tracker import Tracker

Gradients = Sequence[Tensor | None]


class PartialPass(NamedTuple):
    """This describes a replica's backward pass that may be one of several for a single one of the user's."""

    task: int
    """The number of the user's pass."""
    counts: bool
    """It is false if the pass only looks at one gradient, and is to be made again."""
    stops: Collection[tuple[int, int]]
    """The tensors whose gradient goes back to the caller before their hooks, by their node's and their own number."""


class BackwardCode:
    """This runs one hook or one `backward`. A later part of a gradient gives what it adds to the code's result."""

    def __init__(self, tracker: "Tracker") -> None:
        self._tracker = tracker
        self._so_far: tuple[int, Gradients, Gradients] | None = None
        """The user's pass, and the sums of what has gone in and what has come out."""

    def run(self, code: Callable[[Gradients], Gradients], given: Gradients) -> Gradients:
        if (part := self._tracker.partial_pass) is None:
            return code(given)
        nested_passes = self._tracker.nested_passes
        if self._so_far is None or self._so_far[0] != part.task:
            went_in = _copies(given)
            came_out = result = code(given)
        else:
            _, before, earlier = self._so_far
            went_in = _sum(before, _copies(given))
            if torch.is_grad_enabled():  # The new graph could not lead to the earlier part.
                result = code(given)
                with torch.no_grad():
                    _require_equal(came_out := code(_copies(went_in)), _sum(earlier, result))
            else:
                came_out = code(_copies(went_in))
                result = _sum(came_out, _each(neg, earlier))
        # Code that runs a backward pass itself, as a checkpoint does, has filled `.grad` with this part already.
        if part.counts and nested_passes == self._tracker.nested_passes:
            self._so_far = part.task, went_in, _copies(came_out)
        return result


def _each(function: Callable[[Tensor], Tensor], gradients: Gradients) -> Gradients:
    return [None if it is None else function(it) for it in gradients]


def _copies(gradients: Gradients) -> Gradients:
    """A hook may edit its gradient in place."""
    return _each(lambda it: it.detach().clone(), gradients)


def _sum(first: Gradients, second: Gradients) -> Gradients:
    return [b if a is None else a if b is None else a + b for a, b in zip(first, second, strict=True)]


def _require_equal(first: Gradients, second: Gradients) -> None:
    for difference, expected in zip(_sum(first, _each(neg, second)), second, strict=True):
        if difference is None:
            continue
        size = 0 if expected is None else expected.norm()
        if difference.norm() > torch.finfo(difference.dtype).eps ** 0.5 * size:
            raise CannotSplit(
                "a third derivative leads through a hook or a custom backward() that is not linear",
                "Leave that out for such derivatives.",
            )
