"""The nodes that stand for a sealed segment in the user's autograd graph.

    an output's node ──▶ the junction of each output that it was computed from ──▶ that output's node
                     └─▶ the node of each group of inputs that it was computed from ──▶ those inputs

So autograd visits just what it would visit in the plain model. The outputs' nodes only collect their gradients. A
group's node has the replicas run backward, which mostly happens once for the whole segment. A junction does so only if
the user looks at its output's gradient.

Nothing but `None` flows between these nodes. One that is given a GPU's gradient runs in that GPU's own thread, while
the user's thread waits in C++, deaf to Ctrl-C.
"""

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from graphlib import TopologicalSorter
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import saved_tensors_hooks

from .._program.tape import anchor
from .._torch.autograd import context_class
from .._torch.swapping import profiled
from .ports import Port
from .segments import Dependents, Input, Segment
from .team import Register


class Output:
    """A tensor of a sealed segment that was still alive."""

    def __init__(self, edge: Register, port: Port, is_term: bool = False) -> None:
        self.edge, self.port = edge, port
        self.is_term = is_term
        """Whether the tensor on each tape is that replica's term of it."""
        self.junction: Callable[[], Any] | None = None
        """A weak reference to that node, if other outputs were computed from this one."""


class InputGroup:
    """The inputs of a segment that the same outputs were computed from."""

    def __init__(self, inputs: list[Input]) -> None:
        self.inputs = inputs
        self.node: Callable[[], Any]

    def sources(self) -> list[tuple[Input, Tensor]]:
        """Return each input with a tensor that has its place in the user's graph, unless that has been freed."""
        saved = iter(saved_in(self.node()))
        pairs = [(it, next(saved, None) if it.source is None else it.source) for it in self.inputs]
        return [(input, source) for input, source in pairs if source is not None]


class Differentiator(Protocol):
    """What the nodes of one segment call in a backward pass."""

    def arrive(self, output: Output, gradient: Tensor | None) -> None:
        """Take an output's gradient from outside the segment."""

    def from_dependents(self, output: Output) -> Tensor | None:
        """Return an output's gradient from the other outputs, if it is observed."""

    def of_group(self, group: InputGroup) -> list[Tensor | None]:
        """Return the gradients of a group of inputs."""


Maker = Callable[[], Tensor]
"""A function that returns an output's tensor, once those that it may be a view of have their nodes."""


def attach(
    backward: Differentiator,
    segment: Segment,
    dependents: Dependents,
    outputs: Sequence[Output],
    makers: Sequence[Maker],
    view_of: Sequence[int | None],
) -> list[InputGroup]:
    """Make the nodes, and give each output's tensor its own in place. `view_of` names the output that one views."""
    by_dependents = defaultdict[int, list[Input]](list)
    for key, bits in dependents.of_inputs.items():
        by_dependents[bits].append(segment.inputs[key])
    groups, behind = [], [list[Tensor]() for _ in outputs]
    before = [{parent} - {None} for parent in view_of]
    for index, bits in enumerate(dependents.of_outputs):
        for dependent in _bits(bits):
            before[dependent].add(index)

    with torch.inference_mode(False), torch.enable_grad(), only_places_saved():
        for bits, inputs in by_dependents.items():
            groups.append(group := InputGroup(inputs))
            token = _Inputs.apply(backward, group, *[it.source for it in inputs])  # type: ignore[no-untyped-call]
            for index in _bits(bits):
                behind[index].append(token)
        order: Any = TopologicalSorter(dict(enumerate(before))).static_order() if any(before) else range(len(outputs))
        for index in order:
            output, tensor = outputs[index], makers[index]()
            if not output.port.is_view:
                name = type(output.edge.value.edge.node).__name__
                named(_Output, name).apply(backward, output, [tensor], *behind[index] or [anchor()])
            if bits := dependents.of_outputs[index]:
                token = _Junction.apply(backward, output, tensor)  # type: ignore[no-untyped-call]
                for dependent in _bits(bits):
                    behind[dependent].append(token)
    return groups


def _bits(bits: int) -> list[int]:
    found = []
    while bits:
        found.append(index := bits.bit_length() - 1)
        bits ^= 1 << index
    return found


def blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor of any size that has the memory of one element, and is no view."""
    return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)


def only_places_saved() -> saved_tensors_hooks:
    """Return a context in which a node saves nothing of a tensor but its place in the graph."""
    return saved_tensors_hooks(lambda it: partial(blank, it.shape, it.dtype, it.device), operator.call)


def saved_in(node: Any) -> Sequence[Tensor]:
    """Return what a node of ours has saved, or nothing if it is gone, or a backward pass has freed that."""
    with suppress(RuntimeError, AttributeError):
        saved: Sequence[Tensor] = node.saved_tensors
        return saved
    return ()


@lru_cache(maxsize=1024)
def named(function: type[Function], name: str) -> Any:
    """Return a subclass of an autograd function whose nodes print under this name, as the plain model's do."""
    subclass: Any = type(name.removesuffix("Backward"), (function,), {"__module__": __name__})
    context_class(subclass).__name__ = name
    return subclass


class _Output(Function):
    """An output's `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, backward: Differentiator, output: Output, tensor: list[Tensor], *tokens: Tensor) -> Tensor:
        ctx.owners, output.port.node = (backward, output), weakref.ref(ctx)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensor)
        return tensor[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        backward, output = ctx.owners
        backward.arrive(output, gradient)
        return (None,) * len(ctx.needs_input_grad)


class _Junction(Function):
    """The node between an output and those that were computed from it. It runs after them, and before the output."""

    @staticmethod
    def forward(ctx: Any, backward: Differentiator, output: Output, tensor: Tensor) -> Tensor:
        ctx.owners, output.junction, output.port.is_used = (backward, output), weakref.ref(ctx), True
        if output.port.is_view:  # One of torch's own nodes takes no weak reference.
            output.port.node = partial(_node_behind, output.junction)
        ctx.set_materialize_grads(False)
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[None, None, Tensor | None]:
        backward, output = ctx.owners
        return None, None, backward.from_dependents(output)


def _node_behind(junction: Callable[[], Any]) -> Any:
    return (node := junction()) and node.next_functions[0][0]


class _Inputs(Function):
    """The node that gives a group of inputs their gradients."""

    @staticmethod
    def forward(ctx: Any, backward: Differentiator, group: InputGroup, *sources: Tensor) -> Tensor:
        ctx.owners, group.node = (backward, group), weakref.ref(ctx)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[it for it in sources if not it.is_leaf])
        for input, source in zip(group.inputs, sources, strict=True):
            if not source.is_leaf:
                input.source = None
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        backward, group = ctx.owners
        return None, None, *backward.of_group(group)


def passing_on(token: Tensor, tensor: Tensor) -> Tensor:
    """Give a tensor without history a node that passes its gradient on to a token."""
    with profiled(False):
        _PassingOn.apply(token, [tensor])  # type: ignore[no-untyped-call]
    return tensor


class _PassingOn(Function):
    """The node of a tensor that stands for another, such as a whole copy of a sharded one."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, whole: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return whole[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None
