"""What happens when a parallelized model is called."""

import os
import threading
import warnings
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ._autograd.node import SplitCall, Turn
from ._batch.arguments import Arguments, Batch, ScatteredArguments
from ._batch.dims import AUTO, Dims, positional_names
from ._batch.entries import update_entries
from ._batch.row_axes import Guess, RowAxisGuesser
from ._batch.scattering import shard
from ._batch.tree import flatten
from ._errors import (
    CannotSplit,
    Disagreement,
    NotSplitWarning,
    OneRow,
    Restart,
    RowsElsewhere,
    Spoiled,
    users_stack_level,
)
from ._integrations.transformers import generating_methods
from ._model.bypass import Bypass
from ._model.overrides import Overrides
from ._model.slot_table import State
from ._replica.messages import EntryPoint, Forwarded
from ._replica.slots import NewSlots, SlotIsEdited, SlotIsRead
from ._replica_group.attempts import Attempt
from ._replica_group.backoff import Backoff
from ._replica_group.group import Graph, ReplicaGroup
from ._replica_group.manager import ReplicaManager
from ._replica_group.results import OutputEdges, Result
from ._sharding.collectives import current_communicator
from ._sharding.placement import share_sizes
from ._sharding.work import WorkReport
from ._system.allocator import return_freed_memory
from ._system.interrupts import run_interruptibly
from ._torch.compilers import Compiler
from ._torch.phases import phase
from ._torch.private import active_transform, has_global_module_hooks, is_tracing, swap_tensors
from ._torch.rng import RngState, advance
from ._workers.local_launcher import Launcher

TIMEOUT = 600.0
_MOST_RESTARTS = 12
_LEAST_SPLIT_FRACTION = 0.5


class Options(NamedTuple):
    """What the user has said about splitting."""

    in_dims: Dims = AUTO
    out_dims: Dims = AUTO
    verify: bool = True
    methods: tuple[str, ...] = ()
    """Those to split besides `forward`."""


