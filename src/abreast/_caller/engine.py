"""What happens when a parallelized model is called."""

import os
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
from torch import nn

from .._batch.arguments import Batch
from .._batch.leaves import is_ordinary
from .._batch.seams import share_sizes
from .._batch.tree import unflatten
from .._errors import CannotSplit, NotSplitWarning, users_stack_level
from .._links.parameters import make_private
from .._machine.allocator import keep_freed_memory, return_freed_memory
from .._mirror.overrides import Overrides
from .._private_torch import active_transform, has_global_module_hooks
from .._replica.replica import inside_replica
from .._streams import Streams, advance
from .._workers.crew import Crew
from .ensemble import Ensemble
from .node import Call
from .original import Original
from .plan import Plan, Surprise
from .rehearsal import Inconclusive, rehearse
from .verdicts import Verdict, Verdicts


@dataclass(frozen=True)
class Status:
    """How a parallelized model is set up, and how its calls have run so far."""

    devices: tuple[torch.device, ...]
    """One for each replica. Replica 0 runs in the calling process."""
    worker_pids: tuple[int, ...] = ()
    """The processes of replicas 1 and up. Empty between the loss of a worker and the next split call."""
    split_calls: int = 0
    whole_calls: int = 0
    last_shares: tuple[int, ...] = ()
    """The rows that each replica got in the last call. One number if it ran whole, and none if it had no rows."""
    last_reason: str | None = None
    """Why the last call ran whole, or `None` if it was split."""


