"""Deciding how a call is split: by an earlier verdict, or else by a rehearsal."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NamedTuple

from .._batch.arguments import Arguments, Batch, sizes_of
from .._batch.dims import AUTO, Dims, stated_axes
from .._batch.guesses import Guesses
from .._batch.seams import share_sizes
from .._errors import CannotSplit, OneRow, Restart
from .rehearsal import Rehearsal
from .trial import Inconclusive
from .verdicts import Verdict, Verdicts


class Options(NamedTuple):
    """What the user has said about splitting."""

    in_dims: Dims = AUTO
    out_dims: Dims = AUTO
    verify: bool = True


class Decision(NamedTuple):
    batch: Batch
    circumstances: Hashable
    kind: Hashable
    verdict: Verdict


class Planner:
    def __init__(self, replicas: int, options: Options) -> None:
        self.verdicts = Verdicts()
        self._replicas = replicas
        self._options = options

    def rows_of(self, arguments: Arguments) -> int | None:
        """As far as that can be told without a rehearsal."""
        with suppress(CannotSplit):
            return (self._hint(arguments, least_rows=0) or self.first_guess(arguments)).rows
        return None

    def first_guess(self, arguments: Arguments) -> Batch:
        guesses = self._guesses(arguments)
        batch = Batch.under(guesses.layout(guesses.first_ones()[0]), arguments)
        assert batch is not None
        return batch

    def look_up(self, arguments: Arguments, circumstances: Hashable) -> Decision:
        """The verdict on calls like this one, which is new and due if there has been none."""
        has_one_row = False
        for batch in self.verdicts.known_batches(arguments):
            if batch.rows < 2:
                has_one_row |= self.verdicts.has_worked(batch, for_these_arguments=True)
            elif decision := self._decision(batch, circumstances, may_be_new=False):
                return decision
        if has_one_row or (batch := self.first_guess(arguments)).rows < 2:
            raise OneRow
        decision = self._decision(batch, circumstances, may_be_new=True)
        assert decision is not None
        return decision

    def rehearse(self, decision: Decision, stage: Callable[[], Rehearsal]) -> Decision:
        """Bring the verdict up to date. If the rows turn out to be elsewhere, it is that of the new layout."""
        verdict = decision.verdict
        try:
            batch, plan = stage().run(decision.batch, self._guesses(decision.batch.arguments), verdict.plan)
        except Restart:
            raise
        except CannotSplit as obstacle:
            if isinstance(obstacle, Inconclusive) and verdict.plan is not None:
                verdict.retry_soon()
            else:
                verdict.refuse(obstacle)
            return decision
        except BaseException:
            if verdict.plan is None and verdict.obstacle is None:
                self.verdicts.remove(decision.kind)
            raise
        self.verdicts.note_success(batch)
        if batch is not decision.batch:
            self.verdicts.remove(decision.kind)
            if batch.rows < 2:
                raise OneRow
            moved = self._decision(batch, decision.circumstances, may_be_new=True)
            assert moved is not None
            decision = moved
        decision.verdict.adopt(plan)
        return decision

    def refuse_misleading_state(self, batch: Batch, shares: tuple[int, ...]) -> None:
        """State from a batch of another size, which a replica would mistake for its own share's."""
        if not batch.arguments.value[2]:
            return
        split_elsewhere = {route: axis for layout in self.verdicts.layouts() for route, axis in layout}
        for index, (route, leaf, axis) in enumerate(zip(batch.routes(), batch.leaves, batch.axes, strict=True)):
            is_state = axis is None and route[0] == (True, 2) and route in split_elsewhere
            if is_state and sizes_of(leaf).get(split_elsewhere[route]) in shares:
                raise CannotSplit(
                    f"{batch.names()[index]} is left from a batch that was as large as a share of this one",
                    "Reset it when the batch size changes, or pass it as an argument.",
                )

    def _decision(self, batch: Batch, circumstances: Hashable, may_be_new: bool) -> Decision | None:
        has_one_row_share = share_sizes(batch.rows, self._replicas)[0] == 1
        kind = self.verdicts.kind(batch, (circumstances, has_one_row_share))
        verdict = self.verdicts.find(batch, kind) or (self.verdicts.add(batch, kind) if may_be_new else None)
        if verdict is None:
            return None
        verdict.calls += 1
        return Decision(batch, circumstances, kind, verdict)

    def _hint(self, arguments: Arguments, least_rows: int = 2) -> Batch | None:
        batches = self.verdicts.known_batches(arguments)
        return next((batch for batch in batches if batch.rows >= least_rows and self.verdicts.has_worked(batch)), None)

    def _guesses(self, arguments: Arguments) -> Guesses:
        return Guesses(arguments, stated_axes(self._options.in_dims, arguments), self._hint(arguments))
