"""A port is a place in the user's autograd graph at which a gradient may arrive sharded.

Autograd can only carry whole tensors. But as long as nobody looks at a gradient, our nodes hand it to each other on the
side, and give autograd `None`.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from .._sharding.placement import Placement
from .._torch.autograd import (
    after_backward,
    backward_task,
    differentiated_nodes,
    gradient_hooks,
    has_node_hooks,
    spare_from_none,
)


def _nothing() -> None:
    return None


class Port:
    """One output of one of our nodes, or a view of one. It keeps neither the tensor nor the node alive."""

    __slots__ = ("_hooks", "_is_handed_over", "_tensor", "is_used", "is_view", "node", "placement")

    def __init__(self, placement: Placement | None, is_view: bool = False) -> None:
        self.placement = placement
        self.is_view = is_view
        """Whether its node is one of torch's, which needs the whole gradient."""
        self.is_used = False
        """Whether a gradient can reach it from another of our nodes."""
        self.node: Callable[[], Any] = _nothing
        self._is_handed_over = False
        self._tensor: Callable[[], Tensor | None] = _nothing
        self._hooks: dict[int, Any] | None = None

    def hand_over(self, tensor: Tensor) -> None:
        """Take note that the user now holds this tensor, and so may look at its gradient."""
        self._is_handed_over = True
        if self.is_used:  # The table of hooks outlives the tensor, as the hooks do.
            tensor.register_hook(_nothing).remove()
            self._tensor, self._hooks = weakref.ref(tensor), gradient_hooks(tensor)

    def is_observed(self) -> bool:
        """Tell whether the user's hooks, `retain_grad` or `autograd.grad` may want its gradient in the running pass."""
        if self._hooks is None:
            return self._is_handed_over
        tensor, node = self._tensor(), self.node()
        if self._hooks or (tensor is not None and tensor.retains_grad):
            return True
        return node is not None and (running_pass().is_differentiating_for(node) or has_node_hooks(node))

    def expect_no_gradient(self) -> None:
        if self._hooks:
            spare_from_none(self._hooks)


class BackwardPass:
    """What our nodes have to tell each other during one of the user's backward passes."""

    def __init__(self) -> None:
        self.sharded = defaultdict[Port, list[Tensor]](list)
        """The sharded gradients that have arrived at each port, as proxies."""
        self.progress: dict[Any, Any] = {}
        """How far each segment has got."""

    @cached_property
    def _differentiated(self) -> list[Any] | None:
        return differentiated_nodes()

    def is_differentiating_for(self, node: Any) -> bool:
        return self._differentiated is None or any(node is other for other in self._differentiated)

    def end(self) -> None:
        self.sharded.clear()
        self.progress.clear()


_passes: dict[int, weakref.ref[BackwardPass]] = {}
"""No Python code runs when one goes, since a pending Ctrl-C would be lost in it."""


def running_pass() -> BackwardPass:
    """Return the record of the running backward pass, which alone keeps it alive."""
    if (task := backward_task()) not in _passes or (record := _passes[task]()) is None:
        _passes[task] = weakref.ref(record := BackwardPass(), partial(_passes.pop, task))
        after_backward(record.end)
    return record
