"""The context is all that a rule or a step may use of the replica that it runs in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .collectives import Communicator
from .masks import reseed
from .placement import Partition, Placement, partial_weights
from .tensor import Sharded
from .work import WorkCounter


class Division(NamedTuple):
    """How the batch of one call of the model is divided."""

    shares: tuple[int, ...]
    """The number of rows for each rank."""
    first_rank: int = 0
    """The first rank that is given rows. On a cluster it is 1, since the caller only follows the shapes."""
    own_dropout: bool = True
    """Whether each replica draws dropout masks for its own rows. If not, dropout needs the whole batch."""
    partitions: tuple[Partition, ...] = ()
    """The partitions of the arguments' sharded axes, such as the nodes of a batch of graphs."""
    is_rowwise: bool = False
    """Whether the model's own method is called on plain shares, as it is with `verify=False`."""

    @property
    def digest(self) -> int:
        """A hash of all that a plan may depend on."""
        return hash((self.shares, self.first_rank, self.own_dropout))


class Context(ABC):
    """One replica's place in the division of the batch, and its means of moving rows."""

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.rank = communicator.rank
        self.work = WorkCounter()
        self.seed = 0
        """The seed from which the running call's dropout masks are derived."""
        self.estimates: tuple[Tensor | None, Tensor | None] = None, None
        """In the caller, the running mean and variance that the next BatchNorm is to update."""
        self.has_idle_replicas = False
        """Whether some replica has had no part in a call. Its graph then only resembles the others'."""
        self._generator = np.random.Generator(np.random.SFC64(0))
        self.divide(Division((1,)))

    def divide(self, division: Division) -> None:
        """Run the following calls under this division of the batch."""
        self.division, self.shares, self.digest = division, division.shares, division.digest
        self.ranks = range(division.first_rank, len(self.shares))
        """The ranks that are given rows."""
        self.rows = Partition.of_shares(self.shares)

    def mask_generator(self) -> np.random.Generator:
        """Return the generator for this replica's dropout mask in the running call."""
        return reseed(self._generator, self.seed, self.rank)

    @property
    def partial_weight(self) -> float:
        """The fraction of a replicated tensor's total gradient from which this replica's backward pass starts."""
        return partial_weights(len(self.ranks))[self.rank - self.ranks.start] if self.rank in self.ranks else 0.0

    @abstractmethod
    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a call that a rule makes on the way to its result: on shares if possible, and else on gathered inputs."""

    def whole(self, tensor: Tensor) -> Tensor:
        """Return the whole tensor, with an all-gather if it is sharded."""
        return self.communicator.all_gather(tensor.local, tensor.spec) if type(tensor) is Sharded else tensor

    def part(self, tensor: Tensor, placement: Placement) -> Tensor:
        """Return what this replica holds of a tensor under `placement`, whatever placement the tensor has now."""
        if type(tensor) is Sharded and tensor.spec.placement == placement:
            return tensor.local
        return placement.part(self.whole(tensor), self.rank)

    def partition_for(self, size: int) -> Partition:
        """Return a partition of an axis of this size that is likely to agree with that of the arguments."""
        factor, rest = divmod(size, self.rows.size)
        if not rest:
            return self.rows.stretched(factor)
        count = len(self.ranks)
        return Partition.of_runs(
            (it, size * (at + 1) // count - size * at // count) for at, it in enumerate(self.ranks)
        )
