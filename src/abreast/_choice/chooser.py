"""The chooser says how many replicas a call gets. That follows from the call, the model and the machine alone."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from .._batch.arguments import Arguments
from .._batch.row_axes import RowAxisGuesser
from .._errors import CannotSplit, is_out_of_memory, summarize
from .._options import Method
from .._replica_group.lock import CallLock
from .._status import Status
from .._torch.private import active_transform, has_global_module_hooks, is_tracing
from . import costs
from .kinds import Sizes, examples, options_of, rounded, rounded_shape
from .outline import Outline
from .shortcut import Choice, Inside, PlainShortcut, Verdict, remember
from .trial import Trial, run_trial

_log = logging.getLogger("abreast")


_ONE_DEVICE = Choice.plain("there is only one core or GPU")
_ONE_ROW = Choice.plain("the batch has no two rows")
_SMALL = Choice.plain("the call's kernels are too small to gain from replicas")
_INTERCEPTED = Choice.plain("the call is being traced, transformed or hooked")
_IRREGULAR = Choice.plain(
    "the call draws random numbers, and its work does not follow from its sizes, so that a resumed run might get "
    "another choice. Pass devices to split it"
)


class Chooser:
    """A chooser makes the choices for one model, and remembers them only to save time."""

    def __init__(
        self, devices: Sequence[torch.device], methods: Mapping[str, Method], lock: CallLock, inside: Inside
    ) -> None:
        self.shortcut = PlainShortcut(inside)
        self._offered, self._is_on_cpu = len(devices), devices[0].type == "cpu"
        self._methods, self._lock = methods, lock
        self._outline: Outline | None = None
        self._choices: dict[Hashable, Choice] = {}
        self._rounded: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._row_places: dict[Hashable, tuple[int, int]] = {}
        self._last_tried: Hashable = None

    def choose(self, model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Return the number of replicas for a call. If that is 1, the call counts as one of the plain model's."""
        self.shortcut.last = verdict = self.verdict(model, method, args, kwargs)
        if verdict.choice.replicas == 1:
            self.shortcut.plain_calls += 1
            if method == "forward":
                self.shortcut.remember(args, kwargs, verdict)
        return verdict.choice.replicas

    def verdict(self, model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        if is_tracing():
            return Verdict(_INTERCEPTED, ())
        if (outline := self._outline) is None or not outline.is_current():
            outline = self._outline = Outline(model)
            self._rounded.clear()
            self.shortcut.clear()
        sizes = Sizes(args, kwargs)
        shares = self._rows_to_show(method, args, kwargs, sizes.shapes)
        if self._offered == 1:
            return Verdict(_ONE_DEVICE, shares, outline)
        # No layer is likely to be applied at more places than this, such as tokens or pixels.
        places = max(sizes.indices, sizes.features // outline.narrowest)
        if not self._is_on_cpu:
            return Verdict(self._for_gpus(2 * places * outline.total), shares, outline)
        elements = max(places * outline.widest, sizes.features)
        if max(2 * places * outline.largest * costs.PRODUCT_OPERATION, elements * costs.ELEMENT) < costs.LEAST_KERNEL:
            return Verdict(_SMALL, shares, outline)

        shapes = [self._rounded.get(shape) or self._round(shape, outline) for shape in sizes.shapes]
        settings = outline.settings(model)
        kind = method, settings, *kwargs, *shapes, options_of((*args, *kwargs.values()))
        if (choice := self._choices.get(kind)) is None:
            if active_transform() or has_global_module_hooks():
                return Verdict(_INTERCEPTED, shares)
            with self._lock.held_unless_forked():
                choice = self._choices.get(kind) or self._for_cores(model, method, args, kwargs, outline)
                _log.debug("%s: for a new kind of call, %s", type(model).__name__, choice.reason)
                remember(self._choices, kind, choice)
                self._last_tried = kind
        return Verdict(choice, shares, outline, settings)

    def note_failure(self) -> None:
        """Forget the last trial after a call has raised, since a bad call must not speak for its kind."""
        self._choices.pop(self._last_tried, None)
        self._last_tried = None
        self.shortcut.clear()

    def added_to(self, status: Status) -> Status:
        """Complete an engine's status, which lacks the calls for which the plain model was chosen."""
        if (last := self.shortcut.last) is None:
            return status
        if last.choice.replicas == 1:
            status = replace(status, last_shares=last.shares, last_reason=last.choice.reason, last_split_fraction=0.0)
        return replace(
            status, whole_calls=status.whole_calls + self.shortcut.plain_calls, last_choice=last.choice.reason
        )

    def _round(self, shape: tuple[int, ...], outline: Outline) -> tuple[int, ...]:
        remember(self._rounded, shape, result := rounded_shape(shape, outline.known_sizes))
        return result

    def _rows_to_show(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: list[tuple[int, ...]]
    ) -> tuple[int, ...]:
        """Read the rows where the first call with as many axes had them. That call also has `in_dims` checked."""
        if (place := self._row_places.get(key := (method, *map(len, shapes)))) is None:
            place = next(((index, 0) for index, shape in enumerate(shapes) if shape), (-1, 0))
            with suppress(CannotSplit):
                options = self._methods[method]
                batch = options.guesser.guess(Arguments(args, kwargs, {}, options.parameters)).batch
                leaf, axis = next(
                    (it for it in zip(batch.leaves, batch.axes, strict=True) if it[1] is not None), (0, 0)
                )
                if isinstance(leaf, Tensor) and isinstance(axis, int) and batch.rows > 1 and leaf.shape in shapes:
                    place = shapes.index(leaf.shape), axis
            remember(self._row_places, key, place)
        return () if place[0] < 0 else (shapes[place[0]][place[1]],)

    def _for_gpus(self, operations: int) -> Choice:
        """A trial on made-up values could trip an assertion on the GPU, so only the sizes count here."""
        if (replicas := min(self._offered, int(operations // costs.GPU_SHARE))) < 2:
            return _SMALL
        return Choice(replicas, f"{replicas} replicas were chosen, since the call seems to have work for so many GPUs")

    def _for_cores(
        self, model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], outline: Outline
    ) -> Choice:
        options = self._methods[method]
        arguments = Arguments(args, kwargs, {}, options.parameters)
        try:
            # A new guesser, since what the method's own has learnt is history.
            rows = RowAxisGuesser(options.in_dims, options.is_tracked).guess(arguments).batch.rows
            if rows < 2 or arguments.may_have_one_row():
                return _ONE_ROW
            arguments.refuse_unusual_leaves(torch.device("cpu"))
        except CannotSplit as obstacle:
            return Choice.plain(obstacle.cause)
        try:
            trial, is_regular = _best_trial(model, method, arguments, outline, rows)
        except Exception as error:  # The plain model needs no copy, so this must not stop the call.
            if is_out_of_memory(
                error
            ):  # A choice that followed from it would be remembered, and could not be repeated.
                raise
            return Choice.plain(error.cause if isinstance(error, CannotSplit) else f"a trial raised {summarize(error)}")
        if not trial.calls:
            return _SMALL

        threads = min(self._offered, torch.get_num_threads())
        # torch leaves out the second thread of each core, which adds little to its kernels.
        has_all_cores = (threads, self._offered) == (psutil.cpu_count(logical=False), psutil.cpu_count())
        cores = threads if has_all_cores else self._offered
        work = trial.work(rounded(rows, outline.known_sizes) if is_regular else rows, options.is_tracked)
        gains = costs.speed_ups(work, cores, threads)
        if (replicas := costs.best_count(gains)) == 1:
            return Choice.plain(f"replicas would reach an estimated {max(gains.values(), default=1):.2f}x its speed")
        if trial.draws and not is_regular:
            return _IRREGULAR
        return Choice(
            replicas,
            f"{replicas} replicas were chosen, for an estimated {gains[replicas]:.2f}x the plain model's speed",
        )


def _best_trial(model: nn.Module, method: str, arguments: Arguments, outline: Outline, rows: int) -> tuple[Trial, bool]:
    """Return the trial that got furthest, and whether it was of an example that stands for the whole kind."""
    trials = []
    for args, kwargs in examples(arguments.args, arguments.kwargs, outline.known_sizes, rows):
        trials.append((run_trial(model, method, args, kwargs), True))
        if not trials[-1][0].has_failed:
            return trials[-1]
    trials.append((run_trial(model, method, arguments.args, arguments.kwargs), False))
    return max(trials, key=lambda pair: (not pair[0].has_failed, len(pair[0].calls)))
