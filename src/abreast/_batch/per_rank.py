"""All replicas are sent one request, in which what differs between them is wrapped. Each then takes its own part.

So the caller's work hardly grows with the replicas, wherever one message can reach them all.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .placements import TensorPlacement


class PerRank(NamedTuple):
    """This holds a value for each replica, by rank."""

    values: Sequence[Any] | Mapping[int, Any]

    def of(self, rank: int) -> Any:
        return self.values[rank]


class Scattered(NamedTuple):
    """This is a whole tensor, of which each replica is to get its part."""

    whole: Tensor
    placement: TensorPlacement

    def of(self, rank: int) -> Tensor:
        return self.placement.part(self.whole, rank)


def per_rank(values: Sequence[Any]) -> Any:
    """Return what stands in a request for a value that each replica has its own of."""
    return values[0] if all(value is values[0] for value in values) else PerRank(values)


def own_parts(values: Sequence[Any], rank: int) -> list[Any]:
    """Return the values as one replica is to see them."""
    return [value.of(rank) if type(value) in (PerRank, Scattered) else value for value in values]