class Engine:
    def __init__(self, model: nn.Module, devices: tuple[torch.device, ...], timeout: float) -> None:
        self._model = model
        self._timeout = timeout
        self._replicas = len(devices)
        self._status = Status(devices)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._verdicts = Verdicts()
        self._warned: set[str] = set()
        self._crew: Crew | None = None
        self._original: Original | None = None
        self._ensemble: Ensemble | None = None
        self._uncompiled_call: Callable[..., Any] | None = None
        self._overrides = Overrides(model, self)
        if self._replicas > 1:
            try:
                self._working_crew()  # Now, so that the workers import torch while the user sets up the rest.
                self._original = Original(model)
            except BaseException:
                self.release()
                raise
            return_freed_memory()
            keep_freed_memory()

    def status(self) -> Status:
        crew = self._crew
        return replace(self._status, worker_pids=crew.pids if crew else ())

    def release(self) -> None:
        with self._lock if os.getpid() == self._pid else threading.Lock():
            self._overrides.remove()
            if self._crew is not None:
                self._crew.close()
            tensors = [*self._model.parameters(), *(self._original.tensors if self._original else ())]
            self._crew = self._original = self._ensemble = None
            make_private(filter(is_ordinary, tensors))
        return_freed_memory()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_exporting() or inside_replica():
            return self._overrides.plain_forward(self._model)(*args, **kwargs)
        if self._uncompiled_call is None and "torch._dynamo" in sys.modules:
            # A compiled function that calls the model must not trace our code. Not sooner, since this would
            # import the compiler.
            self._uncompiled_call = torch.compiler.disable(Engine._call)
        return (self._uncompiled_call or Engine._call)(self, args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        batch = None
        try:
            _refuse_circumstances()
            batch = Batch.of(args, kwargs)
            if self._replicas == 1 or batch.rows < 2:
                raise CannotSplit("there is only one replica or one row", "")
            batch.refuse_unusual_leaves()
            with self._turn():
                return self._split(batch)
        except CannotSplit as error:
            obstacle = CannotSplit(*error.args)  # Without the traceback, which holds the failed attempt's memory.
        return self._whole(args, kwargs, obstacle, batch)

    def _turn(self) -> "threading.RLock":
        """The right to use the replicas, which serve one pass at a time."""
        if os.getpid() != self._pid:  # The lock may have been held at the fork.
            raise CannotSplit(
                "it was called in a forked child of the process that owns its workers",
                "Call abreast.release(model) in the child, and parallelize it again if you wish.",
            )
        return self._lock

    def _whole(self, args: tuple[Any, ...], kwargs: dict[str, Any], obstacle: CannotSplit, batch: Batch | None) -> Any:
        status = self._status
        reason, rows = str(obstacle).strip(), () if batch is None else (batch.rows,)
        self._status = replace(status, whole_calls=status.whole_calls + 1, last_shares=rows, last_reason=reason)
        try:
            output = self._overrides.plain_forward(self._model)(*args, **kwargs)
        except Exception:
            self._verdicts.forgive()
            raise
        # Only now: if the plain model fails too, its error is all that the user needs.
        is_expected = self._replicas == 1 or (batch is not None and batch.may_have_one_row)
        if not is_expected and obstacle.cause not in self._warned:
            message = f"{type(self._model).__name__} ran whole on cpu: {reason}"
            warnings.warn(message, NotSplitWarning, stacklevel=users_stack_level())
            self._warned.add(obstacle.cause)  # Not reached if the user has made the warning an error.
        return output

    def _split(self, batch: Batch) -> Any:
        shares = share_sizes(batch.rows, self._replicas)
        original = self._original = self._original or Original(self._model)
        edits, changes = original.look()
        self._verdicts.note(changes)
        if self._ensemble is not None:
            self._ensemble.queue(edits)
        circumstances = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), original.trainable(), shares[0] == 1
        verdict = self._verdicts.for_call(batch, circumstances)

        is_due = verdict.is_due(batch)
        while True:
            if is_due:
                self._rehearse(verdict, batch, shares)
            if verdict.plan is None:
                assert verdict.obstacle is not None
                raise CannotSplit(*verdict.obstacle.args)
            try:
                return self._run(verdict.plan, batch, shares)
            except CannotSplit as obstacle:
                if is_due or not isinstance(obstacle, Surprise):
                    verdict.refuse(obstacle)
                    raise
            is_due = True  # The plan may only be out of date.

    def _rehearse(self, verdict: Verdict, batch: Batch, shares: tuple[int, ...]) -> None:
        try:
            verdict.adopt(rehearse(self._working_crew(), self._new_original(), batch, shares[0] == 1))
        except CannotSplit as obstacle:
            if isinstance(obstacle, Inconclusive) and verdict.plan is not None:
                verdict.retry_soon()
            else:
                verdict.refuse(obstacle)

    def _run(self, plan: Plan, batch: Batch, shares: tuple[int, ...]) -> Any:
        ensemble = self._current_ensemble()
        original = ensemble.original
        streams = Streams()
        try:
            # Also for a BatchNorm on a path that the rehearsed rows did not take.
            pooled = plan.pooled or original.has_training_batch_norm()
            replies, graph = ensemble.forward(batch, shares, pooled, [None, *map(streams.seeds, range(1, len(shares)))])
            leaves = plan.join(replies, graph)
            writes = ensemble.agreed([reply.writes for reply in replies])
        except BaseException:
            streams.restore()
            raise

        # Every replica has succeeded. Only from here on is anything of the user's touched.
        advance(map(any, zip(*(reply.drew for reply in replies[1:]), strict=True)))
        self._verdicts.note(original.write(writes))
        ensemble.queue(writes)
        status = self._status
        self._status = Status(status.devices, (), status.split_calls + 1, status.whole_calls, shares)
        inputs = [*compress(original.weights, graph.tape.trainable), *(batch.leaves[i] for i in batch.differentiable)]
        return unflatten(Call(ensemble, self._turn, graph, inputs).attach(leaves), plan.structure)

    def _working_crew(self) -> Crew:
        if self._crew is None or not self._crew.is_whole():
            if self._crew is not None:
                self._crew.close()
            self._crew, self._ensemble = Crew(self._replicas, self._timeout), None
        return self._crew

    def _new_original(self) -> Original:
        self._ensemble = None
        self._original = Original(self._model)
        if self._original.obstacle is not None:
            self._original.is_current = False
            raise CannotSplit(*self._original.obstacle.args)
        return self._original

    def _current_ensemble(self) -> Ensemble:
        crew = self._working_crew()
        if self._ensemble is None or not self._ensemble.original.is_current:
            self._ensemble = Ensemble(crew, self._new_original(), self._replicas)
        return self._ensemble


def _refuse_circumstances() -> None:
    if transform := active_transform():
        raise CannotSplit(
            f"it was called under {transform}, which cannot reach a worker", "Apply that inside forward()."
        )
    if has_global_module_hooks():
        raise CannotSplit("a hook on all modules is registered, which would see only one share", "Remove it when done.")
