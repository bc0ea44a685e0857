"""What happens when a parallelized model is called."""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn

from .._batch.arguments import Arguments, Batch, Division
from .._batch.dims import AUTO, Dims, positional_names, stated_joins
from .._batch.guesses import Guess, Guesser
from .._batch.leaves import Mark
from .._batch.sharding import shard
from .._batch.tree import flatten
from .._errors import (
    CannotSplit,
    Disagreement,
    NotSplitWarning,
    OneRow,
    Restart,
    RowsElsewhere,
    Spoiled,
    summarize,
    users_line_in,
    users_stack_level,
)
from .._interrupts import tidily
from .._machine.allocator import return_freed_memory
from .._mirror.overrides import Overrides
from .._mirror.scopes import plain_values
from .._phases import phase
from .._private_torch import active_transform, has_global_module_hooks, is_tracing, swap_tensors
from .._replica.messages import Forwarded, Tracking
from .._replica.slots import NewSlots, SlotIsRead
from .._replica.tracked import suspect_replica
from .._sharding.collectives import current_communicator
from .._sharding.placement import share_sizes
from .._sharding.work import Report
from .._streams import Seeds, States, advance
from .._workers import failures
from .._workers.sites import Site
from .bypass import watch_for_bypass
from .ensemble import Ensemble, Graph
from .node import Call, Turn
from .results import Result, gather_result
from .setbacks import Setbacks
from .stored import State
from .untracked_results import OUTPUT, UntrackedReplies
from .upkeep import Upkeep

TIMEOUT = 600.0
_MOST_RESTARTS = 12
_LEAST_SPLIT_FRACTION = 0.5


class Options(NamedTuple):
    """What the user has said about splitting."""

    in_dims: Dims = AUTO
    out_dims: Dims = AUTO
    verify: bool = True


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
    last_split_fraction: float = field(default=0.0, compare=False)
    """The part of the last call's arithmetic that was divided among the replicas. It is 0 for a call that ran whole,
    and 1 with `verify=False`, under which nothing is counted."""


