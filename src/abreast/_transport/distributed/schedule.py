"""The replicas of a pass make their collectives and gradient reductions in one agreed order, without asking each time.

NCCL pairs operations by their order alone. One that is not matched spins for ever, and with it whatever waits for that
GPU. So a replica starts an operation only if all are bound to: because they have just agreed on it in an exchange
between their hosts, or because it is next in the *schedule*, which is what they did in the last such pass. A replica
that fails or takes another path still makes the scheduled operations, with zeros, and then tells the others.

So whenever a host waits for another, both have started the same operations, and an exception needs no abort.
"""

import marshal
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from ..._errors import Disagreement, TransferError
from ..._torch.private import without_function_modes
from ..interface import Endpoint
from ..peers import DeviceCollectives, Relay
from .backends import Group, NcclGroup
from .queues import CommunicationStream, Queue

REDUCE, _ALL_REDUCE, _ALL_GATHER = "reduce", "all-reduce", "all-gather"
_MOST_SCHEDULES = 4096


class Operation(NamedTuple):
    """This is all that NCCL needs to be the same in every replica."""

    name: str
    dtype: torch.dtype
    length: int


class Buckets(Protocol):
    """These are the gradient buckets that a replica has yet to reduce in the pass that is running."""

    def ready(self) -> int:
        """Return how many of the next ones are complete."""

    def upcoming(self, count: int) -> list[Operation]: ...

    def take_next(self) -> Tensor:
        """Return the next one, with the gradients that it has so far."""


class _Schedule(NamedTuple):
    """A schedule covers a *leg* of a pass: from its start, or an exchange that it asks for, to the next."""

    due: Sequence[Operation]
    """What the last two passes had in common, so that operations whose size varies are not made in vain."""
    last: Sequence[Operation]


class _Report(NamedTuple):
    """Each replica tells the others this in an exchange."""

    tags: list[int]
    """Those of its collectives since the last exchange."""
    purpose: str | None
    """What the exchange is for, or `None` if the replica has failed."""
    ready_buckets: int
    was_early: bool
    """Whether the schedule has had it reduce a bucket that was incomplete."""
    payload: bytes


