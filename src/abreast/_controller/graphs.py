"""Under `torch.compile`, Dynamo traces the user's code once, in the caller, and on the whole batch's shapes.

Its graph is then rehearsed under the controller, node by node. That shows which calls the replicas can make without
each other. Each run of those becomes a piece, which every replica hands to the user's backend. The other nodes, such as
BatchNorm or a mean over the rows, go on being run one by one. So rows may meet in any way.
"""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import cloudpickle
import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from .._errors import summarize
from .._integrations.transformers import OPERATORS
from .._sharding.work import WorkCounter
from .._system.interrupts import is_from_a_handler
from .._torch.autograd import without_saved_tensor_hooks
from .._torch.backends import (
    Backend,
    enters_transform,
    example_of,
    is_checkpoint,
    may_have_effects,
    users_spelling,
    uses_autograd,
)
from .._torch.tensors import version_of
from .journal import Journal
from .pieces import UsersBackend, key_of
from .proxies import HANDLES
from .rehearsal import Plan, Rehearsal, named
from .sessions import current
from .split_calls import SplitCalls
from .temporaries import Temporaries
from .whole_calls import enter_transform

_MOST_PLANS = 64
"""So many kinds of input are remembered for one graph, such as the lengths of its batches."""


def split_graph(backend: Backend, module: fx.GraphModule) -> "SplitGraph":
    """Stand in for the user's backend, given a graph that Dynamo has traced in a split call."""
    try:
        return SplitGraph(module, UsersBackend(backend, cloudpickle.dumps(backend)))
    except Exception as error:
        if is_from_a_handler(error):
            raise
        warnings.warn(
            f"The replicas run their rows without torch.compile's backend, since it cannot be pickled "
            f"({summarize(error)}). Define it at the top level of a module.",
            stacklevel=1,
        )
        return SplitGraph(module, None)


class SplitGraph:
    """A function that runs one of Dynamo's graphs in a split call."""

    def __init__(self, module: fx.GraphModule, backend: UsersBackend | None) -> None:
        # Within a piece, autograd would not see the tensors that such a node asks about.
        self._backend = None if any(map(uses_autograd, module.graph.nodes)) else backend
        inputs = list(map(example_of, module.graph.find_nodes(op="placeholder")))
        self._is_dynamic = any(isinstance(it, torch.SymInt) for it in inputs)
        self._edited = [at for at, it in enumerate(inputs) if isinstance(it, Tensor) and version_of(it)]
        graphs = [it.graph for it in module.modules() if isinstance(it, fx.GraphModule)]
        self._can_be_undone = not any(inputs[at].requires_grad for at in self._edited) and not any(
            may_have_effects(node) for graph in graphs for node in graph.nodes
        )
        self._draws = False
        self._module = _adapted(module, backend)

    def __call__(self, *args: Any) -> Any:
        controller: SplitCalls | None = current.controller
        if controller is None:
            return self._module.forward(*args)
        kinds = {"cpu", controller.team.launcher.model_device.type}
        had_grad, was_casting = torch.is_grad_enabled(), {it: torch.is_autocast_enabled(it) for it in kinds}
        try:
            with controller.paused():
                controller.configure(fully=True)
                plan = self._plan(controller, args)
            with controller.resumed():
                return plan(*args)
        except BaseException:  # A graph has no `finally`, and the call may be started again.
            torch.set_grad_enabled(had_grad)
            for kind, is_casting in was_casting.items():
                torch.set_autocast_enabled(kind, is_casting)
            raise

    def _plan(self, controller: SplitCalls, args: Sequence[Any]) -> Plan:
        """Return how to run the graph. Only the speed depends on whether that has been done before, not the result."""
        team, unfused = controller.team, self._module.forward
        is_watched = controller.is_intercepted or controller.has_dispatch_mode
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

    def _rehearse(self, controller: SplitCalls, plans: dict[Any, Plan | None], key: Any, *args: Any) -> Any:
        assert self._backend is not None
        rehearsal, has_drawn, outer = Rehearsal(self._module, controller), controller.has_drawn, controller.recording
        try:
            controller.has_drawn = False
            with controller.paused():  # The interpreter's progress bar starts a thread, which would get whole tensors.
                output = rehearsal.run(*args)
        finally:
            self._draws |= controller.has_drawn
            controller.has_drawn |= has_drawn
            controller.recording = outer
        plan, pieces = rehearsal.plan()
        if pieces:
            with controller.paused():
                controller.team.send_imports()
                for piece in pieces:
                    piece.define(controller, self._backend, self._is_dynamic)
        plans[key] = plan
        return output


def _adapted(module: fx.GraphModule, backend: UsersBackend | None) -> fx.GraphModule:
    """Return a graph that does the same through calls which the controller sees."""
    graph, children = copy.deepcopy(module.graph), dict(module.named_children())
    for node in graph.nodes:
        if is_checkpoint(node):
            body = SplitGraph(children[node.args[0].target], backend)  # type: ignore[arg-type]
            node.target = named(partial(checkpoint, body, use_reentrant=False))
            node.args, node.kwargs = node.args[1:], {}
        elif enters_transform(node):
            node.target = named(partial(enter_transform, node.target))
        elif spelling := users_spelling(node) or OPERATORS.get(str(node.target)):
            node.target = named(spelling)
    adapted = fx.GraphModule(module, graph)
    for name, child in [*adapted.named_children()]:
        if isinstance(child, fx.GraphModule):
            setattr(adapted, name, _adapted(child, backend))
    return adapted


@contextmanager
def _undone(controller: SplitCalls) -> Iterator[None]:
    """Leave no trace of the calls within this context, unless one of them raises."""
    outer = controller.journal, controller.work, controller.temporaries, controller.is_rehearsing
    journal = Journal(controller.team.launcher.model_device, saves_all=True)
    controller.journal, controller.work, controller.temporaries = journal, WorkCounter(), Temporaries()
    controller.is_rehearsing = True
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
        controller.journal, controller.work, controller.temporaries, controller.is_rehearsing = outer