class Engine:
    """Takes the calls of one parallelized model, and runs each on the replicas or, failing that, whole."""

    def __init__(self, model: nn.Module, site: Site, options: Options, timeout: float = TIMEOUT) -> None:
        self.options = options
        self._model = model
        self._site = site
        self._replicas = len(site.devices)
        self.has_workers = self._replicas > 1 or site.is_remote
        self._parameters = positional_names(model.forward)
        self._status = Status(site.devices)
        self._turn = Turn()
        self.own_dropout = True
        """Whether each replica draws its own dropout masks. `check` turns that off, to compare results."""
        self.last_report: Report | None = None
        self._guesser = Guesser(options.in_dims, options.verify)
        self._setbacks = Setbacks()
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
        if torch.compiler.is_exporting() or current_communicator() is not None:
            return self._overrides.plain_forward(self._model)(*args, **kwargs)
        if self._uncompiled_call is None and "torch._dynamo" in sys.modules:
            # A compiled function that calls the model must not trace our code. Not sooner, since this would
            # import the compiler.
            self._uncompiled_call = torch.compiler.disable(Engine._call)
        return (self._uncompiled_call or Engine._call)(self, args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return tidily(self._split, args, kwargs)
        except CannotSplit as error:
            obstacle = error.without_traceback()
        return self._whole(Arguments((args, kwargs, {}), self._parameters), obstacle)

    def _whole(self, arguments: Arguments, obstacle: CannotSplit) -> Any:
        status, is_traced = self._status, is_tracing()
        shares: tuple[int, ...] = ()
        if not is_traced:  # Under a trace, comparing sizes warns.
            with suppress(CannotSplit):
                shares = (self.batch_of(*arguments.value[:2]).rows,)
        reason = str(obstacle).strip()
        self._status = Status(status.devices, (), status.split_calls, status.whole_calls + 1, shares, reason)
        is_expected = (
            isinstance(obstacle, OneRow) or not self.has_workers or (not is_traced and arguments.may_have_one_row())
        )
        try:
            output = self._overrides.plain_forward(self._model)(*arguments.value[0], **arguments.value[1])
        except Exception:
            self._setbacks.clear()  # They have said more about that batch than about the model.
            raise
        if not is_expected:  # Only now: if the plain model fails too, its error is all that the user needs.
            self._warn(obstacle.cause, f"{type(self._model).__name__} ran whole on {self._site.home}: {reason}")
        return output

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            warnings.warn(message, NotSplitWarning, stacklevel=users_stack_level())
            self._warned.add(cause)  # Not reached if the user has made the warning an error.

    def batch_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        """Return the arguments with the axes on which a call would divide them."""
        return self._guesser.guess(Arguments((args, kwargs, {}), self._parameters)).batch

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the call on the replicas, and again for as long as a failed attempt teaches us more about the model."""
        _refuse_circumstances()
        if not self.has_workers:
            raise OneRow
        Arguments((args, kwargs, {}), self._parameters).refuse_unusual_leaves(self._site.home)
        with self._turn(), phase("forward"):
            if self._turn.was_cut_short:
                self._upkeep.start_afresh()
                self._turn.was_cut_short = False
            for restarts_left in reversed(range(_MOST_RESTARTS)):
                with self._turn.bookkeeping(), phase("watching"):
                    if self._upkeep.catch_up(args, kwargs):
                        self._setbacks.clear()
                state = self._upkeep.stored.state()
                guess = self._guesser.guess(Arguments((args, kwargs, state.carried), self._parameters))
                if guess.batch.rows < 2:
                    raise OneRow
                kind = guess.kind, torch.is_grad_enabled()
                self._setbacks.raise_if_pausing(kind)
                try:
                    output = self._attempt(guess, state)
                except CannotSplit as obstacle:
                    is_worth_another = restarts_left and self._learn(obstacle, guess, kind)
                    if not (is_worth_another and isinstance(obstacle, Restart)):
                        self._setbacks.note_failure(kind, obstacle)
                    if not is_worth_another:
                        raise
                else:
                    self._setbacks.note_success(kind)
                    return output
        raise AssertionError

    def _learn(self, obstacle: CannotSplit, guess: Guess, kind: Hashable) -> bool:
        """Tell whether another attempt may succeed."""
        if isinstance(obstacle, RowsElsewhere):
            self._guesser.learn(guess, obstacle.size)
            return True
        if isinstance(obstacle, NewSlots | SlotIsRead | Spoiled):
            return self._upkeep.learn(obstacle)
        # A tensor that a library caches may have been in one process's cache and not yet in another's.
        return isinstance(obstacle, Disagreement) and kind not in self._setbacks

    def _attempt(self, guess: Guess, state: State) -> Any:
        if torch.is_grad_enabled():
            self._upkeep.require_room_to_train()
        ensemble, random = self._upkeep.current_ensemble(), States.capture(self._site.home)
        rows = share_sizes(guess.batch.rows, self._replicas)
        is_tracked = self.options.verify and len(rows) > 1
        division = shard(guess.batch, rows) if is_tracked else guess.batch.split(rows)
        try:
            if is_tracked:
                replies, graph, result = self._tracked_pass(ensemble, guess, division, state, random)
            else:
                replies, graph, result = self._untracked_pass(ensemble, guess.batch, division, state, random)
        except BaseException:
            random.restore(self._site.home)
            raise
        self._commit(ensemble, division, replies, graph, result)
        return result.value[0]

    def _tracked_pass(
        self, ensemble: Ensemble, guess: Guess, division: Division, state: State, random: States
    ) -> tuple[list[Forwarded], Graph, Result]:
        names = ensemble.original.imported
        imported = None if names is None else plain_values(names)
        tracking = Tracking(division.rows, tuple(guess.alternatives), self.own_dropout, imported)
        starts = [None if ensemble.runs_here and not rank else random for rank in range(len(division.rows))]
        try:
            replies, graph = ensemble.forward(division, state, tracking, starts)
        except Exception as error:
            if (rank := suspect_replica(error)) is None:
                raise
            _raise_the_plain_models_error(error, rank, ensemble, guess.batch, state, random)
        with phase("joining"):
            result = gather_result(division, replies, graph, ensemble.original)
        stated_joins(self.options.out_dims, result.value[0], OUTPUT)  # It is not needed, but must fit.
        return replies, graph, result

    def _untracked_pass(
        self, ensemble: Ensemble, batch: Batch, division: Division, state: State, random: States
    ) -> tuple[list[Forwarded], Graph, Result]:
        starts: list[States | Seeds | None] = [*random.seeds(range(len(division.rows)))]
        if ensemble.runs_here or len(starts) == 1:
            starts[0] = None if ensemble.runs_here else random
        replies, graph = ensemble.forward(division, state, None, starts)
        with phase("joining"):
            return replies, graph, UntrackedReplies(ensemble, batch, replies, graph).join(self.options.out_dims)

    def _commit(
        self, ensemble: Ensemble, division: Division, replies: Sequence[Forwarded], graph: Graph, result: Result
    ) -> None:
        """Every replica has succeeded. Only here is anything of the user's touched."""
        tracked, original, (_, stored, entries) = replies[0].tracked, ensemble.original, result.value
        self.last_report = report = tracked and tracked.report
        fraction = 1.0 if report is None else report.split_fraction
        if report and fraction < _LEAST_SPLIT_FRACTION and not division.arguments.may_have_one_row():
            line, explanation = report.blame()
            self._warn(
                line,
                f"Every replica of {type(self._model).__name__} repeats {1 - fraction:.0%} of the work. {explanation}",
            )

        if replies[0].random is not None:
            replies[0].random.restore(self._site.home)
        if drew := [reply.drew for reply in replies if reply.drew]:
            advance(map(any, zip(*drew, strict=True)))
        with self._turn.bookkeeping():
            ensemble.commit(result.edits)
            if stored:
                ensemble.queue(self._upkeep.stored.write(stored, original))
        for number, changed in entries.items():
            _update(division.containers[number], changed)
        status = self._status
        self._status = Status(
            status.devices, (), status.split_calls + 1, status.whole_calls, division.rows, None, fraction
        )
        inputs = [*compress(original.weights, graph.trainable), *_inputs_to_attach(division, replies)]
        Call(ensemble, self._turn, graph, inputs).attach(result.differentiable)
        for whole in result.survivors:
            assert graph.tape is not None
            swap_tensors(graph.tape.survivors.pop(0), whole)


def _raise_the_plain_models_error(
    error: Exception, rank: int, ensemble: Ensemble, batch: Batch, state: State, random: States
) -> NoReturn:
    """Raise what the whole batch raises in one replica. If it raises nothing, `error` is ours, and not the user's."""
    try:
        ensemble.try_whole(batch.split((batch.rows,)), state, random)
    except CannotSplit:
        pass
    except Exception as plain:
        if rank and type(plain) is type(error):  # That one says which replica has the rows that are to blame.
            raise error from None
        if ensemble.runs_here:
            failures.attribute(plain, "replica 0")
        raise plain from None
    raise CannotSplit(
        f"at {users_line_in(error)}, forward() raises on a share or in a worker, but not on the whole batch",
        "If a function there needs a plain tensor and treats each row by itself, call abreast.rowwise(function) in its "
        "place. If it reads what was set in an imported module at run time, make that an attribute of the model.",
        summarize(error),
    )


def _inputs_to_attach(division: Division, replies: Sequence[Forwarded]) -> list[Tensor]:
    """Return the call's inputs. Stored state that the graph does not lead to is detached, as its own may be freed."""
    if not replies[0].reached:
        return division.inputs
    given = {id(leaf) for leaf in flatten(division.arguments.value[:2])[0]}
    reached = map(any, zip(*(reply.reached for reply in replies), strict=True))
    return [
        x if is_reached or id(x) in given else x.detach()
        for x, is_reached in zip(division.inputs, reached, strict=True)
    ]


def _update(mapping: dict[Any, Any], changed: dict[Any, Any]) -> None:
    for key, value in changed.items():
        if value is Mark.ABSENT:
            del mapping[key]
        else:
            mapping[key] = value


def _refuse_circumstances() -> None:
    if transform := active_transform():
        raise CannotSplit(
            f"it was called under {transform}, which cannot reach a worker", "Call abreast.release(model) first."
        )
    if has_global_module_hooks():
        raise CannotSplit("a hook on all modules is registered, which would see only one share", "Remove it when done.")
