"""A call of a parallelized model runs through this file, from top to bottom.

It is a transaction. An attempt scatters the arguments, runs the replicas and gathers their result, and changes nothing
of the user's. Only a successful one is committed. If none succeeds, the plain model runs on the whole batch.
"""

import logging
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn

from ._autograd.node import SplitCall
from ._batch.arguments import Arguments, Batch, ScatteredArguments
from ._batch.dims import stated_gathers
from ._batch.entries import update_entries
from ._batch.row_axes import Guess
from ._batch.scattering import scatter_tracked
from ._choice.chooser import Chooser
from ._choice.shortcut import Choice, Inside
from ._errors import (
    CannotSplit,
    NotSplitWarning,
    is_out_of_memory,
    nothing_to_split,
    stray_tensor,
    summarize,
    users_line_in,
    users_stack_level,
)
from ._integrations.transformers import generating_methods
from ._model.bypass import Bypass, count_weights
from ._model.overrides import Overrides
from ._model.reference import ModelReference
from ._model.slot_table import SlotState
from ._options import TIMEOUT, Method, Options
from ._replica.messages import EntryPoint, Forwarded
from ._replica.tracked import suspect_replica
from ._replica_group.backoff import Backoff
from ._replica_group.graph import Graph, OutputEdges
from ._replica_group.group import ForwardPass, ReplicaGroup
from ._replica_group.lock import CallLock
from ._replica_group.manager import ReplicaManager
from ._replica_group.results import Result, gather_result, inputs_reached
from ._replica_group.untracked_results import OUTPUT, UntrackedReplies
from ._sharding.collectives import current_communicator
from ._sharding.placement import share_sizes
from ._sharding.work import WorkReport
from ._status import Status
from ._system.allocator import return_freed_memory
from ._system.interrupts import run_interruptibly
from ._torch.compilers import Compiler
from ._torch.phases import phase
from ._torch.private import active_transform, has_global_module_hooks, is_tracing, swap_tensors
from ._torch.rng import RngState, advance
from ._workers.launcher import Launcher
from ._workers.local_launcher import LocalLauncher

_MOST_ATTEMPTS = 12
_LEAST_SPLIT_FRACTION = 0.5
_LEAST_WATCHED_WEIGHTS = 250_000
"""With `devices=None`, nothing is lost by bypassing a smaller model, and watching its layers would slow it down."""

_log = logging.getLogger("abreast")


class _Attempt(NamedTuple):
    """This is an attempt at a call in which every replica has succeeded."""

    group: ReplicaGroup
    scattered: ScatteredArguments
    forward: ForwardPass
    result: Result


