"""Under `torch.compile`, Dynamo traces the user's code once, in the caller, and on the whole batch's shapes.

Its graph is then rehearsed under the controller, node by node. That shows which calls the replicas can make without
each other. Each run of those becomes a piece, which every replica hands to the user's backend. The other nodes, such as
BatchNorm or a mean over the rows, go on being run one by one. So rows may meet in any way.
"""

import copy
import operator
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import cloudpickle
import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from .._errors import summarize
from .._sharding.calls import tensors_in
from .._sharding.work import WorkCounter
from .._torch.backends import Backend, example_of, is_checkpoint, is_size, may_have_effects
from .._torch.private import version_of, without_saved_tensor_hooks
from .journal import Journal
from .pieces import Draft, Piece, UsersBackend, key_of
from .proxies import HANDLES
from .tensors import Recording, current

if TYPE_CHECKING:
    from .controller import Controller

_MOST_PLANS = 64
"""So many kinds of input are remembered for one graph, such as the lengths of its batches."""

Plan = Callable[..., Any]


def split_graph(backend: Backend, module: fx.GraphModule) -> "SplitGraph":
    """Stand in for the user's backend, given a graph that Dynamo has traced in a split call."""
    try:
        return SplitGraph(module, UsersBackend(backend, cloudpickle.dumps(backend)))
    except Exception as error:
        warnings.warn(
            f"The replicas run their rows without torch.compile's backend, since it cannot be pickled "
            f"({summarize(error)}). Define it at the top level of a module.",
            stacklevel=1,
        )
        return SplitGraph(module, None)


class SplitGraph:
    """A function that runs one of Dynamo's graphs in a split call."""

    def __init__(self, module: fx.GraphModule, backend: UsersBackend | None) -> None:
        self._backend = backend
        inputs = list(map(example_of, module.graph.find_nodes(op="placeholder")))
        self._is_dynamic = any(isinstance(it, torch.SymInt) for it in inputs)
        self._edited = [at for at, it in enumerate(inputs) if isinstance(it, Tensor) and version_of(it)]
        graphs = [it.graph for it in module.modules() if isinstance(it, fx.GraphModule)]
        self._can_be_undone = not any(inputs[at].requires_grad for at in self._edited) and not any(
            may_have_effects(node) for graph in graphs for node in graph.nodes
        )
        self._draws = False
        if any(map(is_checkpoint, module.graph.nodes)):
            graph = copy.deepcopy(module.graph)
            for node in filter(is_checkpoint, graph.nodes):
                body = SplitGraph(getattr(module, node.args[0].target), backend)
                node.target, node.args, node.kwargs = _checkpointed(body), node.args[1:], {}
            module = fx.GraphModule(module, graph)
        self._module = module

    def __call__(self, *args: Any) -> Any:
        controller: Controller | None = current.controller
        if controller is None:
            return self._module.forward(*args)
        with controller.paused():
            controller.configure(fully=True)
            plan = self._plan(controller, args)
        with controller.resumed():
            return plan(*args)

    def _plan(self, controller: "Controller", args: Sequence[Any]) -> Plan:
        """Return how to run the graph. Only the speed depends on whether that has been done before, not the result."""
        team, unfused = controller.team, self._module.forward
        is_watched = controller.is_intercepted or controller.has_dispatch_mode or controller.recording is not None
        can_be_undone = self._can_be_undone and not any(id(args[at]) in HANDLES for at in self._edited)
        if self._backend is None or is_watched or (controller.saving is not None and not can_be_undone):
            return unfused
        assert team.configuration is not None
        plans: OrderedDict[Any, Plan | None] = team.routes.setdefault(self, OrderedDict())
        key = controller.division.digest, team.configuration.settings, *key_of(controller, args)
        is_new = key not in plans
        plan = plans.setdefault(key, None)
        plans.move_to_end(key)
        if len(plans) > _MOST_PLANS:
            plans.popitem(last=False)
        if plan is not None:
            return plan
        # Sizes that come only once are not worth a rehearsal, unless dropout or a checkpoint needs all runs alike.
        if is_new and len(plans) > 1 and not self._draws and controller.saving is None:
            return unfused
        if not can_be_undone:
            return partial(self._rehearse, controller, plans, key)
        with _undone(controller), controller.resumed():
            self._rehearse(controller, plans, key, *args)
        return plans.get(key) or unfused

    def _rehearse(self, controller: "Controller", plans: dict[Any, Plan | None], key: Any, *args: Any) -> Any:
        assert self._backend is not None
        rehearsal, has_drawn = _Rehearsal(self._module, controller), controller.has_drawn
        try:
            controller.has_drawn = False
            output = rehearsal.run(*args)
        finally:
            self._draws |= controller.has_drawn
            controller.has_drawn |= has_drawn
            controller.recording = None
        plan, pieces = rehearsal.plan()
        if pieces:
            with controller.paused():
                controller.team.send_imports()
                for piece in pieces:
                    piece.define(controller, self._backend, self._is_dynamic)
        plans[key] = plan
        return output


