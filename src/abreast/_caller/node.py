"""The one autograd node that stands for all replicas in the user's graph."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._errors import CannotSplit, WorkerError
from .._hooks import spare_hooks_from_none
from .._interrupts import tidily
from .._phases import phase
from .._private_torch import backward_keeps_graph, is_vmapped, versions
from .._sharding.provenance import uses_foreign_gradient
from .ensemble import Ensemble, Graph


class Turn:
    """Calling it gives the right to use the replicas, which serve one pass at a time."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self.was_cut_short = False
        """Whether an interrupt has left the records of the model, and of what the replicas know, in doubt."""

    def __call__(self) -> "threading.RLock":
        if os.getpid() != self.pid:  # The lock may have been held at the fork.
            raise CannotSplit(
                "it was called in a forked child of the process that owns its workers",
                "Call abreast.release(model) in the child, and parallelize it again if you wish.",
            )
        return self.lock

    @contextmanager
    def bookkeeping(self) -> Iterator[None]:
        in_doubt, self.was_cut_short = self.was_cut_short, True
        yield
        self.was_cut_short = in_doubt


class Call:
    """A pass that the replicas have run, until the user's backward pass has no more use for it."""

    def __init__(
        self, ensemble: Ensemble, turn: Turn, graph: Graph, inputs: list[Tensor], is_entangled: bool = False
    ) -> None:
        self._turn = turn
        self._pass: tuple[Ensemble, Graph, list[Tensor]] | None = ensemble, graph, inputs
        self._weights = sum(graph.trainable)
        self._versions = versions(inputs[self._weights :])
        # In the replicas, a gradient's graph runs through the graph that it was taken from. To autograd they are
        # two nodes, and either may run first, so neither may free anything before both are dropped.
        self._is_entangled = is_entangled

    def attach(self, outputs: list[Tensor]) -> None:
        """Give a `grad_fn`, in place, to the new tensors that the graph's joints stand for."""
        assert self._pass is not None
        with torch.enable_grad():  # `forward` may have turned it on for itself.
            if outputs and _are_on_cpu(outputs):
                _Replicas.apply(self, outputs, None, *self._pass[2])  # type: ignore[no-untyped-call]
            elif outputs:
                handover: list[Any] = []
                (token,) = _Replicas.apply(self, [torch.empty(0)], handover, *self._pass[2])  # type: ignore[no-untyped-call]
                _Relay.apply(outputs, handover, token)  # type: ignore[no-untyped-call]

    def backward(self, seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        if any(seed is not None and is_vmapped(seed) for seed in seeds):
            raise RuntimeError(
                "A vectorized backward pass cannot go through a split call. Leave out vectorize=True or "
                "is_grads_batched=True, or use torch.func.jacrev, under which the model runs whole."
            )
        if os.getpid() != self._turn.pid:
            raise WorkerError(
                "The workers that ran this forward pass belong to the parent of this forked process. "
                "Run the forward pass again."
            )
        create_graph = torch.is_grad_enabled()
        with self._turn(), phase("backward"):
            if self._pass is None:
                raise RuntimeError(
                    "Trying to backward through the graph a second time, but the replicas have freed it. "
                    "Pass retain_graph=True to the first backward pass."
                )
            ensemble, graph, inputs = self._pass
            if create_graph and versions(inputs[self._weights :]) != self._versions:
                raise RuntimeError(
                    "An argument of the model has been modified by an inplace operation since the forward pass, "
                    "so gradients with create_graph=True cannot be traced back to it. Edit a clone instead."
                )
            self._is_entangled |= create_graph
            keep_graph = self._is_entangled or backward_keeps_graph()
            if not keep_graph:
                self._pass = None
            try:
                gradients = ensemble.backward(graph, seeds, keep_graph, create_graph)
                pairs = list(zip(inputs, gradients.values, strict=True))
                if any(gradient is not None and not x.requires_grad for x, gradient in pairs[self._weights :]):
                    raise uses_foreign_gradient()
            except CannotSplit as obstacle:
                raise RuntimeError(
                    f"The backward pass of a split call could not be finished: {obstacle} "
                    "No gradient of the model was changed. abreast.release(model) lets it run whole."
                ) from None
            with self._turn.bookkeeping():
                ensemble.commit(gradients.writes, gradients.stored)

        for tensor, gradient in pairs:
            if gradient is None:
                spare_hooks_from_none(tensor)
        if gradients.graph is None:
            return gradients.values
        inputs = [*inputs, *(seed for seed in seeds if seed is not None and seed.requires_grad)]
        outputs: list[Any] = [gradients.values[joint.leaves[0] or 0] for joint in gradients.graph.joints]
        Call(ensemble, self._turn, gradients.graph, inputs, is_entangled=True).attach(outputs)
        return gradients.values


class _Replicas(torch.autograd.Function):
    """Its outputs exist before it does: by then the call can no longer fail, or have to be done again whole."""

    @staticmethod
    def forward(
        ctx: Any, call: Call, outputs: list[Tensor], handover: list[Any] | None, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call, ctx.handover = call, handover
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.handover is not None:
            seeds, stream = ctx.handover.pop()
            if stream is not None:
                torch.accelerator.current_stream(stream.device).wait_stream(stream)
        return None, None, None, *tidily(ctx.call.backward, seeds)


class _Relay(torch.autograd.Function):
    """Hands a GPU's gradients over to `_Replicas` behind autograd's back.

    A node that is given them runs in the GPU's own thread, while the user's thread waits in C++, deaf to Ctrl-C.
    """

    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], handover: list[Any], token: Tensor) -> tuple[Tensor, ...]:
        ctx.handover = handover
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        device = next((seed.device for seed in seeds if seed is not None and not seed.is_cpu), None)
        ctx.handover.append((seeds, device and torch.accelerator.current_stream(device)))
        return None, None, torch.empty(0)


def _are_on_cpu(tensors: Sequence[Tensor]) -> bool:
    return all(tensor.is_cpu for tensor in tensors)