class Engine:
    """An engine takes the calls of one parallelized model, and runs each on the replicas or, failing that, whole."""

    def __init__(
        self, model: nn.Module, launcher: Launcher, options: Options, timeout: float = TIMEOUT, chooses: bool = False
    ) -> None:
        """With `chooses`, the launcher's devices are only on offer, and each call gets as many as pay off."""
        self.options = options
        self.has_workers = len(launcher.devices) > launcher.in_process_replicas
        self.own_dropout = True
        """Whether each replica draws its own dropout masks. `check` turns that off, to compare results."""
        self.last_report: WorkReport | None = None
        self._name = type(model).__name__
        self._device = launcher.model_device
        names = dict.fromkeys(["forward", *options.methods, *generating_methods(model)])
        self._methods = {name: Method(model, name, options) for name in names}
        self._status = Status(launcher.devices)
        self._lock = CallLock()
        self._backoff = Backoff()
        self._launcher = launcher
        self._thread, self._chooser = Inside(), None
        if chooses and isinstance(launcher, LocalLauncher):
            self._chooser = Chooser(launcher.devices, self._methods, self._thread)
            launcher = launcher.first(1)
        reference = ModelReference(model)
        self._manager = ReplicaManager(reference, launcher, options.verify, timeout)
        self._warned: set[str] = set()
        self._overrides = Overrides(reference, list(names), self)
        if self._chooser is not None:
            self._overrides.stays_plain = self._chooser.shortcut.takes
        is_small = self._chooser is not None and count_weights(model) < _LEAST_WATCHED_WEIGHTS
        self._bypass = Bypass(model) if self.has_workers and not is_small else None
        if self.has_workers:
            try:
                (self._manager.adopt_parameters if self._chooser else self._manager.start)()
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
        status, threads = self._chooser.added_to(self._status) if self._chooser else self._status, 0
        if status.last_reason is not None:
            threads = torch.get_num_threads()
        elif status.last_shares:
            threads = self._launcher.threads(len(status.last_shares))[1]
        return replace(status, worker_pids=self._manager.worker_pids, last_threads=threads)

    def release(self) -> None:
        with self._lock.held_unless_forked():
            self._overrides.remove()
            if self._bypass is not None:
                self._bypass.stop()
            self._manager.release()
        return_freed_memory()

    def forget_model(self) -> None:
        if self._bypass is not None:
            self._bypass.stop()
        self._manager.forget_records()

    def choice_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Choice:
        """Return what an engine that chooses would choose for a call."""
        assert self._chooser is not None
        return self._chooser.verdict(self._overrides.model, "forward", args, kwargs).choice

    def batch_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        """Return the arguments with the axes on which a call would divide them."""
        method = self._methods["forward"]
        return method.guesser.guess(Arguments(args, kwargs, {}, method.parameters)).batch

    def __call__(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Compiler | None) -> Any:
        if (bypass := self._bypass) is not None:
            bypass.note_model_call(is_training=torch.is_grad_enabled())
        if current_communicator() is not None or self._thread.runs_whole:
            return self._overrides.plain_method(method)(*args, **kwargs)
        model, replicas = self._overrides.model, len(self._status.devices)
        name, weight = next(model.named_parameters("self"), ("", None))
        device = self._device if weight is None else weight.device
        has_moved = device != self._device
        if self._chooser and not has_moved and (replicas := self._chooser.choose(model, method, args, kwargs)) == 1:
            return self._run_plain(method, args, kwargs, compiler)
        entry, arguments = EntryPoint(method, compiler), Arguments(args, kwargs, {}, self._methods[method].parameters)
        try:
            if has_moved:  # Or the arguments, which have moved with it, would get the blame.
                raise stray_tensor(name, device, self._device)
            return run_interruptibly(self._run_split, entry, arguments, replicas)
        except CannotSplit as error:
            obstacle = error.without_traceback()
        return self._run_whole(entry, arguments, obstacle, device)

    def _run_plain(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Compiler | None) -> Any:
        """Run a call for which the plain model was chosen. Further ones like it take the chooser's shortcut."""
        if (bypass := self._bypass) is not None:  # Its watchers would cost more than all the rest, on every layer.
            self._bypass = None
            bypass.stop()
        plain = self._overrides.plain_method(method)
        self._thread.runs_whole = method != "forward"  # As on the shortcut.
        try:
            return (compiler(plain) if compiler else plain)(*args, **kwargs)
        finally:
            self._thread.runs_whole = False

    def _run_split(self, entry: EntryPoint, arguments: Arguments, replicas: int) -> Any:
        """Run the call on the replicas, and again for as long as a failed attempt teaches something about the model."""
        self._refuse_circumstances(entry, arguments)
        guesser = self._methods[entry.method].guesser
        with self._lock.held(), phase("forward"):
            if replicas > self._manager.replicas and isinstance(self._launcher, LocalLauncher):
                self._manager.grow(self._launcher.first(replicas))
            for attempts_left in reversed(range(_MOST_ATTEMPTS)):
                with phase("watching"):
                    if self._manager.catch_up(entry.method, arguments):
                        self._backoff.clear()
                state = self._manager.slots.state()
                guess = guesser.guess(arguments._replace(state=state.carried))
                if guess.batch.rows < 2:
                    raise nothing_to_split()
                kind = entry.method, guess.kind, torch.is_grad_enabled()
                self._backoff.raise_if_pausing(kind)
                try:
                    output = self._commit(self._attempt(entry, guess, state, replicas))
                except CannotSplit as obstacle:
                    _log.debug("%s: an attempt was abandoned: %s", self._name, obstacle.cause)
                    lesson = obstacle.lesson if attempts_left else None
                    if lesson and lesson.batch_size is not None:
                        guesser.learn(guess, lesson.batch_size)
                    has_learnt = lesson is not None and self._manager.learn(lesson)
                    if not self._backoff.allows_another(kind, obstacle, has_learnt):
                        raise
                else:
                    self._backoff.note_success(kind)
                    return output
        raise AssertionError

    def _refuse_circumstances(self, entry: EntryPoint, arguments: Arguments) -> None:
        if transform := active_transform():
            cause = f"it was called under {transform}, which cannot reach a worker"
            raise CannotSplit(cause, "Call abreast.release(model) first.")
        if has_global_module_hooks():
            cause = "a hook on all modules is registered, which would see only one share"
            raise CannotSplit(cause, "Remove it when done.")
        if not self.has_workers:
            raise nothing_to_split()
        if entry.method != "forward":
            self._overrides.refuse_wrappers(entry.method)
        arguments.refuse_unusual_leaves(self._device)

    def _attempt(self, entry: EntryPoint, guess: Guess, state: SlotState, replicas: int) -> _Attempt:
        group, method = self._manager.current_group(), self._methods[entry.method]
        rows, rng = share_sizes(guess.batch.rows, replicas), RngState.capture(self._device)
        try:
            if method.is_tracked and len(rows) > 1:
                scattered = scatter_tracked(guess.batch, rows)
                forward = self._run_tracked(group, entry, guess, scattered, state, rng)
                with phase("joining"):
                    result = gather_result(group.record, scattered, forward.replies, forward.written)
                stated_gathers(method.out_dims, result.output, (OUTPUT,))  # It is not needed, but must fit.
            else:
                scattered = guess.batch.scatter_untracked(rows)
                forward = group.forward(entry, scattered, state, None, [rng, *rng.seeds(range(1, len(rows)))])
                with phase("joining"):
                    result = UntrackedReplies(group.record, guess.batch, rows, forward.replies).gather(method.out_dims)
        except BaseException:
            rng.restore(self._device)
            raise
        return _Attempt(group, scattered, forward, result)

    def _run_tracked(
        self,
        group: ReplicaGroup,
        entry: EntryPoint,
        guess: Guess,
        scattered: ScatteredArguments,
        state: SlotState,
        rng: RngState,
    ) -> ForwardPass:
        tracking = group.tracking(scattered.rows, tuple(guess.alternatives), self.own_dropout)
        try:
            return group.forward(entry, scattered, state, tracking, [rng] * len(scattered.rows))
        except Exception as error:
            if (rank := suspect_replica(error)) is None:
                raise
            rng.restore(self._device)
            _blame(error, rank, group.error_on_whole_batch(entry, guess.batch, state, rng))

    def _commit(self, attempt: _Attempt) -> Any:
        """Make a successful attempt count, and return its output. Only here is anything of the user's touched."""
        group, scattered, (replies, _, tapes, trainable, kind), result = attempt
        self._note_split_call(scattered, replies)
        if replies[0].rng is not None:
            replies[0].rng.restore(self._device)
        if drew := [reply.drew for reply in replies if reply.drew]:
            advance([*map(any, zip(*drew, strict=True))], self._device)
        self._manager.commit(result.edits, result.stored)
        for number, changed in result.entries.items():
            update_entries(scattered.containers[number], changed)

        same: dict[int, Tensor] = {}
        for survivor, whole in result.survivors:  # Whatever holds replica 0's tensor then holds the whole batch's.
            swap_tensors(same.setdefault(id(whole), survivor), whole)
        outputs = [same.get(id(tensor), tensor) for tensor, _ in result.differentiable]
        placements = [placement for _, placement in result.differentiable]
        has_backward_code = replies[0].tracked is not None and replies[0].tracked.has_backward_code
        graph = Graph(tapes, trainable, scattered.rows, scattered.placements, placements, kind, has_backward_code)
        inputs = [*compress(group.record.weights, trainable), *inputs_reached(scattered, replies)]
        SplitCall(group, self._lock, graph, inputs).attach(outputs, OutputEdges.of(replies, placements))
        return result.output

    def _note_split_call(self, scattered: ScatteredArguments, replies: Sequence[Forwarded]) -> None:
        self.last_report = report = replies[0].tracked and replies[0].tracked.report
        fraction = 1.0 if report is None else report.split_fraction
        if report and fraction < _LEAST_SPLIT_FRACTION and not scattered.arguments.may_have_one_row():
            line, explanation = report.blame()
            self._warn(line, f"Every replica of {self._name} repeats {1 - fraction:.0%} of the work. {explanation}")
        _log.debug("%s: split into shares %s, with %.2f of the work divided", self._name, scattered.rows, fraction)
        before = self._status
        self._status = Status(
            before.devices, (), before.split_calls + 1, before.whole_calls, scattered.rows, None, fraction
        )

    def _run_whole(self, entry: EntryPoint, arguments: Arguments, obstacle: CannotSplit, device: torch.device) -> Any:
        _log.debug("%s: runs whole: %s", self._name, obstacle.cause)
        before, is_traced = self._status, is_tracing()
        shares: tuple[int, ...] = ()
        if not is_traced:  # Under a trace, comparing sizes warns.
            with suppress(CannotSplit):
                shares = (self._methods[entry.method].guesser.guess(arguments).batch.rows,)
        self._status = Status(before.devices, (), before.split_calls, before.whole_calls + 1, shares, str(obstacle))
        is_expected = not (obstacle.way_out and self.has_workers) or (not is_traced and arguments.may_have_one_row())
        plain, self._thread.runs_whole = self._overrides.plain_method(entry.method), True
        try:
            output = (entry.compiler(plain) if entry.compiler else plain)(*arguments.args, **arguments.kwargs)
        except Exception:
            self._backoff.clear()  # The failures have said more about that batch than about the model.
            raise
        finally:
            self._thread.runs_whole = False
        if not is_expected:  # Only now: if the plain model fails too, its error is all that the user needs.
            name = self._name + ("" if entry.method == "forward" else f".{entry.method}")
            self._warn(obstacle.cause, f"{name} ran whole on {device}: {obstacle}")
        return output

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            warnings.warn(message, NotSplitWarning, stacklevel=users_stack_level())
            self._warned.add(cause)  # Not reached if the user has made the warning an error.


def _blame(error: Exception, rank: int, on_whole_batch: Exception | None) -> NoReturn:
    """Raise what the plain model raises. If that is nothing, a replica's `error` is not the user's."""
    if on_whole_batch is None:
        raise CannotSplit(
            f"at {users_line_in(error)}, forward() raises on a share or in a worker, but not on the whole batch",
            "If a function there needs a plain tensor and treats each row by itself, call abreast.rowwise(function) "
            "in its place. If it reads what was set in an imported module at run time, store that on the model.",
            summarize(error),
        )
    try:
        # If both are of one kind, the worker's says which replica has the rows that are to blame.
        is_alike = rank and type(on_whole_batch) is type(error)
        # A batch that is too large for one device never gets as far as the mistake.
        raise error if is_alike or is_out_of_memory(on_whole_batch) else on_whole_batch from None
    finally:
        del error, on_whole_batch  # Or this frame and the traceback would hold each other, and the workers.
