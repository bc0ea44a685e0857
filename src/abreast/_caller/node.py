"""The one autograd node that stands for all replicas in the user's graph."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from .._errors import CannotSplit
from .._hooks import spare_hooks_from_none
from .._private_torch import backward_keeps_graph, is_vmapped, versions
from .ensemble import Ensemble, Graph


class Call:
    """A pass that the replicas have run, until the user's backward pass has no more use for it."""

    def __init__(
        self,
        ensemble: Ensemble,
        turn: Callable[[], AbstractContextManager[object]],
        graph: Graph,
        inputs: list[Tensor],
        is_entangled: bool = False,
    ) -> None:
        self._ensemble = ensemble
        self._turn = turn
        self._graph: Graph | None = graph
        self._inputs = inputs
        self._weights = sum(graph.tape.trainable)
        self._versions = versions(inputs[self._weights :])
        # In the replicas, a gradient's graph runs through the graph that it was taken from. To autograd they are
        # two nodes, and either may run first, so neither may free anything before both are dropped.
        self._is_entangled = is_entangled

    def attach(self, outputs: Sequence[Any]) -> list[Any]:
        """The pass's outputs, with a `grad_fn` on those that require grad."""
        assert self._graph is not None
        outputs, indices = list(outputs), list(self._graph.output_seams)
        if indices:
            with torch.enable_grad():  # `forward` may have turned it on for itself.
                attached = _Replicas.apply(self, [outputs[index] for index in indices], *self._inputs)  # type: ignore[no-untyped-call]
            for index, output in zip(indices, attached, strict=True):
                outputs[index] = output
        return outputs

    def backward(self, seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        if any(seed is not None and is_vmapped(seed) for seed in seeds):
            raise RuntimeError(
                "A vectorized backward pass cannot go through a split call. Leave out vectorize=True or "
                "is_grads_batched=True, or use torch.func.jacrev, under which the model runs whole."
            )
        create_graph = torch.is_grad_enabled()
        with self._turn():
            graph, inputs = self._graph, self._inputs
            if graph is None:
                raise RuntimeError(
                    "Trying to backward through the graph a second time, but the replicas have freed it. "
                    "Pass retain_graph=True to the first backward pass."
                )
            if create_graph and versions(inputs[self._weights :]) != self._versions:
                raise RuntimeError(
                    "An argument of the model has been modified by an inplace operation since the forward pass, "
                    "so gradients with create_graph=True cannot be traced back to it. Edit a clone instead."
                )
            self._is_entangled |= create_graph
            keep_graph = self._is_entangled or backward_keeps_graph()
            if not keep_graph:
                self._graph, self._inputs = None, []
            try:
                gradients = self._ensemble.backward(graph, seeds, keep_graph, create_graph)
            except CannotSplit as obstacle:
                raise RuntimeError(
                    f"The backward pass of a split call could not be finished: {obstacle} "
                    "No gradient of the model was changed. abreast.release(model) lets it run whole."
                ) from None
            self._ensemble.original.write(gradients.writes)
            self._ensemble.queue(gradients.writes)

        for tensor, gradient in zip(inputs, gradients.values, strict=True):
            if gradient is None:
                spare_hooks_from_none(tensor)
        if gradients.graph is None:
            return gradients.values
        inputs = [*inputs, *(seed for seed in seeds if seed is not None and seed.requires_grad)]
        return Call(self._ensemble, self._turn, gradients.graph, inputs, is_entangled=True).attach(gradients.values)


class _Replicas(torch.autograd.Function):
    """Its outputs exist before it does: by then the call can no longer fail, or have to be done again whole."""

    @staticmethod
    def forward(ctx: Any, call: Call, outputs: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.call.backward(seeds)
