"""This module gives a split call's outputs their places in the user's autograd graph.

Each output has a node of its own, with an edge to every other output that it was computed from, and one to the node
that stands for the replicas. Normally these nodes only collect their gradients, for one backward pass in the replicas.

An output that others depend on is *observed* if it has a hook, retains its gradient, or is differentiated for. Only
then are the replicas asked for its total gradient first. What the user's hooks make of that total replaces the
gradient at that place in the replicas' later passes.
"""

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .._torch.hooks import spare_from_none
from .._torch.private import differentiated_nodes, gradient_hooks, leave_out_of_pickles


@dataclass
class OutputGradients:
    """This is what one of the user's backward passes has brought to one call's outputs so far, by their indices."""

    direct: dict[int, Tensor] = field(default_factory=dict)
    """The gradients from outside the model."""
    totals: dict[int, Tensor | None] = field(default_factory=dict)
    """For the observed outputs, the total gradients as the user's hooks have left them."""
    indirect: dict[int, Tensor] = field(default_factory=dict)
    """For the outputs that are differentiated for, the gradients from within the model."""
    downstream_of: set[int] = field(default_factory=set)
    """The outputs to which a gradient flows from another."""
    outputs: list["Output"] = field(default_factory=list)
    """Those whose nodes have run."""
    streams: set[torch.Stream] = field(default_factory=set)
    """Those on which a GPU has computed the gradients."""

    @cached_property
    def _differentiated(self) -> Sequence[Any] | None:
        return differentiated_nodes()

    def is_differentiated_for(self, node: Any) -> bool:
        return self._differentiated is None or any(node is other for other in self._differentiated)

    def note_stream(self, gradient: Tensor) -> None:
        if not gradient.is_cpu:
            self.streams.add(torch.accelerator.current_stream(gradient.device))


class Source(Protocol):
    """A source is the call that an output comes from."""

    def arrived(self) -> OutputGradients:
        """Return the gradients that the running backward pass has brought so far."""

    def gradient_at(self, output: "Output", before_hooks: bool) -> Tensor | None:
        """Return an output's total gradient so far, before or after the hooks that `forward` has put on it."""


class Output:
    """This is what the backward pass needs of an output. It keeps neither the tensor nor its node alive."""

    def __init__(self, source: Source, index: int, tensor: Tensor, parents: Sequence["Output"]) -> None:
        self.source, self.index, self.parents = source, index, parents
        self.zeros = partial(_zeros, tensor.shape, tensor.dtype, tensor.device)
        self._tensor = weakref.ref(tensor)
        self._node: Callable[[], Any] = lambda: None
        self._hooks: dict[int, Any] = {}
        self._own_hooks = 0
        self._is_hooked_inside = False

    def attach(self, tokens: Sequence[Tensor], is_depended_on: bool, is_hooked_inside: bool) -> Tensor | None:
        """Give the tensor its `grad_fn`, in place, with edges to `tokens`. Return a token for its dependents."""
        tensor = self._tensor()
        assert tensor is not None
        # With these, the node saves nothing of its output but its place in the graph. See `stand_in`.
        with saved_tensors_hooks(partial(_instead, self.zeros), operator.call):
            _OutputNode.apply(self, [tensor], *tokens)  # type: ignore[no-untyped-call]
        self._node, self._is_hooked_inside = weakref.ref(tensor.grad_fn), is_hooked_inside
        # The table of hooks outlives the tensor, and ours must come first in it.
        handle = tensor.register_hook(leave_out_of_pickles(partial(_complete, weakref.ref(self))))
        self._hooks, self._own_hooks = gradient_hooks(tensor), int(is_depended_on or is_hooked_inside)
        if not self._own_hooks:
            handle.remove()
        return _Junction.apply(self, tensor) if is_depended_on else None  # type: ignore[no-untyped-call]

    def is_observed(self, arrived: OutputGradients) -> bool:
        tensor = self._tensor()
        is_retained = tensor is not None and tensor.retains_grad
        return is_retained or len(self._hooks) > self._own_hooks or arrived.is_differentiated_for(self._node())

    def expect_no_gradient(self) -> None:
        spare_from_none(self._hooks)

    def with_ancestors(self, met: set["Output"]) -> Iterator["Output"]:
        """Yield this output and those that it depends on, except those in `met`, to which they are added."""
        unvisited = [self]
        while unvisited:
            if (output := unvisited.pop()) not in met:
                met.add(output)
                unvisited += output.parents
                yield output

    def stand_in(self) -> Tensor | None:
        """Return zeros that have the output's place in the graph, even if the tensor has been dropped or edited."""
        with suppress(RuntimeError, AttributeError):  # An earlier backward pass has freed the node.
            zeros: Tensor = self._node().saved_tensors[0]
            return zeros
        return None

    def from_dependents(self) -> Tensor | None:
        """Return what autograd is to add to the gradient from outside the model, now that all dependents have run."""
        arrived, gradient = self.source.arrived(), None
        if self.index in arrived.downstream_of:
            if arrived.is_differentiated_for(self._node()):  # Autograd may take its result before it calls any hook.
                if (gradient := self.source.gradient_at(self, before_hooks=True)) is not None:
                    arrived.indirect[self.index] = gradient
            elif self.is_observed(arrived):
                gradient = self.zeros()  # Enough to have `complete` called.
        if gradient is None:
            self.expect_no_gradient()
        return gradient

    def complete(self, gradient: Tensor | None) -> Tensor | None:
        """If the output is observed, return its total gradient. This is its first hook."""
        arrived = self.source.arrived()
        has_more = self._is_hooked_inside or self.index in arrived.downstream_of
        if gradient is None or not has_more or not self.is_observed(arrived):
            return None
        indirect = arrived.indirect.get(self.index)
        arrived.note_stream(gradient)
        arrived.direct[self.index] = gradient if indirect is None else gradient - indirect
        if indirect is None or self._is_hooked_inside:
            gradient = self.source.gradient_at(self, before_hooks=False)
        arrived.totals[self.index] = None
        return gradient

    def backward(self, gradient: Tensor | None) -> None:
        arrived = self.source.arrived()
        arrived.outputs.append(self)
        if gradient is not None:
            arrived.note_stream(gradient)
            (arrived.totals if self.index in arrived.totals else arrived.direct)[self.index] = gradient
        if gradient is not None or self.index in arrived.downstream_of:
            arrived.downstream_of.update(parent.index for parent in self.parents)


def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def _instead(replacement: Any, _: Tensor) -> Any:
    return replacement


def _complete(reference: "weakref.ref[Output]", gradient: Tensor | None) -> Tensor | None:
    output = reference()
    return None if output is None else output.complete(gradient)


class _OutputNode(torch.autograd.Function):
    """This is an output's `grad_fn`. It is attached once the call can no longer fail, or have to be done again whole.

    It passes no gradient to the replicas' node. One that is given a GPU's gradient runs in that GPU's own thread, while
    the user's thread waits in C++, deaf to Ctrl-C.
    """

    @staticmethod
    def forward(ctx: Any, output: Output, tensor: list[Tensor], *tokens: Tensor) -> Tensor:
        ctx.output = output
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensor)
        return tensor[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.output.backward(gradient)
        return (None,) * len(ctx.needs_input_grad)


class _Junction(torch.autograd.Function):
    """This node lies between an output and those that depend on it, so it runs after them and before the output."""

    @staticmethod
    def forward(ctx: Any, output: Output, tensor: Tensor) -> Tensor:
        ctx.output = output
        ctx.set_materialize_grads(False)
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[None, Tensor | None]:
        return None, ctx.output.from_dependents()
