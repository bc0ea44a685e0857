"""A call of a parallelized model runs through this file, from top to bottom.

The engine guesses where the arguments have their rows, and runs the user's method once, under a controller.
"""

import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ._batch.arguments import Arguments, Batch
from ._batch.dims import stated_gathers
from ._batch.library_batches import is_library_batch
from ._batch.placing import placements_of
from ._batch.row_axes import Guess
from ._choice.chooser import Chooser
from ._choice.shortcut import Choice, Inside
from ._controller import interceptions, large_outputs, rowwise
from ._controller.controller import Controller
from ._controller.escapes import Escapes
from ._controller.graphs import split_graph
from ._controller.joining import Misfit
from ._controller.journal import Journal
from ._controller.on_shares import CallOnShares
from ._controller.replicas import Replicas
from ._controller.sessions import current, saving_under
from ._errors import CannotSplit, NotSplitWarning, nothing_to_split, users_stack_level
from ._integrations.lightning import is_summarizing, step_methods
from ._integrations.transformers import generating_methods
from ._model.bypass import Bypass, count_weights
from ._model.overrides import Overrides
from ._model.reference import ModelReference
from ._model.traced_calls import TracedCall
from ._options import TIMEOUT, Method, Options
from ._sharding.collectives import current_communicator
from ._sharding.context import Division
from ._sharding.placement import Partition, share_sizes
from ._sharding.work import WorkReport
from ._status import Status
from ._system.allocator import return_freed_memory
from ._system.caches import remembering
from ._system.interrupts import run_interruptibly, run_uninterrupted
from ._torch.autograd import saved_tensor_hooks
from ._torch.compilers import Compiler
from ._torch.modes import active_transform, is_tracing
from ._torch.modules import compiled_from
from ._torch.phases import phase
from ._workers.launcher import Launcher
from ._workers.local_launcher import LocalLauncher

_LEAST_SPLIT_FRACTION = 0.5
_LEAST_WATCHED_WEIGHTS = 250_000
"""With `devices=None`, nothing is lost by bypassing a smaller model, and watching its layers would slow it down."""
_AFTER_A_MOVE = "Keep all of the model on one device, and call parallelize() again after moving it."

_log = logging.getLogger("abreast")


class _RunWhole(Exception):
    """The signal that a call is to run whole. Unlike a `CannotSplit`, it cannot come from the user's code."""


