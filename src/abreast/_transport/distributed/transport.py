"""`DistributedTransport` queues sends, broadcasts and reductions, which are made while the process computes.

In every job, each end queues them in the same order: the requests' packets, the parameters, the operations of the
pass's schedule, and the replies' packets. None is queued before the frames that announce it have been sent, since a
transfer that spins on a GPU may hold up its whole process.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..._errors import TransferError, users_stack_level
from ..._system.waiting import WaitCheck
from ..interface import Endpoint, Mailbox, PassPlan, Transport, WorkerEnds
from ..peers import Peers, Relay
from ..shared_memory.mailbox import SharedMailbox
from ..shared_memory.segment import Segment
from .gradients import BucketedGradientSum
from .mailbox import DistributedMailbox, Unposted
from .parameters import CopiedParameters, FlatLocation, ParameterCopies
from .process_groups import ProcessGroups, Rendezvous
from .queues import CommunicationStream, CommunicationThread, Queue
from .schedule import ScheduledPeers

_CLOSING_SECONDS = 0.5


class _Briefing(NamedTuple):
    """Ahead of a job, the caller tells each worker what it must do even if it cannot decode its request."""

    kind: int
    replicas: int
    chunks: Sequence[FlatLocation]
    freed: Sequence[int]


class DistributedTransport(Transport):
    """This is one process's end of the transport for GPUs and clusters. It connects when it is first needed."""

    holds_up_workers = True

    def __init__(self, endpoint: Endpoint, descriptors: Sequence[int] = ()) -> None:
        super().__init__(endpoint)
        self._groups = ProcessGroups(endpoint)
        self._thread = CommunicationThread(self.device, on_failure=self._groups.abort)
        self._streams: list[CommunicationStream] = []
        """With NCCL, one for each of its groups."""
        self._peers: ScheduledPeers | None = None
        self._is_connected = False
        self._unposted = Unposted([], [])
        self._briefing: _Briefing | None = None
        self._copies = ParameterCopies(self.device)
        self._flat: dict[int, Tensor] = {}
        """A worker's flat copies of the parameters, as bytes, by number."""
        self._arriving = deque[tuple[FlatLocation, int]]()
        """The chunks that a worker has not waited for yet, each with the number of its transfer."""
        self._for_host: dict[int, SharedMailbox] = {}
        """On one machine, tensors on the host stay there, for each replica to move to its own GPU."""
        if descriptors:
            self._for_host[0] = SharedMailbox(*map(Segment, descriptors))
        elif endpoint.caller_is_replica and self.device.type != "cpu":
            self._for_host = {it: SharedMailbox(Segment(), Segment()) for it in range(1, endpoint.workers + 1)}

    @property
    def _with_replicas(self) -> Queue:
        return self._streams[0] if self._streams else self._thread

    @property
    def _for_parameters(self) -> Queue:
        return self._streams[1] if self._streams else self._thread

    @property
    def _with_caller(self) -> Queue:
        return self._with_replicas if self.endpoint.caller_is_replica else self._thread

    def descriptors_for(self, number: int) -> Sequence[int]:
        mailbox = self._for_host.get(number)
        return () if mailbox is None else (mailbox.inbox.descriptor, mailbox.outbox.descriptor)

    @property
    def can_block(self) -> bool:
        return bool(self._streams)

    def has_unfinished_transfer(self) -> bool:
        return self._thread.is_busy() or any(stream.is_busy() for stream in self._streams)

    def transfers_started(self) -> int:
        return self._thread.count + sum(stream.count for stream in self._streams)

    def own_failure(self) -> TransferError | None:
        return self._thread.failure

    def abort(self) -> None:
        for stream in self._streams:
            stream.stop()
        self._groups.abort(_CLOSING_SECONDS)

    def close(self) -> None:
        self.abort()
        self._thread.stop(_CLOSING_SECONDS)
        for stream in self._streams:
            with suppress(RuntimeError):  # After an assertion in a kernel, every call to CUDA raises.
                stream.drain(_CLOSING_SECONDS / 2)
        self._groups.close()
        self._peers, self._for_host, self._unposted = None, {}, Unposted([], [])
        self._sums.clear()

    @staticmethod
    def adopt_parameters(tensors: Sequence[Tensor]) -> None:
        """The model's tensors stay where they are."""

    @staticmethod
    def release_parameters(tensors: Iterable[Tensor]) -> None:
        """Nothing has been moved."""

    def parameter_buffer(self, tensors: Sequence[Tensor], workers: WorkerEnds) -> CopiedParameters:
        if not self._is_connected:
            self._connect(workers)
        return self._copies.add(tensors, partial(workers.call_everywhere, "allocate"))

    def _connect(self, workers: WorkerEnds) -> None:
        workers.call_everywhere("wait")  # So that no one waits in torch for a worker that is still starting.
        workers.call_everywhere("connect", self._groups.host_rendezvous(), is_slow=True)
        complaints = workers.call_everywhere("finish_connecting")
        self._is_connected = True
        if complaint := next(filter(None, [self._groups.complaint, *complaints]), None):
            warnings.warn(
                f"NCCL failed a test transfer ({complaint}), so abreast moves tensors through the host with gloo, "
                "which is slower. NCCL_DEBUG=INFO may show why, and NCCL_P2P_DISABLE=1 often helps.",
                RuntimeWarning,
                stacklevel=users_stack_level(),
            )

    def storage_at(self, location: FlatLocation) -> UntypedStorage:
        if not self.endpoint.number:
            return self._copies.storage_at(location)
        number, offset, size = location
        part: UntypedStorage = self._flat[number].untyped_storage()[offset : offset + size]
        return part

    def await_parameters(self, location: FlatLocation | None = None) -> None:
        end = None if location is None else (location.number, location.offset + location.size)
        while self._arriving and (end is None or self._arriving[0][0][:2] < end):
            self._for_parameters.wait(until=self._arriving.popleft()[1])

    def has_parameters_under_way(self) -> bool:
        return bool(self._arriving)

    def mailboxes(self, number: int) -> Sequence[Mailbox]:
        for_host = self._for_host.get(number)
        return [DistributedMailbox(self.device, number, self._unposted), *filter(None, [for_host])]

    def audiences(self, workers: int) -> Sequence[range]:
        return [range(index, index + 1) for index in range(workers)]

    @contextmanager
    def dispatching(self, workers: WorkerEnds, plan: PassPlan | None) -> Iterator[None]:
        chunks, freed = self._copies.take_changes() if plan else ([], [])
        if plan is not None:
            self._briefing = briefing = _Briefing(plan.kind, plan.replicas, [it.location for it in chunks], freed)
            concerned = self.endpoint.workers if chunks or freed else plan.replicas - self.endpoint.caller_is_replica
            workers.notify(concerned, "prepare", briefing)
        yield
        self.post()
        for chunk in chunks:
            self._for_parameters.submit(partial(chunk.send, self._send_parameters))

    def _send_parameters(self, chunk: Tensor) -> None:
        if self.endpoint.caller_is_replica:
            self._groups.for_parameters.broadcast(chunk)
        else:
            self._groups.everyone.send([(chunk, 1)])

    def post(self) -> None:
        for tensors, method in zip(self._unposted, ("send", "receive"), strict=True):
            if tensors:
                self._with_caller.submit(partial(getattr(self._groups.everyone, method), tensors.copy()))
                tensors.clear()

    def wait(self, check: WaitCheck = None) -> None:
        self.post()
        self._arriving.clear()
        self._thread.wait(check)
        for stream in self._streams:
            stream.wait()
        # What reaches the user must be known to be whole. A worker only has to keep its own work in order.
        for stream in () if self.endpoint.number else self._streams:
            stream.synchronize(check)

    @contextmanager
    def peers(self, relay: Relay) -> Iterator[Peers]:
        briefing, self._briefing = self._briefing, None
        assert briefing is not None
        if self._peers is None:  # The caller runs no replica.
            yield relay
            return
        if self.endpoint.number:
            self._receive_parameters(briefing)
        with self._peers.during_pass(relay, briefing.kind, briefing.replicas) as peers:
            yield peers

    def miss_pass(self, relay: Relay) -> None:
        if self._briefing is not None:
            with suppress(_Missed), self.peers(relay):
                raise _Missed

    def _receive_parameters(self, briefing: _Briefing) -> None:
        groups, chunks = self._groups, {location: location.within(self._flat) for location in briefing.chunks}
        is_first = not (self.endpoint.caller_is_replica or groups.replicas.rank)
        if is_first and chunks:  # Like a caller, replica 0 has all parameters before it starts, and passes them on.
            self._thread.submit(partial(groups.everyone.receive, [(chunk, 0) for chunk in chunks.values()]))
            self._thread.wait()
        for location, chunk in chunks.items():
            transfer = self._for_parameters.submit(partial(groups.for_parameters.broadcast, chunk))
            if not is_first:
                self._arriving.append((location, transfer))
        for number in briefing.freed:
            self._flat.pop(number, None)

    def require_room_to_train(self, gradient_bytes: Callable[[], int]) -> None:
        """The memory is a GPU's or another machine's, and running out of it is an ordinary exception there."""

    def _new_gradient_sum(self, weights: Sequence[Tensor], sparse: set[int], replicas: int) -> BucketedGradientSum:
        # In the caller, the wait at the end of the job sees to the totals.
        wait = self._with_replicas.wait if self.endpoint.number else lambda: None
        return BucketedGradientSum(self._peers, wait, weights, sparse, self.endpoint.has_gpus)

    # The caller's end calls the remaining methods in the workers' ends.

    def connect(self, rendezvous: Rendezvous) -> None:
        self._thread.submit(partial(self._groups.connect, rendezvous))

    def finish_connecting(self) -> str | None:
        """Take the new groups into use, and return how NCCL has failed its test here, if it has."""
        if self._groups.uses_nccl:
            self._streams = [CommunicationStream(self.device), CommunicationStream(self.device)]
        if self.endpoint.number or self.endpoint.caller_is_replica:
            self._peers = ScheduledPeers(self._groups.replicas, self._with_replicas, self.endpoint)
        return self._groups.complaint

    def allocate(self, number: int, size: int) -> None:
        if self.endpoint.number:
            with torch.inference_mode(False):
                self._flat[number] = torch.empty(size, dtype=torch.uint8, device=self.device)

    def prepare(self, briefing: _Briefing) -> None:
        """Keep a briefing for the job that follows. A worker that gets no job only takes the parameters."""
        if self._groups.replicas.rank < briefing.replicas:
            self._briefing = briefing
        else:
            self.wait()
            self._receive_parameters(briefing)


class _Missed(Exception):
    """This stands for the error that has kept a worker from starting its pass."""
