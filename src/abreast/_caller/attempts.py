"""One attempt at running a call on the replicas, which changes nothing of the user's."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from .._batch.arguments import Batch, Division
from .._batch.dims import Dims, stated_joins
from .._errors import CannotSplit, summarize, users_line_in
from .._mirror.scopes import plain_values
from .._phases import phase
from .._replica.messages import Entry, Forwarded, Tracking
from .._replica.tracked import suspect_replica
from .._streams import Seeds, States
from .._workers import failures
from .ensemble import Ensemble, Graph
from .results import Result, gather_result
from .stored import State
from .untracked_results import OUTPUT, UntrackedReplies

Outcome = tuple[list[Forwarded], Graph, Result]


class Attempt(NamedTuple):
    """A call with its arguments divided among the replicas."""

    entry: Entry
    ensemble: Ensemble
    batch: Batch
    division: Division
    state: State
    random: States
    out_dims: Dims

    def tracked(self, other_batch_sizes: Sequence[int], own_dropout: bool) -> Outcome:
        ensemble, division, names = self.ensemble, self.division, self.ensemble.original.imported
        imported = None if names is None else plain_values(names)
        tracking = Tracking(division.rows, tuple(other_batch_sizes), own_dropout, imported)
        starts = [None if ensemble.runs_here and not rank else self.random for rank in range(len(division.rows))]
        try:
            replies, graph = ensemble.forward(self.entry, division, self.state, tracking, starts)
        except Exception as error:
            if (rank := suspect_replica(error)) is None:
                raise
            self._raise_the_plain_models_error(error, rank)
        with phase("joining"):
            result = gather_result(division, replies, graph, ensemble.original)
        stated_joins(self.out_dims, result.value[0], OUTPUT)  # It is not needed, but must fit.
        return replies, graph, result

    def untracked(self) -> Outcome:
        ensemble = self.ensemble
        starts: list[States | Seeds | None] = [*self.random.seeds(range(len(self.division.rows)))]
        if ensemble.runs_here or len(starts) == 1:
            starts[0] = None if ensemble.runs_here else self.random
        replies, graph = ensemble.forward(self.entry, self.division, self.state, None, starts)
        with phase("joining"):
            return replies, graph, UntrackedReplies(ensemble, self.batch, replies, graph).join(self.out_dims)

    def _raise_the_plain_models_error(self, error: Exception, rank: int) -> NoReturn:
        """Raise what the whole batch raises in one replica. If it raises nothing, `error` is not the user's."""
        try:
            self.ensemble.try_whole(self.entry, self.batch.split((self.batch.rows,)), self.state, self.random)
        except CannotSplit:
            pass
        except Exception as plain:
            if rank and type(plain) is type(error):  # That one says which replica has the rows that are to blame.
                raise error from None
            if self.ensemble.runs_here:
                failures.attribute(plain, "replica 0")
            raise plain from None
        raise CannotSplit(
            f"at {users_line_in(error)}, forward() raises on a share or in a worker, but not on the whole batch",
            "If a function there needs a plain tensor and treats each row by itself, call abreast.rowwise(function) "
            "in its place. If it reads what was set in an imported module at run time, store that on the model.",
            summarize(error),
        )
