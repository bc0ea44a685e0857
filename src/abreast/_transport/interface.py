"""What a replica and the caller need of a link in order to sum the weights' gradients."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from .distributed.transport import Bucket, Port
from .peers import Peers

_MOST_CACHED = 16


class Contribution(NamedTuple):
    present: list[bool]
    """For each trainable weight, whether this replica knows the sum to hold a gradient."""
    loose: dict[int, Tensor]
    """This replica's gradients that the sum could not take. They travel with its reply."""


class Sum(Protocol):
    """Of one set of trainable weights, for one backward pass at a time. The methods are in order of use."""

    @property
    def buckets(self) -> Sequence[Bucket]:
        """The transfers that a worker must take part in even if it has no share."""

    def reserve(self) -> int:
        """In the caller. Returns the `slot` that the others are given."""

    def expect(self) -> None:
        """In a caller that runs no replica, while the replicas run."""

    def gathering(self, weights: Sequence[Tensor]) -> AbstractContextManager[None]:
        """In each replica, around its pass and `contribute`. It may take gradients out of `.grad` as they come."""

    def contribute(self, gradients: Sequence[Tensor | None], slot: int, peers: Peers, are_own: bool) -> Contribution:
        """In each replica. `are_own` says that no graph holds the gradients."""

    def collect(self, slot: int, present: Sequence[bool]) -> list[Tensor | None]:
        """In the caller: the totals, which nothing will overwrite."""


class SumRecipe(Protocol):
    def sum_of(self, weights: dict[int, Tensor], replicas: int, port: Port | None) -> Sum:
        """`weights` are the trainable ones, by their index among all."""


class Sums:
    """The sums of one model's weights, whose layouts take a while to work out."""

    def __init__(self, recipe: SumRecipe, weights: Sequence[Tensor], port: Port | None) -> None:
        self._recipe = recipe
        self._weights = weights
        self._port = port
        self._sums: dict[tuple[tuple[bool, ...], int], Sum] = {}

    def of(self, trainable: tuple[bool, ...], replicas: int) -> Sum:
        if (trainable, replicas) not in self._sums:
            if len(self._sums) == _MOST_CACHED:
                self._sums.clear()
            weights = {index: weight for index, weight in enumerate(self._weights) if trainable[index]}
            self._sums[trainable, replicas] = self._recipe.sum_of(weights, replicas, self._port)
        return self._sums[trainable, replicas]
