"""A worker may begin its forward pass while the later layers' weights are still on their way."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from .._sharding.tracker import Tracker
from .._transport.interface import Transport


class Arrivals:
    """This has the tracker wait for each weight at its first use, as long as the tracker sees every use."""

    def __init__(self, transport: Transport, locations: Mapping[int, Any]) -> None:
        """`locations` has the place of each weight in the parameter buffer, by its `id`."""
        self._transport = transport
        self._locations = locations
        self._may_run_ahead = False

    @contextmanager
    def during(self, tracker: Tracker) -> Iterator[None]:
        """Surround a tracked pass.

        A tensor from outside the tracker's sight may have been computed from a weight. If that was stale, its contents
        differ from replica 0's, and the call is done again. So after such a tensor, or a failure, the next pass waits.
        """
        may_run_ahead, self._may_run_ahead = self._may_run_ahead, False
        if may_run_ahead and self._transport.has_parameters_under_way():
            tracker.await_weights = self._await
        else:
            self._transport.await_parameters()
        try:
            yield
        finally:
            tracker.await_weights = None
        self._transport.await_parameters()
        self._may_run_ahead = not tracker.provenance.has_admitted

    def _await(self, tensors: Sequence[Tensor] | None) -> bool:
        """Wait for the weights among some tensors, or for all. Tell whether any are still under way."""
        if tensors is None:
            self._transport.await_parameters()
        for tensor in tensors or ():
            if (location := self._locations.get(id(tensor))) is not None:
                self._transport.await_parameters(location)
        return self._transport.has_parameters_under_way()
