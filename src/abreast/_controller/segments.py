"""A segment is a stretch of a split call that the replicas record on their tapes, and the user's graph does not show.

It holds none of the user's code, except in `rowwise` functions. Mostly it is the whole call. It is *sealed* whenever
autograd in the caller has to know about a tensor from it, and the next one begins. Sealing gives each tensor that is
still alive a node in the user's graph, with edges to just those inputs and outputs that it was computed from.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from .._sharding.placement import Placement
from .._torch.autograd import sequence_number
from .ports import Port
from .team import Register


class Input:
    """A tensor from before a segment, to which a gradient can flow from it."""

    __slots__ = ("is_stop", "layout", "placement", "port", "register", "source")

    def __init__(
        self,
        register: Register,
        source: Tensor | None,
        placement: Placement | None,
        port: Port | None,
        layout: Hashable = None,
    ) -> None:
        self.register = register
        """The register holds a leaf of the tape if there is no placement, and else an edge."""
        self.source = source
        """What has its place in the user's graph. After sealing, only a leaf is kept."""
        self.placement, self.port = placement, port
        self.layout = layout
        """For a leaf, something that is the same only for those whose gradients are laid out alike."""
        self.is_stop = False
        """Whether the tape goes on behind it, as it does at an output of the segment that gradients were taken from."""

    @property
    def key(self) -> Hashable:
        """What a walk along the tape knows it by."""
        value = self.register.value
        if self.placement is None:
            return id(value[0])
        return value.edge and (value.edge.node, value.edge.output_nr)

    def with_source(self, source: Tensor) -> "Input":
        twin = Input(self.register, source, self.placement, self.port, self.layout)
        twin.is_stop = self.is_stop
        return twin


class Borrowed(NamedTuple):
    """A leaf of the user's that a `rowwise` function has reached."""

    tensor: Tensor
    register: Register
    """That of the tape's leaf which stands for it."""
    had_history: bool
    """Whether it was given a history that leads there, and not swapped."""


class Ticket(NamedTuple):
    """The means of getting back the tensors that one call under a checkpoint has saved."""

    stash: Register
    unpack: Callable[[Any], Any]
    packed: Any

    def redeem(self) -> Register:
        """Have the checkpoint run its function again, if it has not yet, and return the same call's new stash."""
        stash: Register = self.unpack(self.packed).stash
        return stash


@dataclass(eq=False)
class Segment:
    """What the controller gathers about a segment while it is open."""

    has_idle_replicas: bool
    inputs: dict[Hashable, Input] = field(default_factory=dict)
    storages: set[int] = field(default_factory=set)
    """The ids of the storages of the ordinary inputs."""
    constants: set[int] = field(default_factory=set)
    """The ids of the storages of the weights that it has read and that get no gradient."""
    held_bytes: int = 0
    """The size of the replicated inputs that are no weights. Each needs a gradient of its own."""
    tickets: list[Ticket] = field(default_factory=list)
    sparse: set[int] = field(default_factory=set)
    """The ids of the weights that promise sparse gradients."""
    borrowed: list[Borrowed] = field(default_factory=list)
    has_users_code: bool = False
    is_of_gradients: bool = False
    """Whether the tape holds a backward pass with `create_graph`, and so leads through an earlier segment's."""

    def add(self, input: Input) -> None:
        self.inputs.setdefault(input.key, input)
        if input.port is not None:
            input.port.is_used = True

    @property
    def is_uniform(self) -> bool:
        return not (self.has_idle_replicas or self.has_users_code)


class Dependents(NamedTuple):
    """The outputs that were computed from each input and output of a segment, as sets of bits."""

    of_inputs: dict[Hashable, int]
    of_outputs: list[int]


def trace(segment: Segment, roots: Sequence[GradientEdge | None], are_views: Sequence[bool]) -> Dependents:
    """Walk the caller's tape from a segment's outputs. A path ends at the next output, unless that is a view."""
    inputs, of_inputs, of_outputs = segment.inputs, defaultdict[Hashable, int](int), [0] * len(roots)
    # A leaf takes no harm from an edge by which no gradient comes. So only the paths between outputs matter then.
    are_leaves = not segment.has_users_code and all(
        it.source is not None and it.source.is_leaf for it in inputs.values()
    )
    if are_leaves and len(roots) == 1:
        return Dependents(dict.fromkeys(inputs, 1), of_outputs)
    are_leaves = are_leaves and not segment.is_of_gradients
    earliest = min([sequence_number(it.node) for it in roots if it is not None], default=0) if are_leaves else 0
    flows = defaultdict[Any, int](int)
    for index, (root, is_view) in enumerate(zip(roots, are_views, strict=True)):
        if root is not None and not is_view:
            flows[root.node] |= 1 << index

    nodes: dict[Any, Any] = {}
    waiting = dict.fromkeys(flows, 0)  # For each node, the edges to it that have not been followed.
    unvisited, everything = list(flows), sum(flows.values())
    while unvisited:
        node = unvisited.pop()
        nodes[node] = edges = () if earliest and sequence_number(node) < earliest else node.next_functions
        for edge in edges:
            if edge in inputs:
                of_inputs[edge] = everything
            elif (child := edge[0]) in waiting:
                waiting[child] += 1
            elif child is not None:
                waiting[child] = 1
                unvisited.append(child)
        if not edges and (leaf := getattr(node, "variable", None)) is not None:
            if id(leaf) in inputs:
                of_inputs[id(leaf)] = everything
            elif isinstance(leaf, nn.Parameter):
                raise RuntimeError(
                    "A rowwise function has used a parameter that pickling it does not reach, such as a global of an "
                    "imported module. Pass the parameter as an argument, or keep it on the module."
                )

    if len(roots) > 1:
        of_inputs.clear()
        outputs = {(root.node, root.output_nr): index for index, root in enumerate(roots) if root is not None}
        ready = [node for node in flows if not waiting[node]]
        while ready:
            flow = flows[node := ready.pop()]
            if not nodes[node] and id(leaf := getattr(node, "variable", None)) in inputs:
                of_inputs[id(leaf)] |= flow
            for edge in nodes[node]:
                if edge in inputs:
                    of_inputs[edge] |= flow
                elif (child := edge[0]) is not None:
                    if (output := outputs.get(edge)) is not None:
                        of_outputs[output] |= flow
                    if output is None or are_views[output]:
                        flows[child] |= flow
                    waiting[child] -= 1
                    if not waiting[child]:
                        ready.append(child)

    # A checkpoint in the user's code hides its weights. And where the caller has no rows, its gradients' graph lacks
    # what the others' have saved.
    if are_leaves or segment.has_users_code or (segment.is_of_gradients and segment.has_idle_replicas):
        return Dependents(dict.fromkeys(inputs, everything), of_outputs)
    return Dependents({key: of_inputs[key] for key in inputs if of_inputs.get(key)}, of_outputs)
