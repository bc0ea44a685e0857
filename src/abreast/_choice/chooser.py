"""The chooser says how many replicas a call gets. That follows from the call, the model and the machine alone."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import psutil
import torch
from torch import nn

from .._batch.arguments import Arguments, Batch
from .._batch.row_axes import RowAxisGuesser
from .._errors import CannotSplit
from .._options import Method
from .._status import Status
from .._system.interrupts import run_interruptibly
from .._torch.modes import active_transform
from . import costs
from .estimate import estimate
from .outline import Outline
from .shortcut import Choice, Inside, PlainShortcut, Verdict, remember
from .sizes import CallSizes

_log = logging.getLogger("abreast")

_ONE_DEVICE = Choice.plain("there is only one core or GPU")
_ONE_ROW = Choice.plain("the batch has no two rows")
_SMALL = Choice.plain("the call's kernels are too small to gain from replicas")
_INTERCEPTED = Choice.plain("the call is being traced or transformed")


class Chooser:
    """The maker of one model's choices. It remembers them only to save time, so threads need not take turns."""

    def __init__(self, devices: Sequence[torch.device], methods: Mapping[str, Method], inside: Inside) -> None:
        self.shortcut = PlainShortcut(inside)
        self._offered, self._is_on_cpu = len(devices), devices[0].type == "cpu"
        self._methods = methods
        # The methods' own guessers learn from split calls, which would give the choice a history.
        self._guessers = {name: RowAxisGuesser(it.in_dims, it.is_tracked) for name, it in methods.items()}
        self._known: tuple[Outline, dict[Hashable, Choice]] | None = None

    def choose(self, model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Return the number of replicas for a call. If that is 1, the call counts as one of the plain model's."""
        self.shortcut.last = verdict = self.verdict(model, method, args, kwargs)
        if verdict.choice.replicas == 1:
            self.shortcut.plain_calls += 1
            if method == "forward":
                self.shortcut.remember(args, kwargs, verdict)
        return verdict.choice.replicas

    def verdict(self, model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """Return the choice for a call, without counting it. Raise if `in_dims` does not fit the arguments."""
        if active_transform(count_hooks=False):
            return Verdict(_INTERCEPTED, ())
        if (known := self._known) is None or not known[0].is_current(model):
            known = self._known = Outline(model), {}
            self.shortcut.clear()
        (outline, choices), options = known, self._methods[method]
        settings = outline.settings(model)
        arguments = Arguments(args, kwargs, options.parameters)
        try:
            batch = self._guessers[method].guess(arguments).batch
        except CannotSplit as obstacle:
            return Verdict(Choice.plain(obstacle.cause), (), outline, settings)

        choice: Choice | None
        if self._offered == 1:
            choice = _ONE_DEVICE
        elif batch.rows < 2 or arguments.may_have_one_row():
            choice = _ONE_ROW
        elif (choice := choices.get(key := (method, sizes := self._sizes(batch, method, outline), settings))) is None:
            work = run_interruptibly(estimate, outline, model.training, sizes, options.is_tracked)
            remember(choices, key, choice := self._for_cores(work) if self._is_on_cpu else self._for_gpus(work))
            _log.debug("%s: for a call of new sizes, %s", type(model).__name__, choice.reason)
        return Verdict(choice, (batch.rows,), outline, None if choice in (_SMALL, _ONE_ROW, _ONE_DEVICE) else settings)

    def _sizes(self, batch: Batch, method: str, outline: Outline) -> CallSizes:
        sizes = CallSizes.of(batch, method)
        first = next((it.cls for it in outline.layers if it.weights), nn.Module)
        return sizes if self._is_on_cpu else sizes.with_length(costs.USUAL_LENGTH, issubclass(first, nn.Conv1d))

    def added_to(self, status: Status) -> Status:
        """Complete an engine's status, which lacks the calls for which the plain model was chosen."""
        if (last := self.shortcut.last) is None:
            return status
        if last.choice.replicas == 1:
            status = replace(status, last_shares=last.shares, last_reason=last.choice.reason, last_split_fraction=0.0)
        return replace(
            status, whole_calls=status.whole_calls + self.shortcut.plain_calls, last_choice=last.choice.reason
        )

    def _for_gpus(self, work: costs.Work) -> Choice:
        """Choose one GPU or all, so that the workers never have to be replaced by more."""
        if (gain := costs.speed_up_on_gpus(work, self._offered)) < costs.LEAST_GPU_GAIN:
            return Choice.plain(f"all GPUs would reach an estimated {gain:.2f}x its speed")
        return Choice(self._offered, f"all GPUs were chosen, for an estimated {gain:.2f}x the plain model's speed")

    def _for_cores(self, work: costs.Work) -> Choice:
        if work.longest_kernel < costs.LEAST_KERNEL:
            return _SMALL
        threads = min(self._offered, torch.get_num_threads())
        # torch leaves out the second thread of each core, which adds little to its kernels.
        has_all_cores = threads < self._offered == psutil.cpu_count() and threads == psutil.cpu_count(logical=False)
        gains = costs.speed_ups(work, threads if has_all_cores else self._offered, threads)
        if (replicas := costs.best_count(gains)) == 1:
            return Choice.plain(f"replicas would reach an estimated {max(gains.values(), default=1):.2f}x its speed")
        return Choice(
            replicas,
            f"{replicas} replicas were chosen, for an estimated {gains[replicas]:.2f}x the plain model's speed",
        )
