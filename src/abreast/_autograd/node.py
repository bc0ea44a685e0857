"""One autograd node stands for all replicas in the user's graph. `outputs.py` has the nodes that lead to it."""

import logging
import os
import weakref
from collections.abc import Sequence
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor

from .._errors import CannotSplit, WorkerError
from .._replica_group.graph import Differentiation, Graph, OutputEdges
from .._replica_group.group import ReplicaGroup
from .._replica_group.lock import CallLock
from .._sharding.provenance import uses_foreign_gradient
from .._system.interrupts import run_interruptibly
from .._torch.hooks import spare_hooks_from_none
from .._torch.phases import phase
from .._torch.private import (
    after_backward,
    backward_keeps_graph,
    backward_task,
    is_differentiating_for_any,
    is_vmapped,
    versions,
)
from .outputs import Output, OutputGradients

_log = logging.getLogger("abreast")


class SplitCall:
    """This holds a pass that the replicas have run, until the user's backward pass has no more use for it."""

    def __init__(
        self,
        group: ReplicaGroup,
        lock: CallLock,
        graph: Graph,
        inputs: list[Tensor],
        earlier: Sequence[tuple[Output, Tensor] | None] = (),
    ) -> None:
        """For a graph of gradients, `earlier` has the outputs of the passes that it was taken from, with stand-ins."""
        self._lock = lock
        self._pass: tuple[ReplicaGroup, Graph, list[Tensor]] | None = group, graph, inputs
        self._earlier = earlier
        self._weights = sum(graph.trainable)
        self._versions = versions(inputs[self._weights :])
        # In the replicas, a gradient's graph runs through the graph that it was taken from. To autograd they are
        # two nodes, and either may run first, so neither may free anything before both are dropped.
        self._is_entangled = bool(earlier)
        self._arrived = weakref.WeakValueDictionary[int, OutputGradients]()

    def attach(self, tensors: list[Tensor], edges: OutputEdges | None = None) -> None:
        """Give a `grad_fn`, in place, to the new tensors that the graph's outputs stand for."""
        assert self._pass is not None
        if not tensors:
            return
        parents, retained, hooked = edges or OutputEdges({}, (), ())
        depended_on, outputs, tokens = set[int]().union(*parents.values()), dict[int, Output](), dict[int, Any]()
        order = TopologicalSorter({index: parents.get(index, ()) for index in range(len(tensors))}).static_order()
        with torch.enable_grad():  # `forward` may have turned it on for itself.
            stand_ins = [it and it[1] for it in self._earlier]
            # `forward` may have made a leaf of its own, which the outputs lead to.
            has_leaf = any(x.requires_grad for x in self._pass[2])
            anchor = None if has_leaf else torch.empty(0, device="cpu", requires_grad=True)
            token = _Replicas.apply(self, anchor, *self._pass[2], *stand_ins)  # type: ignore[no-untyped-call]
            for index in order if parents else range(len(tensors)):
                outputs[index] = Output(self, index, tensors[index], [outputs[it] for it in parents.get(index, ())])
                behind = [tokens[it] for it in parents.get(index, ())] or [token]
                tokens[index] = outputs[index].attach(behind, index in depended_on, index in hooked)
        for index in retained:
            tensors[index].retain_grad()

    def arrived(self) -> OutputGradients:
        """Return the gradients that the running backward pass has brought so far. It alone keeps them alive."""
        if (arrived := self._arrived.get(task := backward_task())) is None:
            arrived = self._arrived[task] = OutputGradients()
            after_backward(partial(_drop, arrived))
        return arrived

    def gradient_at(self, output: Output, before_hooks: bool) -> Tensor | None:
        """Have the replicas run backward as far as `output`, which changes nothing."""
        (total,) = run_interruptibly(self._run, self.arrived(), output, before_hooks)
        return total

    def backward(self) -> list[Tensor | None]:
        """Return the gradients of the inputs, and then those that are to pass through the earlier outputs."""
        gradients: list[Tensor | None] = run_interruptibly(self._run, self.arrived(), None)
        for earlier, gradient in zip(self._earlier[::-1], gradients[::-1], strict=False):
            if earlier is not None and gradient is None:
                earlier[0].expect_no_gradient()
        return gradients

    def _run(self, arrived: OutputGradients, wanted: Output | None, before_hooks: bool = False) -> list[Tensor | None]:
        totals = {index: total for index, total in arrived.totals.items() if total is not None}
        given = [*arrived.direct.items(), *totals.items()]
        self._prepare(arrived, [gradient for _, gradient in given])
        create_graph = torch.is_grad_enabled()
        with self._lock.held(), phase("backward"):
            group, graph, inputs = self._require_pass(create_graph)
            self._is_entangled |= create_graph
            keep_graph = self._is_entangled or wanted is not None or backward_keeps_graph()
            if not keep_graph:
                self._pass = None
            stops = tuple(at for at, it in enumerate(self._earlier) if it is not None and it[0].is_observed(arrived))
            index = None if wanted is None else wanted.index
            with_weights = wanted is None and (bool(stops) or is_differentiating_for_any(inputs[: self._weights]))
            part_of = backward_task() if self._is_entangled else None
            task = Differentiation(
                given, len(arrived.direct), index, before_hooks, stops, part_of, keep_graph, create_graph, with_weights
            )
            _log.debug("backward pass from %d outputs, for %s", len(given), "one output" if wanted else "all inputs")
            try:
                gradients = group.backward(graph, task) if given else None
                nothing: list[Tensor | None] = [None] * (1 if wanted else len(inputs) + len(self._earlier))
                values = gradients.values if gradients else nothing
                pairs = [] if wanted else list(zip(inputs, values, strict=False))
                if any(gradient is not None and not x.requires_grad for x, gradient in pairs[self._weights :]):
                    raise uses_foreign_gradient()
            except CannotSplit as obstacle:
                raise RuntimeError(
                    f"The backward pass of a split call could not be finished: {obstacle} "
                    "No gradient of the model was changed. abreast.release(model) lets it run whole."
                ) from None
            if gradients and not wanted:
                group.commit(gradients.writes, gradients.stored)

        for tensor, gradient in pairs:
            if gradient is None:
                spare_hooks_from_none(tensor)
        if gradients and gradients.graph is not None:
            inputs = [*inputs, *(gradient for _, gradient in given if gradient.requires_grad)]
            earlier = [*self._earlier, *_stand_ins([*arrived.outputs, *filter(None, [wanted])], len(graph.outputs))]
            outputs: list[Any] = [values[output.leaves[0] or 0] for output in gradients.graph.outputs]
            SplitCall(group, self._lock, gradients.graph, inputs, earlier).attach(outputs)
        return values

    def _prepare(self, arrived: OutputGradients, gradients: Sequence[Tensor]) -> None:
        if any(map(is_vmapped, gradients)):
            raise RuntimeError(
                "A vectorized backward pass cannot go through a split call. Leave out vectorize=True or "
                "is_grads_batched=True, or use torch.func.jacrev, under which the model runs whole."
            )
        if os.getpid() != self._lock.pid:
            raise WorkerError(
                "The workers that ran this forward pass belong to the parent of this forked process. "
                "Run the forward pass again."
            )
        for stream in arrived.streams:
            torch.accelerator.current_stream(stream.device).wait_stream(stream)

    def _require_pass(self, create_graph: bool) -> tuple[ReplicaGroup, Graph, list[Tensor]]:
        if self._pass is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, but the replicas have freed it. "
                "Pass retain_graph=True to the first backward pass."
            )
        if create_graph and versions(self._pass[2][self._weights :]) != self._versions:
            raise RuntimeError(
                "An argument of the model has been modified by an inplace operation since the forward pass, "
                "so gradients with create_graph=True cannot be traced back to it. Edit a clone instead."
            )
        return self._pass


def _drop(arrived: OutputGradients) -> None:
    arrived.direct.clear()
    arrived.totals.clear()
    arrived.indirect.clear()


def _stand_ins(reached: Sequence[Output], count: int) -> list[tuple[Output, Tensor] | None]:
    """Return, by index, those of a call's outputs that a graph of its gradients may run through."""
    found: list[tuple[Output, Tensor] | None] = [None] * count
    met = set[Output]()
    for output in (ancestor for it in reached for ancestor in it.with_ancestors(met)):
        if (stand_in := output.stand_in()) is not None:
            found[output.index] = output, stand_in
    return found


class _Replicas(torch.autograd.Function):
    """This node runs the replicas backward. The outputs' nodes hang on its empty result, so it runs after them."""

    @staticmethod
    def forward(ctx: Any, call: SplitCall, *inputs: Tensor | None) -> Tensor:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.call.backward()