class _ModelCall(NamedTuple):
    """One call of a model's method, with the `torch.compile` options that it was made under."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    compiler: Compiler | None = None


class Engine:
    """An engine takes the calls of one parallelized model, and runs each split or, failing that, whole."""

    def __init__(
        self, model: nn.Module, launcher: Launcher, options: Options, timeout: float = TIMEOUT, chooses: bool = False
    ) -> None:
        """With `chooses`, the launcher's devices are only on offer, and each call gets as many as pay off."""
        self.options = options
        self.has_workers = len(launcher.devices) > launcher.caller_has_rows
        self.own_dropout = True
        """Whether each replica draws its own dropout masks. `check` turns that off, to compare results."""
        self.last_report: WorkReport | None = None
        self.on_move: Callable[[nn.Module], Engine | None] | None = None
        """If the model has been moved to another device, this may return an engine to take the place of this one."""
        self._name, self._device, self._timeout = type(model).__name__, launcher.model_device, timeout
        names = dict.fromkeys(["forward", *options.methods, *generating_methods(model), *step_methods(model)])
        self._methods = {name: Method(model, name, options) for name in names}
        self._status = Status(launcher.devices)
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._launcher = launcher
        self._thread, self._chooser = Inside(), None
        if chooses and isinstance(launcher, LocalLauncher):
            self._chooser = Chooser(launcher.devices, self._methods, self._thread)
            launcher = launcher.first(1)
        self._replicas = Replicas(launcher, timeout)
        self._escapes = {name: Escapes() for name in names}
        self._known_to_run: set[tuple[str, bool]] = set()
        self._warned: set[str] = set()
        self._overrides = Overrides(ModelReference(model), self)
        if self._chooser is not None:
            self._overrides.stays_plain = self._chooser.shortcut.takes
        self._bypass: Bypass | None = None
        try:
            if self.has_workers and self._chooser is None:
                self._replicas.team()  # The workers import torch while the user sets up the rest.
            run_uninterrupted(self._take_over, model)
        except BaseException:
            self.release()
            raise

    def _take_over(self, model: nn.Module) -> None:
        rowwise.hand_back(model)
        self._overrides.install([*self._methods])
        if self.has_workers:
            if self._chooser is None or count_weights(model) >= _LEAST_WATCHED_WEIGHTS:
                self._bypass = Bypass(model, self.options.methods)
            self._replicas.adopt_parameters(model)
            return_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @staticmethod
    def of(model: nn.Module) -> "Engine | None":
        """Return the engine of a parallelized model, or of one that `torch.compile` has wrapped since."""
        overrides = Overrides.of(model) or Overrides.of(compiled_from(model))
        return overrides.handler if overrides and isinstance(overrides.handler, Engine) else None

    def status(self) -> Status:
        status, threads = self._chooser.added_to(self._status) if self._chooser else self._status, 0
        if status.last_reason is not None:
            threads = torch.get_num_threads()
        elif status.last_shares:
            threads = self._launcher.threads(len(status.last_shares))[1]
        if (bypass := self._bypass) is not None:
            status = replace(status, bypassed_fraction=bypass.fraction)
            if bypass.reason is not None:
                fraction = status.last_split_fraction * (1 - bypass.fraction)
                status = replace(status, last_reason=bypass.reason, last_split_fraction=fraction)
        return replace(status, worker_pids=self._replicas.worker_pids, last_threads=threads)

    def release(self) -> None:
        # A forked child never takes the lock, since another thread may have held it at the fork.
        with self._lock if os.getpid() == self._pid else nullcontext():
            self._replicas.gather_large_outputs()
            run_uninterrupted(self._hand_back)
        return_freed_memory()

    def _hand_back(self) -> None:
        # That can be interrupted. Until it is done the model stays ours, so that a second call can finish the job.
        self._replicas.release(model := self._overrides.model)
        self._overrides.remove()
        if self._bypass is not None:
            self._bypass.stop()
        if rowwise.is_marked(model):
            rowwise.take_over(model)

    def forget_model(self) -> None:
        if self._bypass is not None:
            self._bypass.stop()
        self._replicas.forget_model()

    def choice_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Choice:
        """Return what an engine that chooses would choose for a call."""
        assert self._chooser is not None
        return self._chooser.verdict(self._overrides.model, "forward", args, kwargs).choice

    def batch_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        """Return the arguments with the axes on which a call would divide them."""
        return self._guess(_ModelCall("forward", args, kwargs)).batch

    def _guess(self, call: _ModelCall) -> Guess:
        method, is_training = self._methods[call.name], self._overrides.model.training
        return method.guessers[is_training].guess(Arguments(call.args, call.kwargs, method.parameters))

    def __call__(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Compiler | None) -> Any:
        bypass = self._bypass
        with bypass.in_model_call() if bypass is not None and bypass.watches_gradients else nullcontext():
            return self._dispatch(name, args, kwargs, compiler)

    def _dispatch(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Compiler | None) -> Any:
        if current.controller is not None or current_communicator() is not None or self._thread.runs_whole:
            return self._method(name, compiler)(*args, **kwargs)
        model, call = self._overrides.model, _ModelCall(name, args, kwargs, compiler)
        path, weight = next(model.named_parameters("self"), ("", None))
        device, replicas = self._device if weight is None else weight.device, len(self._status.devices)
        if device != self._device and self.on_move is not None and (engine := self.on_move(model)) is not None:
            return engine(*call)
        if self._chooser and device == self._device and (replicas := self._chooser.choose(model, *call[:3])) == 1:
            if (bypass := self._bypass) is not None:  # Its watchers would cost more than all the rest, on every layer.
                self._bypass = None
                bypass.stop()
            return self._run_plain(call, runs_whole=name != "forward")  # As on the chooser's shortcut.

        try:
            try:
                if device != self._device:  # Or the arguments, which have moved with it, would get the blame.
                    raise CannotSplit(f"{path} is on {device}, but the model was on {self._device}", _AFTER_A_MOVE)
                guess = self._splittable(call)
            except CannotSplit as error:
                raise _RunWhole(error.without_traceback()) from None
            with self._turn(), phase("forward"):
                return run_interruptibly(self._run_split, call, guess, replicas)
        except _RunWhole as signal:
            (obstacle,) = signal.args
        return self._run_whole(call, obstacle, device)

    def _method(self, name: str, compiler: Compiler | None) -> Callable[..., Any]:
        plain = self._overrides.plain_method(name)
        if isinstance(compiler, TracedCall) or (compiler is not None and not rowwise.is_marked(self._overrides.model)):
            return compiler(plain)
        return partial(rowwise.call_module, self._overrides.model, plain) if name == "forward" else plain

    def _splittable(self, call: _ModelCall) -> Guess:
        """Return where a call has its rows, or raise `CannotSplit`."""
        if is_tracing() and torch.onnx.is_in_onnx_export():
            raise CannotSplit("it was being exported", "")
        if transform := active_transform(count_hooks=saving_under(saved_tensor_hooks()) is None):
            way_out = "" if is_summarizing() else "Call abreast.release(model) first."
            raise CannotSplit(f"it was called under {transform}, which cannot reach a worker", way_out)
        if not self.has_workers:
            raise nothing_to_split()
        if os.getpid() != self._pid:
            raise CannotSplit(
                "it was called in a forked child of the process that owns its workers",
                "Call abreast.release(model) in the child, and parallelize it again if you wish.",
            )
        self._escapes[call.name].require_splittable()
        if (guess := self._guess(call)).batch.rows < 2:
            raise nothing_to_split()
        return guess

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Wait for the other threads' calls. One of them may be waiting for this one, so not for ever."""
        if not self._lock.acquire(timeout=self._timeout):
            raise _RunWhole(
                CannotSplit(
                    "another thread's call has kept the workers for longer than the timeout", "Pass a larger one."
                )
            )
        bypass = self._bypass
        try:
            if bypass is not None:
                bypass.is_in_split_call = True
            yield
        finally:
            if bypass is not None:
                bypass.is_in_split_call = False
            self._lock.release()

    def _run_split(self, call: _ModelCall, guess: Guess, replicas: int) -> Any:
        large_outputs.gather_within((call.args, call.kwargs))
        if replicas > len(self._replicas.launcher.devices) and isinstance(self._launcher, LocalLauncher):
            self._replicas.grow(self._launcher.first(replicas))
        model, method, escapes = self._overrides.model, self._methods[call.name], self._escapes[call.name]
        mode = call.name, model.training
        with self._replicas.team().lock:
            weights, layers = self._replicas.prepare(model)
            interceptions.install()
            first_rank, rows = int(not self._launcher.caller_has_rows), share_sizes(guess.batch.rows, replicas)
            controller = Controller(weights, Division((0,) * first_rank + rows, first_rank, self.own_dropout), escapes)
            self._divide(controller, guess.batch)
            taken: list[int] = []
            controller.other_rows = {
                size: partial(self._divide_anew, controller, method, guess, size, taken) for size in guess.alternatives
            }
            journal = controller.journal = Journal(self._device, mode not in self._known_to_run, layers)
            try:
                with controller.following():
                    controller.returned = output = self._call(controller, call, guess.batch)
            except BaseException as error:
                journal.replace_lost()
                if isinstance(error, Exception):
                    self._start_again_if_escaped(escapes, journal, error)
                raise
            finally:
                controller.journal, controller.other_rows = None, {}
            self._start_again_if_escaped(escapes, journal, None)

        self._known_to_run.add(mode)
        if taken and not controller.has_drawn:  # Or the first call's masks would differ from a later one's.
            for is_training in {False, model.training}:
                method.guessers[is_training].learn(guess, taken[0])
        self._note_split_call(controller, guess.batch.arguments)
        return output

    def _divide(self, controller: Controller, batch: Batch) -> None:
        """Tell the controller where the arguments have their rows."""
        partitions: dict[Partition, None] = {}
        for tensor, placement in placements_of(batch, _partition(controller.division.shares)):
            if controller.spec_of(id(tensor)) is None:
                controller.inputs.hint(tensor, placement)
            if placement.axis is not None:
                partitions[placement.partition] = None
        controller.divide(controller.division._replace(partitions=tuple(partitions)))

    def _divide_anew(self, controller: Controller, method: Method, guess: Guess, size: int, taken: list[int]) -> None:
        """Go on with the arguments' rows on another axis, which a layer has shown to be the batch's."""
        controller.other_rows, division = {}, controller.division
        taken.append(size)
        controller.make_all_whole()
        controller.inputs.hints.clear()
        rows = share_sizes(size, len(division.shares) - division.first_rank)
        shares = (0,) * division.first_rank + rows
        controller.divide(division._replace(shares=shares + (0,) * (len(division.shares) - len(shares))))
        self._divide(controller, method.guessers[False].alternative(guess, size))

    def _call(self, controller: Controller, call: _ModelCall, batch: Batch) -> Any:
        (name, args, kwargs, compiler), method = call, self._methods[call.name]
        if isinstance(compiler, TracedCall):
            part = compiler.part
            part.split = part.split or split_graph(part.backend, part.module)
            return part.split(*compiler.values)
        if not method.is_tracked and _can_be_cut(batch):
            division, plain = controller.division, self._overrides.plain_method(name)
            axes = {id(it): axis for it, axis in zip(batch.leaves, batch.axes, strict=True) if axis is not None}
            try:
                with controller.paused():
                    controller.divide(division._replace(is_rowwise=True))
                    on_shares = CallOnShares(controller, plain, args, kwargs, axes, _partition(division.shares))
                    return on_shares.run(method.out_dims)
            except CannotSplit:  # Nothing has run yet, and a tracked call needs nothing of the model's to be sent.
                controller.divide(division)
            except Misfit as misfit:
                assert controller.journal is not None
                method.is_tracked = True
                cause = str(misfit) or "with verify=False, the replicas' parts of the output did not fit together"
                way_out = "Leave out verify=False." if misfit.args else "Give out_dims, or leave out verify=False."
                effects = self._undo(controller.journal, CannotSplit(cause, way_out), None)
                raise _RunWhole(CannotSplit(cause, f"{effects}. {way_out}")) from None
        output = self._method(name, compiler)(*args, **kwargs)
        stated_gathers(method.out_dims, output, ())  # It is not needed, but must fit.
        return output

    def _start_again_if_escaped(self, escapes: Escapes, journal: Journal, error: Exception | None) -> None:
        if (obstacle := escapes.learn(error)) is None:
            return
        effects = self._undo(journal, obstacle, error)
        later = "run whole" if escapes.obstacle else "are split, and give that code whole tensors"
        raise _RunWhole(CannotSplit(obstacle.cause, f"{effects}. Later calls {later}. {obstacle.way_out}")) from None

    def _undo(self, journal: Journal, obstacle: CannotSplit, error: Exception | None) -> str:
        """Prepare for starting a call again, and return what the user has to know of that."""
        if (reason := journal.obstacle()) is not None:
            raise RuntimeError(
                f"This call of {self._name} could not be finished: {obstacle.cause}. It cannot be started again, "
                f"since {reason}. Later calls are prepared for that code. {obstacle.way_out}"
            ) from error
        draws = "" if journal.undo() else ", and drew new random numbers, since another thread was running"
        return f"The call was started again, so the code before that line ran twice{draws}"

    def _note_split_call(self, controller: Controller, arguments: Arguments) -> None:
        self.last_report = report = controller.work.report()
        fraction = 1.0 if controller.division.is_rowwise else report.split_fraction
        shares, before = tuple(filter(None, controller.division.shares)), self._status
        if self._bypass is not None:
            self._bypass.note_model_call(sum(shares), report.divided + sum(report.repeated.values()))
        if len(shares) < 2:  # A layer has shown that the batch has one row, on another axis than was guessed.
            reason = str(nothing_to_split())
            self._status = Status(before.devices, (), before.split_calls, before.whole_calls + 1, shares, reason)
            return
        _log.debug("%s: split into shares %s, with %.2f of the work divided", self._name, shares, fraction)
        self._status = Status(before.devices, (), before.split_calls + 1, before.whole_calls, shares, None, fraction)
        if fraction < _LEAST_SPLIT_FRACTION and not arguments.may_have_one_row():
            line, explanation = report.blame()
            self._warn(line, f"{1 - fraction:.0%} of the work of {self._name} is not divided. {explanation}")

    def _run_plain(self, call: _ModelCall, runs_whole: bool = True) -> Any:
        plain, self._thread.runs_whole = self._overrides.plain_method(call.name), runs_whole
        try:
            return (call.compiler(plain) if call.compiler else plain)(*call.args, **call.kwargs)
        finally:
            self._thread.runs_whole = False

    def _run_whole(self, call: _ModelCall, obstacle: CannotSplit, device: torch.device) -> Any:
        _log.debug("%s: runs whole: %s", self._name, obstacle.cause)
        before, is_traced = self._status, is_tracing()
        shares: tuple[int, ...] = ()
        if not is_traced:  # Under a trace, comparing sizes warns.
            with suppress(CannotSplit):
                shares = (self._guess(call).batch.rows,)
        self._status = Status(before.devices, (), before.split_calls, before.whole_calls + 1, shares, str(obstacle))
        if self._bypass is not None:
            self._bypass.note_model_call(max(shares, default=1))
        may_have_one_row = not is_traced and Arguments(call.args, call.kwargs).may_have_one_row()
        output = self._run_plain(call)  # First: if the plain model fails too, its error is all that the user needs.
        if obstacle.way_out and self.has_workers and not may_have_one_row:
            title = self._name + ("" if call.name == "forward" else f".{call.name}")
            self._warn(obstacle.cause, f"{title} ran whole on {device}: {obstacle}")
        return output

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            warnings.warn(message, NotSplitWarning, stacklevel=users_stack_level())
            self._warned.add(cause)  # Not reached if the user has made the warning an error.


_partition = remembering(256)(Partition.of_shares)


def _can_be_cut(batch: Batch) -> bool:
    """Tell whether plain shares can be made of the arguments. A batch that describes its own rows would be spoilt."""
    return not any(isinstance(it, PackedSequence) or is_library_batch(it) for it in (*batch.leaves, *batch.containers))