class _Method:
    """How the calls of one of the model's methods are divided."""

    def __init__(self, model: nn.Module, name: str, options: Options) -> None:
        self.parameters = positional_names(getattr(model, name))
        # What the user has said of the model's code does not go for a library's loop around it.
        self.is_tracked = options.verify or name not in ("forward", *options.methods)
        self.guesser = RowAxisGuesser(options.in_dims if name == "forward" else AUTO, self.is_tracked)
        self.out_dims = options.out_dims if name == "forward" else AUTO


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

    def __init__(self, model: nn.Module, site: Launcher, options: Options, timeout: float = TIMEOUT) -> None:
        self.options = options
        self._model = model
        self._site = site
        self._replicas = len(site.devices)
        self.has_workers = self._replicas > 1 or site.is_remote
        names = dict.fromkeys(["forward", *options.methods, *generating_methods(model)])
        self._methods = {name: _Method(model, name, options) for name in names}
        self._status = Status(site.devices)
        self._turn = Turn()
        self.own_dropout = True
        """Whether each replica draws its own dropout masks. `check` turns that off, to compare results."""
        self.last_report: WorkReport | None = None
        self._backoff = Backoff()
        self._manager = ReplicaManager(model, site, options.verify, timeout)
        self._warned: set[str] = set()
        self._thread = threading.local()
        self._overrides = Overrides(model, list(names), self)
        self._bypass = Bypass(model) if self.has_workers else None
        if self.has_workers:
            try:
                self._manager.working_pool()  # Now, so that the workers import torch while the user sets up the rest.
                self._manager.original()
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
        return replace(self._status, worker_pids=self._manager.worker_pids)

    def release(self) -> None:
        with self._turn.lock if os.getpid() == self._turn.pid else threading.Lock():
            self._overrides.remove()
            if self._bypass is not None:
                self._bypass.stop()
            self._manager.release()
        return_freed_memory()

    def __call__(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Compiler | None) -> Any:
        if self._bypass is not None:
            self._bypass.note_model_call(is_training=torch.is_grad_enabled())
        if current_communicator() is not None or getattr(self._thread, "runs_whole", False):
            return self._overrides.plain_method(method)(*args, **kwargs)
        entry = EntryPoint(method, compiler)
        try:
            return run_interruptibly(self._split, entry, args, kwargs)
        except CannotSplit as error:
            obstacle = error.without_traceback()
        return self._whole(entry, Arguments(args, kwargs, {}, self._methods[method].parameters), obstacle)

    def _whole(self, entry: EntryPoint, arguments: Arguments, obstacle: CannotSplit) -> Any:
        status, is_traced = self._status, is_tracing()
        shares: tuple[int, ...] = ()
        if not is_traced:  # Under a trace, comparing sizes warns.
            with suppress(CannotSplit):
                shares = (self._methods[entry.method].guesser.guess(arguments).batch.rows,)
        reason = str(obstacle).strip()
        self._status = Status(status.devices, (), status.split_calls, status.whole_calls + 1, shares, reason)
        is_expected = (
            isinstance(obstacle, OneRow) or not self.has_workers or (not is_traced and arguments.may_have_one_row())
        )
        plain, self._thread.runs_whole = self._overrides.plain_method(entry.method), True
        try:
            output = (entry.compiler(plain) if entry.compiler else plain)(*arguments.args, **arguments.kwargs)
        except Exception:
            self._backoff.clear()  # They have said more about that batch than about the model.
            raise
        finally:
            self._thread.runs_whole = False
        if not is_expected:  # Only now: if the plain model fails too, its error is all that the user needs.
            name = type(self._model).__name__ + ("" if entry.method == "forward" else f".{entry.method}")
            self._warn(obstacle.cause, f"{name} ran whole on {self._site.home}: {reason}")
        return output

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            warnings.warn(message, NotSplitWarning, stacklevel=users_stack_level())
            self._warned.add(cause)  # Not reached if the user has made the warning an error.

    def batch_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        """Return the arguments with the axes on which a call would divide them."""
        method = self._methods["forward"]
        return method.guesser.guess(Arguments(args, kwargs, {}, method.parameters)).batch

    def _split(self, entry: EntryPoint, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the call on the replicas, and again for as long as a failed attempt teaches us more about the model."""
        _refuse_circumstances()
        if not self.has_workers:
            raise OneRow
        if entry.method != "forward":
            self._overrides.refuse_wrappers(entry.method)
        method = self._methods[entry.method]
        Arguments(args, kwargs, {}, method.parameters).refuse_unusual_leaves(self._site.home)
        with self._turn(), phase("forward"):
            if self._turn.was_cut_short:
                self._manager.start_afresh()
                self._turn.was_cut_short = False
            for restarts_left in reversed(range(_MOST_RESTARTS)):
                with self._turn.bookkeeping(), phase("watching"):
                    if self._manager.catch_up(entry.method, args, kwargs):
                        self._backoff.clear()
                state = self._manager.stored.state()
                guess = method.guesser.guess(Arguments(args, kwargs, state.carried, method.parameters))
                if guess.batch.rows < 2:
                    raise OneRow
                kind = entry.method, guess.kind, torch.is_grad_enabled()
                self._backoff.raise_if_pausing(kind)
                try:
                    output = self._attempt(entry, guess, state)
                except CannotSplit as obstacle:
                    is_worth_another = restarts_left and self._learn(obstacle, method, guess, kind)
                    if not (is_worth_another and isinstance(obstacle, Restart)):
                        self._backoff.note_failure(kind, obstacle)
                    if not is_worth_another:
                        raise
                else:
                    self._backoff.note_success(kind)
                    return output
        raise AssertionError

    def _learn(self, obstacle: CannotSplit, method: _Method, guess: Guess, kind: Hashable) -> bool:
        """Tell whether another attempt may succeed."""
        if isinstance(obstacle, RowsElsewhere):
            method.guesser.learn(guess, obstacle.size)
            return True
        if isinstance(obstacle, NewSlots | SlotIsRead | SlotIsEdited | Spoiled):
            return self._manager.learn(obstacle)
        # A tensor that a library caches may have been in one process's cache and not yet in another's.
        return isinstance(obstacle, Restart) or (isinstance(obstacle, Disagreement) and kind not in self._backoff)

    def _attempt(self, entry: EntryPoint, guess: Guess, state: State) -> Any:
        if torch.is_grad_enabled():
            self._manager.require_room_to_train()
        group, random = self._manager.current_group(), RngState.capture(self._site.home)
        rows = share_sizes(guess.batch.rows, self._replicas)
        method = self._methods[entry.method]
        is_tracked = method.is_tracked and len(rows) > 1
        scattered = shard(guess.batch, rows) if is_tracked else guess.batch.split(rows)
        attempt = Attempt(entry, group, guess.batch, scattered, state, random, method.out_dims)
        try:
            outcome = attempt.tracked([*guess.alternatives], self.own_dropout) if is_tracked else attempt.untracked()
        except BaseException:
            random.restore(self._site.home)
            raise
        self._commit(group, scattered, *outcome)
        return outcome[2].value[0]

    def _commit(
        self,
        group: ReplicaGroup,
        scattered: ScatteredArguments,
        replies: Sequence[Forwarded],
        graph: Graph,
        result: Result,
    ) -> None:
        """Every replica has succeeded. Only here is anything of the user's touched."""
        tracked, original, (_, stored, entries) = replies[0].tracked, group.original, result.value
        self.last_report = report = tracked and tracked.report
        fraction = 1.0 if report is None else report.split_fraction
        if report and fraction < _LEAST_SPLIT_FRACTION and not scattered.arguments.may_have_one_row():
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
            group.commit(result.edits)
            if stored:
                group.queue(self._manager.stored.write(stored, original))
        for number, changed in entries.items():
            update_entries(scattered.containers[number], changed)
        status = self._status
        self._status = Status(
            status.devices, (), status.split_calls + 1, status.whole_calls, scattered.rows, None, fraction
        )
        inputs = [*compress(original.weights, graph.trainable), *_inputs_to_attach(scattered, replies)]
        same: dict[int, Tensor] = {}
        for whole in result.survivors:  # Whatever holds replica 0's tensor then holds the whole batch's.
            assert graph.tape is not None
            swap_tensors(same.setdefault(id(whole), graph.tape.survivors.pop(0)), whole)
        outputs = [same.get(id(tensor), tensor) for tensor in result.differentiable]
        SplitCall(group, self._turn, graph, inputs).attach(outputs, OutputEdges.of(replies, graph))


def _inputs_to_attach(scattered: ScatteredArguments, replies: Sequence[Forwarded]) -> list[Tensor]:
    """Return the call's inputs. Stored state that the graph does not lead to is detached, as its own may be freed."""
    if not replies[0].reached:
        return scattered.inputs
    given = {id(leaf) for leaf in flatten((scattered.arguments.args, scattered.arguments.kwargs))[0]}
    reached = map(any, zip(*(reply.reached for reply in replies), strict=True))
    return [
        x if is_reached or id(x) in given else x.detach()
        for x, is_reached in zip(scattered.inputs, reached, strict=True)
    ]


def _refuse_circumstances() -> None:
    if transform := active_transform():
        raise CannotSplit(
            f"it was called under {transform}, which cannot reach a worker", "SplitCall abreast.release(model) first."
        )
    if has_global_module_hooks():
        raise CannotSplit("a hook on all modules is registered, which would see only one share", "Remove it when done.")