class ScheduledPeers:
    """These are the distributed transport's `Peers`, for one pass after another."""

    def __init__(self, group: Group, queue: Queue, endpoint: Endpoint) -> None:
        self.rank, self.size, self.device = group.rank, group.size, endpoint.device
        self._is_in_caller = not endpoint.number
        self.buckets: Buckets | None = None
        self._group, self._queue = group, queue
        self._schedules: dict[int, dict[tuple[int, int], _Schedule]] = {}
        """By the number of replicas, then by the kind of pass and its leg. They change only in an exchange, so the
        first so many replicas always have the same."""

    @property
    def on_device(self) -> DeviceCollectives | None:
        return self if isinstance(self._group, NcclGroup) and self.size > 1 else None

    @contextmanager
    def during_pass(self, relay: Relay, kind: int, size: int) -> Iterator["ScheduledPeers"]:
        self._relay, self.size = relay, size
        self._known = self._schedules.setdefault(size, {})
        self._tags: list[int] = []
        self._due = deque[Operation]()
        self._has_moved_buckets = False
        """Whether a bucket has been reduced off schedule, so that the later legs have to be learnt anew."""
        self._is_unsure = False
        """It is set while `_due` is out of date, when an exception from a signal handler would lose the order."""
        self._begin_leg((kind, 0))
        try:
            yield self
        except BaseException as error:
            if self._is_unsure and isinstance(error, Exception):
                raise TransferError.caused_by(error) from None
            # An interrupt or a failed transfer ends the workers, and the transport with them.
            if not (isinstance(error, TransferError) or (self._is_in_caller and not isinstance(error, Exception))):
                self.buckets = None
                self._leave(None)
            raise
        else:
            self._leave("the end")
        finally:
            del self._relay

    def _begin_leg(self, key: tuple[int, int]) -> None:
        due = self._known[key].due if key in self._known else ()
        self._key, self._made, self._was_early = key, list[Operation](), False
        self._carried_over = len(self._due)
        """The first so many operations belong to the leg before."""
        self._due += due
        self._must_report = self._has_moved_buckets or any(operation.name != REDUCE for operation in due)
        """Whether the pass may not end without an exchange. That is the same in every replica."""

    def _leave(self, purpose: str | None) -> None:
        if self._must_report:
            self._learn(self._agree(purpose), [])
        else:
            self._make_rest()

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        reports = self._agree(tag, payload)
        self._learn(reports, self._due)
        self._begin_leg((self._key[0], self._key[1] + 1))
        self._is_unsure = False
        self.reduce_ready_buckets()
        return [report.payload for report in reports]

    def all_reduce(self, tag: str, tensor: Tensor) -> None:
        self._collective(tag, Operation(_ALL_REDUCE, tensor.dtype, len(tensor)), tensor)

    def all_gather(self, tag: str, own: Tensor) -> Tensor:
        table = own.new_zeros(self.size, len(own))  # Later kernels may index with what an abort leaves here.
        self._collective(tag, Operation(_ALL_GATHER, own.dtype, len(own)), table, own)
        return table

    def _collective(self, tag: str, operation: Operation, *tensors: Tensor) -> None:
        if next((it for it in self._due if it.name != REDUCE), None) != operation:
            self._agree(f"{tag} {operation}")
            self._due.append(operation)
            self._is_unsure = False
        while self._due[0].name == REDUCE:
            self._make_next()
        self._make(*tensors)
        self._tags.append(zlib.crc32(tag.encode()))
        self.reduce_ready_buckets()

    def reduce_ready_buckets(self) -> None:
        """Reduce the buckets that are complete, as far as it is their turn."""
        while self._due and self._due[0].name == REDUCE and self.buckets is not None and self.buckets.ready():
            self._make_next()

    def reduce_remaining_buckets(self) -> None:
        """Reduce all buckets that are left, now that they are complete."""
        self.reduce_ready_buckets()
        if self.buckets is not None and self.buckets.ready():
            self._agree("the remaining buckets")
            self._is_unsure = False
            self.reduce_ready_buckets()

    def _agree(self, purpose: str | None, payload: bytes = b"") -> list[_Report]:
        """Exchange reports, and return only if all replicas are at the same point. Complete buckets then become due."""
        self._make_rest()
        # If the exchange fails, so does the pass, in every replica.
        self._must_report, self._is_unsure = False, True
        own = self._tags, purpose, self.buckets.ready() if self.buckets else 0, self._was_early, payload
        reports = [_Report(*marshal.loads(it)) for it in self._relay.exchange("report", marshal.dumps(own))]
        if any(report[:2] != own[:2] for report in reports):
            self._give_up(reports)
        if purpose is None:
            return reports
        self._tags, self._must_report = [], True
        if self.buckets is not None and (count := min(report.ready_buckets for report in reports)):
            self._due += self.buckets.upcoming(count)
            self._has_moved_buckets = True
        return reports

    def _give_up(self, reports: Sequence[_Report]) -> None:
        """Return only in a replica whose own error is the cause. Those that got further have computed with zeros."""
        sound = min(len(report.tags) for report in reports)
        causes = [report.purpose is None and len(report.tags) == sound for report in reports]
        if not any(causes) or any(report.tags[:sound] != reports[0].tags[:sound] for report in reports):
            self._relay.abandon(Disagreement())
        if not causes[self.rank]:
            self._wait_for_cancellation()

    def _wait_for_cancellation(self) -> NoReturn:
        self._relay.exchange("another replica's error", b"")
        raise AssertionError

    def _learn(self, reports: Sequence[_Report], carried_over: Sequence[Operation]) -> None:
        if any(report.purpose is None for report in reports):
            return
        made, before = [*self._made[self._carried_over :], *carried_over], self._known.pop(self._key, None)
        if (made or before) and not any(report.was_early for report in reports):
            if len(self._known) == _MOST_SCHEDULES:
                self._known.clear()
            pairs = zip(made, before.last if before else made, strict=False)
            self._known[self._key] = _Schedule([it for it, _ in takewhile(lambda it: it[0] == it[1], pairs)], made)

    def _make_rest(self) -> None:
        try:
            while self._due:
                with without_function_modes():
                    self._make_next()
        except Exception as error:
            raise TransferError.caused_by(error) from None

    def _make_next(self) -> None:
        """Make the next operation that is due: with a bucket if there is one for it, and else with zeros."""
        name, dtype, length = operation = self._due[0]
        if self.buckets is not None and self.buckets.upcoming(1) == [operation]:
            self._was_early |= not self.buckets.ready()
            self._make(self.buckets.take_next())
        else:
            zeros = partial(torch.zeros, dtype=dtype, device=self.device)
            tensors = [zeros(self.size, length), zeros(length)] if name == _ALL_GATHER else [zeros(length)]
            self._make(*tensors)
            self._made.pop()

    def _make(self, *tensors: Tensor) -> None:
        self._is_unsure = True
        group, queue, operation = self._group, self._queue, self._due.popleft()
        self._made.append(operation)
        if operation.name == REDUCE:
            flat = torch.view_as_real(tensors[0]).flatten() if operation.dtype.is_complex else tensors[0]
            queue.submit(partial(group.reduce, flat, self.size))
        else:
            assert isinstance(group, NcclGroup)
            assert isinstance(queue, CommunicationStream)
            if operation.name == _ALL_GATHER:
                queue.run(partial(group.all_gather, *tensors))
            else:
                queue.run(partial(group.all_reduce, tensors[0], self.size))
        self._is_unsure = False
