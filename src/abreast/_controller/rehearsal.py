"""A rehearsal runs a compiled graph node by node, to see which calls the replicas can make without each other."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from .._sharding.calls import tensors_in
from .._torch.backends import is_size, may_require_grad
from .pieces import Draft, Piece, key_of
from .proxies import HANDLES
from .routes import Recording
from .split_calls import SplitCalls

_FEWEST_CALLS = 3
"""A shorter piece has next to nothing to fuse, and takes longer to start than its calls do."""

Plan = Callable[..., Any]
"""A function that does what a graph does, for inputs with one key."""


class Rehearsal(fx.Interpreter):
    """An interpreter that sorts a graph's nodes into pieces as it runs them. The controller must be paused."""

    def __init__(self, module: fx.GraphModule, controller: SplitCalls) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._module, self._controller = module, controller
        self._steps: list[fx.Node | Draft] = []
        self._draft = Draft()
        self._sizes: dict[fx.Node, Any] = {}
        """The values of the nodes that are the same whenever the graph's inputs have the same key."""
        self._editing: set[fx.Node] = set()

    def run_node(self, n: fx.Node) -> Any:
        controller, draft = self._controller, self._draft
        values = {it: self.env[it] for it in n.all_input_nodes if it not in self._sizes}
        inputs = {node: (it, key_of(controller, [it])) for node, it in values.items()}
        handles = [HANDLES.get(id(it)) for it in values.values()]
        controller.recording = recording = Recording()
        with controller.resumed():
            value = super().run_node(n)
        controller.recording = None

        if recording.has_edits:
            self._editing.add(n)
        if is_size(n):
            self._sizes[n] = value
            if n.op != "placeholder":
                return value
        has_changed = handles != [HANDLES.get(id(it)) for it in values.values()]
        if (
            recording.are_local
            and not has_changed
            and n.op != "output"
            and draft.add(n, inputs, recording.calls, value)
        ):
            return value
        # A node that neither needs the piece nor changes anything can go before it, and need not end it.
        is_pure = n.op in ("placeholder", "get_attr") or (tensors_in(value) and not recording.has_edits)
        if has_changed or not is_pure or n.op == "output" or any(it in draft.nodes for it in values):
            self._steps.append(draft)
            self._draft = Draft()
        self._steps.append(n)
        return value

    def _differentiated(self) -> set[fx.Node]:
        """Return the nodes from which a gradient may come back through the graph's outputs, or through an edit."""
        passing, reached = set[fx.Node](), set[fx.Node]()
        for node in reversed(self._module.graph.nodes):
            if not passing.isdisjoint(node.users):
                reached.add(node)
            if node.op == "output" or node in self._editing or (node in reached and may_require_grad(node)):
                passing.add(node)
        return reached

    def plan(self) -> tuple[Plan, list[Piece]]:
        """Return a function that does what the graph does, and the pieces that it calls."""
        graph, pieces, drafts = fx.Graph(), [], [it for it in self._steps if isinstance(it, Draft)]
        longest = max(reversed(drafts), key=lambda it: len(it.calls))
        copies: dict[fx.Node, Any] = dict(self._sizes)
        differentiated = self._differentiated()
        for step in self._steps:
            nodes = [*step.nodes] if isinstance(step, Draft) else [step]
            if (
                isinstance(step, Draft)
                and (len(step.calls) >= _FEWEST_CALLS or step is longest)
                and (piece := Piece(step, self._module, self._sizes, differentiated)).computes
            ):
                pieces.append(piece)
                results = graph.call_function(named(piece), tuple(copies[it] for it in piece.inputs))
                copies |= {
                    it: graph.call_function(operator.getitem, (results, at)) for at, it in enumerate(piece.outputs)
                }
                continue
            for node in nodes:
                copies.setdefault(node, graph.node_copy(node, copies.__getitem__))
        return fx.GraphModule(self._module, graph).forward if pieces else self._module.forward, pieces


def named(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph can only call what has a name."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return call