def _checkpointed(body: SplitGraph) -> Callable[..., Any]:
    def checkpointed(*args: Any) -> Any:
        return checkpoint(body, *args, use_reentrant=False)

    return checkpointed


@contextmanager
def _undone(controller: "Controller") -> Iterator[None]:
    """Leave no trace of the calls within this context, unless one of them raises."""
    outer = controller.journal, controller.work, controller.temporaries
    journal = Journal((), (), controller.team.launcher.model_device, saves_all=True)
    controller.journal, controller.work, controller.temporaries = journal, WorkCounter(), weakref.WeakSet()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()), without_saved_tensor_hooks():
            yield
        for storage in journal.edited:
            controller.inputs.before_edit(storage)
        journal.undo()
    except BaseException:
        if outer[0] is not None and journal.edited:
            outer[0].note_irreversible()
        raise
    finally:
        controller.journal, controller.work, controller.temporaries = outer


class _Rehearsal(fx.Interpreter):
    """This runs a graph node by node, and sorts the nodes into pieces."""

    def __init__(self, module: fx.GraphModule, controller: "Controller") -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._module, self._controller = module, controller
        self._steps: list[fx.Node | Draft] = []
        self._draft = Draft()
        self._sizes: dict[fx.Node, Any] = {}
        """The values of the nodes that are the same whenever the graph's inputs have the same key."""

    def run_node(self, n: fx.Node) -> Any:
        controller, draft = self._controller, self._draft
        values = {it: self.env[it] for it in n.all_input_nodes if it not in self._sizes}
        with controller.paused():
            inputs = {node: (it, key_of(controller, [it])) for node, it in values.items()}
        handles = [HANDLES.get(id(it)) for it in values.values()]
        controller.recording = recording = Recording()
        value = super().run_node(n)
        controller.recording = None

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

    def plan(self) -> tuple[Plan, list[Piece]]:
        """Return a function that does what the graph does, and the pieces that it calls."""
        graph, pieces, drafts = fx.Graph(), [], [it for it in self._steps if isinstance(it, Draft) and it.calls]
        copies: dict[fx.Node, Any] = dict(self._sizes)
        for step in self._steps:
            nodes = [*step.nodes] if isinstance(step, Draft) else [step]
            # One call has nothing to be fused with.
            is_worth_it = isinstance(step, Draft) and (len(step.calls) > 1 or drafts == [step])
            if is_worth_it and (piece := Piece(step, self._module, self._sizes)).computes:  # type: ignore[arg-type]
                pieces.append(piece)
                results = graph.call_function(_run_piece(piece), tuple(copies[it] for it in piece.inputs))
                copies |= {
                    it: graph.call_function(operator.getitem, (results, at)) for at, it in enumerate(piece.outputs)
                }
                continue
            for node in nodes:
                copies.setdefault(node, graph.node_copy(node, copies.__getitem__))
        return fx.GraphModule(self._module, graph).forward if pieces else self._module.forward, pieces


def _run_piece(piece: Piece) -> Callable[..., Any]:
    """A graph can only call what has a name."""

    def run_piece(*values: Any) -> Any:
        return piece(*values)

    return run_piece
