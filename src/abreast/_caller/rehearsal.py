"""Trying a few rows on throwaway replicas, under one layout after another, until a split gives what the whole does."""

import heapq
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cudnn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._batch.arguments import Batch, Layout, sizes_of
from .._batch.dims import Dims
from .._batch.guesses import Guess, Guesses
from .._batch.seams import share_sizes
from .._batch.tree import flatten
from .._errors import Unsuitable
from .._machine.allocator import return_freed_memory
from .._machine.memory import available_memory, available_on_gpu
from .._replica.stage import promoted
from .._streams import preserved
from .._workers.crew import Crew
from .ensemble import Ensemble
from .original import Original
from .plan import Plan
from .sampling import ROWS, roughened, sample_of
from .stored import State
from .trial import Difference, Inconclusive, Trial

_SEARCH_EFFORT = 24
"""The search gives up when all its trials have run this many times as many operations as the longest."""

_TRIAL_OVERHEAD, _SHORT_TRIAL = 10, 500
"""In operations."""

_LEAST_SAVING = 0.1
_MOST_ROWS_TO_TRY_ALL = 64


class _Candidate(NamedTuple):
    """A guess that waits to be tried. The least goes first."""

    is_poor: bool
    lag: float
    """Less for one that was varied from a guess which got further."""
    distance: int
    """From one of the likely guesses."""
    order: int
    guess: Guess


