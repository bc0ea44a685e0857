"""One attempt at running a call on the replicas, which changes nothing of the user's."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from .._batch.arguments import Batch, ScatteredArguments
from .._batch.dims import Dims, stated_joins
from .._errors import CannotSplit, summarize, users_line_in
from .._model.scopes import plain_values
from .._model.slot_table import State
from .._replica.messages import EntryPoint, Forwarded, Tracking
from .._replica.tracked import suspect_replica
from .._torch.phases import phase
from .._torch.rng import RngState, Seeds
from .._workers import failures
from .group import Graph, ReplicaGroup
from .results import Result, gather_result
from .untracked_results import OUTPUT, UntrackedReplies

Outcome = tuple[list[Forwarded], Graph, Result]


class Attempt(NamedTuple):
    """A call with its arguments divided among the replicas."""

    entry: EntryPoint
    group: ReplicaGroup
    batch: Batch
    scattered: ScatteredArguments
    state: State
    random: RngState
    out_dims: Dims

    def tracked(self, other_batch_sizes: Sequence[int], own_dropout: bool) -> Outcome:
        group, scattered, names = self.group, self.scattered, self.group.original.imported
        imported = None if names is None else plain_values(names)
        tracking = Tracking(scattered.rows, tuple(other_batch_sizes), own_dropout, imported)
        starts = [None if group.runs_here and not rank else self.random for rank in range(len(scattered.rows))]
        try:
            replies, graph = group.forward(self.entry, scattered, self.state, tracking, starts)
        except Exception as error:
            if (rank := suspect_replica(error)) is None:
                raise
            self._raise_the_plain_models_error(error, rank)
        with phase("joining"):
            result = gather_result(scattered, replies, graph, group.original)
        stated_joins(self.out_dims, result.value[0], (OUTPUT,))  # It is not needed, but must fit.
        return replies, graph, result

    def untracked(self) -> Outcome:
        group = self.group
        starts: list[RngState | Seeds | None] = [*self.random.seeds(range(len(self.scattered.rows)))]
        if group.runs_here or len(starts) == 1:
            starts[0] = None if group.runs_here else self.random
        replies, graph = group.forward(self.entry, self.scattered, self.state, None, starts)
        with phase("joining"):
            return replies, graph, UntrackedReplies(group, self.batch, replies, graph).join(self.out_dims)

    def _raise_the_plain_models_error(self, error: Exception, rank: int) -> NoReturn:
        """Raise what the whole batch raises in one replica. If it raises nothing, `error` is not the user's."""
        try:
            self.group.try_whole(self.entry, self.batch.split((self.batch.rows,)), self.state, self.random)
        except CannotSplit:
            pass
        except Exception as plain:
            if rank and type(plain) is type(error):  # That one says which replica has the rows that are to blame.
                raise error from None
            if self.group.runs_here:
                failures.attribute(plain, "replica 0")
            raise plain from None
        raise CannotSplit(
            f"at {users_line_in(error)}, forward() raises on a share or in a worker, but not on the whole batch",
            "If a function there needs a plain tensor and treats each row by itself, call abreast.rowwise(function) "
            "in its place. If it reads what was set in an imported module at run time, store that on the model.",
            summarize(error),
        )
