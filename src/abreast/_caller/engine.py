"""What happens when a parallelized model is called."""

import os
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import torch
from torch import nn

from .._batch.arguments import Arguments, Batch
from .._batch.dims import positional_names
from .._batch.leaves import Mark
from .._batch.seams import share_sizes
from .._errors import CannotSplit, NotSplitWarning, OneRow, users_stack_level
from .._interrupts import tidily
from .._machine.allocator import return_freed_memory
from .._mirror.overrides import Overrides
from .._mirror.watch import Edits
from .._phases import phase
from .._private_torch import active_transform, has_global_module_hooks, is_tracing
from .._replica.pool import inside_replica
from .._replica.slots import NewSlots, SlotIsRead
from .._streams import Seeds, Streams, advance
from .._workers.sites import Site
from .bypass import watch_for_bypass
from .node import Call, Turn
from .plan import Plan, Replies, Surprise, presumed_for_buffer, presumed_plan
from .planner import Decision, Options, Planner
from .rehearsal import Rehearsal
from .stored import State
from .upkeep import Upkeep

TIMEOUT = 600.0
_MOST_RESTARTS = 12


@dataclass(frozen=True)
class Status:
    """How a parallelized model is set up, and how its calls have run so far."""

    devices: tuple[torch.device, ...]
    """One for each replica. Replica 0 runs in the calling process, except on a cluster."""
    worker_pids: tuple[int, ...] = ()
    """The other replicas' processes. Empty between the loss of a worker and the next split call."""
    split_calls: int = 0
    whole_calls: int = 0
    last_shares: tuple[int, ...] = ()
    """The rows that each replica got in the last call. One number if it ran whole, and none if it had no rows."""
    last_reason: str | None = None
    """Why the last call ran whole, or `None` if it was split."""