class Rehearsal:
    def __init__(self, crew: Crew, original: Original, state: State, replicas: int, out_dims: Dims) -> None:
        self._crew = crew
        self._original = original
        self._state = state
        self._replicas = replicas
        self._out_dims = out_dims
        self._ensembles: dict[torch.dtype, Ensemble] = {}
        self._last: Trial | None = None

    def run(self, batch: Batch, guesses: Guesses, earlier: Plan | None) -> tuple[Batch, Plan]:
        """A layout, `batch`'s if that will do, and a plan under which the split equals the whole.

        Raises `CannotSplit` if there is none. `earlier` is the plan that `batch` has had so far.
        """
        with self._on_stage():
            try:
                return batch, self._try(batch, earlier)
            except Unsuitable as first:
                if isinstance(first, Inconclusive) and earlier is not None:
                    raise
                return self._search(batch, guesses, type(first)(*first.args))

    @contextmanager
    def _on_stage(self) -> Iterator[None]:
        site, grad = self._crew.site, torch.is_grad_enabled()
        try:
            with preserved(site.home), torch.inference_mode(False), torch.set_grad_enabled(grad), ExitStack() as stack:
                for kind in {"cpu", site.home.type}:
                    stack.enter_context(torch.autocast(kind, enabled=False))
                if "cuda" in (site.home.type, site.devices[0].type):
                    # These kernels draw their dropout inside, where it cannot be held still.
                    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                    stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
                    cudnn.enabled = False
                yield
        finally:
            self._ensembles.clear()
            self._last = None
            return_freed_memory()

    def _search(self, failed: Batch, guesses: Guesses, obstacle: Unsuitable) -> tuple[Batch, Plan]:
        """After the likely guesses, it varies whichever has got furthest through `forward`."""
        progress: dict[Layout, int] = {failed.layout: self._progress()}
        queued = {guess: order for order, guess in enumerate(guesses.first_ones())}
        queue = [_Candidate(False, -math.inf, 0, order, guess) for guess, order in queued.items()]
        while queue and sum(progress.values()) < _SEARCH_EFFORT * max(_SHORT_TRIAL, *progress.values()):
            *_, distance, _, guess = heapq.heappop(queue)
            layout = guesses.layout(guess)
            if layout and layout not in progress and (batch := Batch.under(layout, failed.arguments)):
                try:
                    return batch, self._try_other(batch)
                except Unsuitable as error:
                    progress[layout] = self._progress()
                    # Rows that cannot even be run whole say less about the model than any that can.
                    if isinstance(obstacle, Inconclusive) and not isinstance(error, Inconclusive | _NoUse):
                        obstacle = type(error)(*error.args)
            for step, near in guesses.neighbours(guess):
                if near not in queued:
                    queued[near] = order = len(queued)
                    is_poor, lag = guesses.spares_the_bulk(near), -progress.get(layout, 0)
                    heapq.heappush(queue, _Candidate(is_poor, lag, distance + step, order, near))

        if (single := guesses.one_row()) and (batch := Batch.under(guesses.layout(single), failed.arguments)):
            with suppress(Unsuitable):
                return batch, self._try_other(batch)
        raise obstacle

    def _progress(self) -> int:
        return _TRIAL_OVERHEAD + (self._last.progress if self._last else 0)

    def _try_other(self, batch: Batch) -> Plan:
        """An unlikely layout has more to prove."""
        plan = self._try(batch, None)
        if self._last is None or self._last.saving < _LEAST_SAVING:
            raise _NoUse("every replica would do all the work", "")
        unsplit = [leaf for leaf, axis in zip(batch.leaves, batch.axes, strict=True) if axis is None]
        if ROWS < batch.rows <= _MOST_ROWS_TO_TRY_ALL and any(batch.rows in sizes_of(x).values() for x in unsplit):
            # `forward` may treat that argument differently when its size is the batch's, as it is not in the sample.
            self._at_enough_precision(batch.select(range(batch.rows)), (batch.rows - 2, 2), plan)
        return plan

    def _try(self, batch: Batch, earlier: Plan | None) -> Plan:
        # Unequal, so that a mean differs from a sum. A share of one row has faults of its own, like `squeeze()`.
        shares = (ROWS - 1, 1) if batch.rows > 1 and share_sizes(batch.rows, self._replicas)[0] == 1 else (ROWS - 2, 2)
        sample, uniform = sample_of(batch)
        plan = self._at_enough_precision(sample, shares, earlier)
        if earlier is None and (rough := roughened(sample)) is not None:
            plain_trial = self._last
            with suppress(Inconclusive):
                rough_plan = self._at_enough_precision(rough, shares, plan)
                # A batch with padding may need more pooled, and shows what a count is that was 0 without.
                if rough_plan.exempt != plan.exempt or any(join.only for join in plan.joins):
                    plan = self._at_enough_precision(sample, shares, rough_plan)
            self._last = plain_trial
        return replace(plan, uniform=uniform)

    def _at_enough_precision(self, sample: Batch, shares: tuple[int, int], earlier: Plan | None) -> Plan:
        """Rehearse in float32, and wherever that leaves a doubt, let float64 decide."""

        def trial(least: torch.dtype) -> Plan:
            self._last = Trial(self._ensemble(least), self._state, sample, shares, self._out_dims, earlier)
            return self._last.run()

        tensors = [*self._original.weights, *(x for x in flatten(sample.leaves)[0] if isinstance(x, Tensor))]
        if all(promoted(tensor.dtype, torch.float64) == tensor.dtype for tensor in tensors):
            return trial(torch.float64)

        tentative: Plan | Unsuitable
        try:
            tentative = trial(torch.float32)
            # A term of a loss that mixes rows, like a router's balance, can be smaller than float32's rounding.
            if not any(join.kind in ("mean", "sum") for join in tentative.joins):
                return tentative
        except Difference as difference:  # And a deep net can amplify that rounding to several percent.
            tentative = Unsuitable(*difference.args)
        in_float32 = self._last
        try:
            return trial(torch.float64)
        except Inconclusive:
            self._last = in_float32
            if isinstance(tentative, Unsuitable):
                raise tentative from None
            return tentative

    def _ensemble(self, least: torch.dtype) -> Ensemble:
        if least not in self._ensembles:
            _require_memory(self._original, least, self._crew.site.home)
            self._ensembles[least] = Ensemble(self._crew, self._original, 2, rehearsal=least)
        return self._ensembles[least]


class _NoUse(Unsuitable):
    pass


def _require_memory(original: Original, least: torch.dtype, home: torch.device) -> None:
    """Weights that have to be converted cost a copy in each of two replicas, and four sets of gradients."""
    converted = [weight for weight in original.weights if promoted(weight.dtype, least) != weight.dtype]
    needed = sum(weight.numel() * least.itemsize * (6 if weight.requires_grad else 2) for weight in converted)
    if needed > (available_memory() if home.type == "cpu" else available_on_gpu(home)):
        cause = f"there is too little memory to rehearse the split in {least}"
        raise Inconclusive(cause, "Free some memory.", f"{needed / 1e9:.1f} GB needed", passing=True)