class Engine:
    def __init__(self, model: nn.Module, site: Site, options: Options, timeout: float = TIMEOUT) -> None:
        self.options = options
        self._model = model
        self._site = site
        self._replicas = len(site.devices)
        self.has_workers = self._replicas > 1 or site.is_remote
        self._parameters = positional_names(model.forward)
        self._status = Status(site.devices)
        self._turn = Turn()
        self._planner = Planner(self._replicas, options)
        self._upkeep = Upkeep(model, site, options.verify, timeout)
        self._warned: set[str] = set()
        self._uncompiled_call: Callable[..., Any] | None = None
        self._stop_watching = watch_for_bypass(model) if self.has_workers else None
        self._overrides = Overrides(model, self)
        if self.has_workers:
            try:
                self._upkeep.working_crew()  # Now, so that the workers import torch while the user sets up the rest.
                self._upkeep.original()
            except BaseException:
                self.release()
                raise
            return_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @staticmethod
    def of(model: nn.Module) -> "Engine | None":
        overrides = Overrides.of(model)
        return overrides.handler if overrides and isinstance(overrides.handler, Engine) else None

    def status(self) -> Status:
        return replace(self._status, worker_pids=self._upkeep.worker_pids)

    def release(self) -> None:
        with self._turn.lock if os.getpid() == self._turn.pid else threading.Lock():
            self._overrides.remove()
            self._note_use()
            self._upkeep.release()
        return_freed_memory()

    def _note_use(self) -> None:
        if (stop := self._stop_watching) is not None:
            self._stop_watching = None
            stop()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._stop_watching is not None and torch.is_grad_enabled():
            for module in self._model.modules():  # A parallelized part is then called only as a replica's copy.
                if engine := Engine.of(module):
                    engine._note_use()
        if torch.compiler.is_exporting() or inside_replica():
            return self._overrides.plain_forward(self._model)(*args, **kwargs)
        if self._uncompiled_call is None and "torch._dynamo" in sys.modules:
            # A compiled function that calls the model must not trace our code. Not sooner, since this would
            # import the compiler.
            self._uncompiled_call = torch.compiler.disable(Engine._call)
        return (self._uncompiled_call or Engine._call)(self, args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return tidily(self.with_state, self._split, args, kwargs)
        except CannotSplit as error:
            is_expected = isinstance(error, OneRow)
            obstacle = CannotSplit(*error.args)  # Without the traceback, which holds the failed attempt's memory.
        return self._whole(Arguments((args, kwargs, {}), self._parameters), obstacle, is_expected)

    def _whole(self, arguments: Arguments, obstacle: CannotSplit, is_expected: bool) -> Any:
        status, is_traced = self._status, is_tracing()  # Then sizes are tensors, and comparing them warns.
        rows = None if is_traced else self._planner.rows_of(arguments)
        reason, shares = str(obstacle).strip(), () if rows is None else (rows,)
        self._status = replace(status, whole_calls=status.whole_calls + 1, last_shares=shares, last_reason=reason)
        is_expected = is_expected or not self.has_workers or (not is_traced and arguments.may_have_one_row())
        try:
            output = self._overrides.plain_forward(self._model)(*arguments.value[0], **arguments.value[1])
        except Exception:
            self._planner.verdicts.forgive()
            raise
        # Only now: if the plain model fails too, its error is all that the user needs.
        if not is_expected and obstacle.cause not in self._warned:
            message = f"{type(self._model).__name__} ran whole on {self._site.home}: {reason}"
            warnings.warn(message, NotSplitWarning, stacklevel=users_stack_level())
            self._warned.add(obstacle.cause)  # Not reached if the user has made the warning an error.
        return output

    def with_state(
        self, action: Callable[[Arguments, State], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Do `action` on the model as it is now, and again for as long as that teaches us more about its slots."""
        _refuse_circumstances()
        if not self.has_workers:
            raise OneRow
        Arguments((args, kwargs, {}), self._parameters).refuse_unusual_leaves(self._site.home)
        with self._turn(), phase("forward"):
            if self._turn.was_cut_short:
                self._planner = Planner(self._replicas, self.options)
                self._upkeep.start_afresh()
                self._turn.was_cut_short = False
            self._planner.verdicts.count_call()
            for restarts_left in reversed(range(_MOST_RESTARTS)):
                with self._turn.bookkeeping(), phase("watching"):
                    self._planner.verdicts.note(self._upkeep.catch_up(args, kwargs))
                state = self._upkeep.stored.state()
                try:
                    return action(Arguments((args, kwargs, state.carried), self._parameters), state)
                except (NewSlots, SlotIsRead) as lesson:
                    if not (self._upkeep.learn(lesson) and restarts_left):
                        raise
        raise AssertionError

    def rehearsed(self, arguments: Arguments, state: State) -> Decision:
        """A decision on this call that is fresh from a rehearsal."""
        return self._rehearse(self._look_up(arguments, state), state)

    def _look_up(self, arguments: Arguments, state: State) -> Decision:
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(self._site.home.type)
        return self._planner.look_up(arguments, (modes, self._upkeep.original().trainable(), tuple(state.withheld)))

    def _rehearse(self, decision: Decision, state: State) -> Decision:
        def stage() -> Rehearsal:
            crew, original = self._upkeep.working_crew(), self._upkeep.new_original()
            return Rehearsal(crew, original, state, self._replicas, self.options.out_dims)

        with phase("rehearsal"):
            return self._planner.rehearse(decision, stage)

    def _split(self, arguments: Arguments, state: State) -> Any:
        if torch.is_grad_enabled():
            self._upkeep.require_room_to_train()
        if not self.options.verify or self._replicas == 1:  # One share is the whole batch.
            return self._run(None, self._planner.first_guess(arguments), state)
        decision = self._look_up(arguments, state)
        is_due = decision.verdict.is_due(decision.batch)
        while True:
            if is_due:
                decision = self._rehearse(decision, state)
            verdict = decision.verdict
            if verdict.plan is None:
                assert verdict.obstacle is not None
                raise CannotSplit(*verdict.obstacle.args)
            self._planner.refuse_misleading_state(decision.batch, share_sizes(decision.batch.rows, self._replicas))
            try:
                return self._run(verdict.plan, decision.batch, state)
            except CannotSplit as obstacle:
                if isinstance(obstacle, SlotIsRead) or (isinstance(obstacle, NewSlots) and obstacle.is_portable):
                    raise
                if is_due or not isinstance(obstacle, Surprise):
                    verdict.refuse(obstacle)
                    raise
            is_due = True  # The plan may only be out of date.

    def _run(self, plan: Plan | None, batch: Batch, state: State) -> Any:
        """Without a plan, the joins are presumed."""
        if batch.rows < 2:
            raise OneRow
        ensemble, shares = self._upkeep.current_ensemble(), share_sizes(batch.rows, self._replicas)
        original = ensemble.original
        exempt = frozenset[str]() if plan is None else plan.exempt
        if exempt is None and original.has_training_batch_norm():  # On a path that the rehearsed rows did not take.
            exempt = frozenset()
        streams = Streams(self._site.home)
        try:
            in_workers = slice(ensemble.runs_here(len(shares)), None)
            seeds: list[Seeds | None] = [None] * len(shares)
            seeds[in_workers] = streams.seeds(range(len(shares))[in_workers])
            replies = Replies(ensemble, batch, *ensemble.forward(batch, state, shares, exempt, seeds))
            with phase("joining"):
                joiner = plan or presumed_plan(replies, self.options.out_dims)
                (output, stored, entries), differentiable = joiner.join(replies)
                writes = Edits(contents=joiner.join_buffers(replies, None if plan else presumed_for_buffer))
        except BaseException:
            streams.restore()
            raise

        # Every replica has succeeded. Only from here on is anything of the user's touched.
        advance(map(any, zip(*(reply.drew for reply in replies.each[in_workers]), strict=True)))
        with self._turn.bookkeeping():
            ensemble.commit(writes)
            if stored:
                ensemble.queue(self._upkeep.stored.write(stored, original))
        for number, changed in entries.items():
            _update(batch.containers[number], changed)
        status = self._status
        self._status = Status(status.devices, (), status.split_calls + 1, status.whole_calls, shares)
        inputs = [*compress(original.weights, replies.graph.trainable), *replies.inputs()]
        Call(ensemble, self._turn, replies.graph, inputs).attach(differentiable)
        return output


def _update(mapping: dict[Any, Any], changed: dict[Any, Any]) -> None:
    for key, value in changed.items():
        if value is Mark.ABSENT:
            del mapping[key]
        else:
            mapping[key] = value


def _refuse_circumstances() -> None:
    if transform := active_transform():
        raise CannotSplit(
            f"it was called under {transform}, which cannot reach a worker", "Apply that inside forward()."
        )
    if has_global_module_hooks():
        raise CannotSplit("a hook on all modules is registered, which would see only one share", "Remove it when done.")
