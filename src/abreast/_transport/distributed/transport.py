"""`DistributedTransport` queues sends, broadcasts and reductions, which are made while the process computes.

Every end queues them in the order of the instructions. None is queued before the frame that announces it has been sent,
since a transfer that spins on a GPU may hold up its whole process.
"""

import pickle
import warnings
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, UntypedStorage

from ..._errors import TransferError, users_stack_level
from ..._system.waiting import WaitCheck
from ..._torch.storage import bytes_of, contents_of, dense_copy, dense_empty, storage_from
from ..interface import Endpoint, Part, Placing, Transport, WorkerEnds
from ..peers import TO_CALLER, Peers, Relay
from .backends import Addressed
from .gradients import BucketedGradientSum
from .parameters import CopiedParameters, FlatLocation, ParameterCopies
from .peers import DistributedPeers
from .process_groups import ProcessGroups, Rendezvous
from .queues import CommunicationStream, CommunicationThread, failing_as_transfer

_CLOSING_SECONDS = 0.5
_MOST_FRAMED_BYTES = 1 << 16
"""A tensor on the host that is no larger travels within a frame, which is faster than a transfer of its own."""


class DistributedTransport(Transport):
    """One process's end of the transport for GPUs and clusters. It connects when it is first needed."""

    holds_up_workers = True
    staying_bytes = 64 << 20

    def __init__(self, endpoint: Endpoint, descriptors: Sequence[int] = ()) -> None:
        super().__init__(endpoint)
        self._groups = ProcessGroups(endpoint)
        self._thread = CommunicationThread(self.device, on_failure=self._groups.abort)
        self._stream: CommunicationStream | None = None
        """There is one if this end is in NCCL's group."""
        self._is_connected = self._workers_use_nccl = False
        self._unposted: list[Addressed] = []
        self._copies = ParameterCopies(self.device)
        self._flat: dict[int, Tensor] = {}
        """A worker's flat copies of the parameters, as bytes, by number."""

    @property
    def _with_replicas(self) -> CommunicationStream | CommunicationThread:
        return self._stream or self._thread

    def descriptors_for(self, number: int) -> Sequence[int]:
        return ()

    def open(self, relay: Relay, workers: WorkerEnds | None = None) -> Peers:
        are_all_on_gpus = self.endpoint.has_gpus and self.endpoint.caller_has_rows
        self._peers, self._workers = DistributedPeers(relay, self.device, are_all_on_gpus), workers
        return self._peers

    def begin(self, ticket: Any = None) -> Any:
        self._peers.is_meeting, self.reductions = False, 0
        if self._workers is not None and not self._is_connected:
            self._connect(self._workers)

    def _connect(self, workers: WorkerEnds) -> None:
        workers.call_everywhere("connect", self._groups.host_rendezvous(), is_slow=True)
        outcomes = workers.call_everywhere("finish_connecting")
        self._workers_use_nccl = outcomes[0][0]
        if complaint := next(filter(None, [self._groups.complaint, *(complaint for _, complaint in outcomes)]), None):
            warnings.warn(
                f"NCCL failed a test transfer ({complaint}), so abreast moves tensors through the host with gloo, "
                "which is slower. NCCL_DEBUG=INFO may show why, and NCCL_P2P_DISABLE=1 often helps.",
                RuntimeWarning,
                stacklevel=users_stack_level(),
            )

    @property
    def can_block(self) -> bool:
        if self._is_connected:
            return self._stream is not None
        return self.endpoint.tries_nccl and self.endpoint.caller_has_rows  # The first session needs a watchdog too.

    @property
    def may_owe_a_transfer(self) -> bool:
        return self._peers.is_meeting

    def has_unfinished_transfer(self) -> bool:
        """Connecting is start-up, which has a time limit of its own."""
        return self._is_connected and (self._thread.is_busy() or self._with_replicas.is_busy())

    def transfers_started(self) -> int:
        return self._thread.count + (self._stream.count if self._stream else 0)

    def own_failure(self) -> TransferError | None:
        return self._thread.failure

    def abort(self) -> None:
        if self._stream:
            self._stream.stop()
        self._groups.abort(_CLOSING_SECONDS)

    def close(self) -> None:
        self.abort()
        self._thread.stop(_CLOSING_SECONDS)
        if self._stream:
            with suppress(RuntimeError):  # After an assertion in a kernel, every call to CUDA raises.
                self._stream.drain(_CLOSING_SECONDS / 2)
        self._groups.close()
        self._workers, self._unposted = None, []
        if peers := vars(self).get("_peers"):
            peers.nccl = None
        self._sums.clear()

    @staticmethod
    def adopt_parameters(tensors: Sequence[Tensor], buffers: Sequence[Tensor] = ()) -> None:
        """The model's tensors stay where they are."""

    @staticmethod
    def release_parameters(tensors: Iterable[Tensor]) -> None:
        """Nothing has been moved."""

    def parameter_buffer(self, tensors: Sequence[Tensor]) -> CopiedParameters:
        assert self._workers is not None
        return self._copies.add(tensors, partial(self._workers.call_everywhere, "allocate"), self._send_parameters)

    def _send_parameters(self) -> None:
        chunks, freed = self._copies.take_changes()
        if self._workers is not None and (chunks or freed):
            self._workers.notify("receive_parameters", [chunk.location for chunk in chunks], freed)
        for chunk in chunks:
            self._with_replicas.submit(partial(chunk.send, self._broadcast))
        # What follows may edit the model's memory, or read the digests. The workers cannot begin any sooner.
        if not all(chunk.is_recorded for chunk in chunks):
            self._finish()

    def _broadcast(self, chunk: Tensor) -> None:
        if self.endpoint.caller_has_rows:
            self._groups.replicas.broadcast(chunk)
        else:
            self._groups.everyone.send([(chunk, 1)])

    def storage_at(self, location: FlatLocation) -> UntypedStorage:
        if not self.endpoint.number:
            return self._copies.storage_at(location)
        number, offset, size = location
        part: UntypedStorage = self._flat[number].untyped_storage()[offset : offset + size]
        return part

    def _start(self, direction: Literal["send", "receive"], tensors: Sequence[Addressed]) -> None:
        """Start transfers between the caller and workers. NCCL takes those that it can, and gloo the others."""
        if self._peers.nccl and (on_gpus := [it for it in tensors if not it[0].is_cpu]):
            group, stream = self._peers.nccl
            stream.submit(partial(getattr(group, direction), on_gpus))
            tensors = [it for it in tensors if it[0].is_cpu]
        if tensors:
            is_on_host = all(tensor.is_cpu for tensor, _ in tensors)
            self._thread.submit(partial(getattr(self._groups.everyone, direction), tensors), is_on_host)

    def _finish(self, check: WaitCheck = None) -> None:
        """Have all that this thread does from now on follow its transfers. With NCCL, the host does not wait."""
        self._thread.wait(check or (self._workers.check() if self._workers else None))
        if self._stream:
            self._stream.wait()

    def send(self, tensor: Tensor, strides: tuple[int, ...], placement: Placing | None) -> Any:
        contents, ranks = None, range(1, self._peers.size)
        if _is_framed(tensor, tensor.nbytes):
            contents = contents_of(dense_copy(tensor, strides).untyped_storage())
        else:
            if placement is None:
                parts = [dense_copy(tensor, strides)] * len(ranks)
            else:
                parts = [dense_copy(placement.part(tensor, rank), strides) for rank in ranks]
            self._unposted += [(bytes_of(it), rank) for rank, it in zip(ranks, parts, strict=True) if it.numel()]
        return contents, tensor.device == self.device, tensor.dtype, tuple(tensor.shape), strides, placement

    def post(self) -> None:
        if self._unposted:
            tensors, self._unposted = self._unposted, []
            self._start("send", tensors)

    def receive(self, ticket: Any) -> Tensor:
        contents, is_on_device, dtype, shape, strides, placement = ticket
        if contents is not None:
            whole = torch.empty(0, dtype=dtype, device="cpu").set_(storage_from(contents), 0, shape, strides)
            own = whole if placement is None else dense_copy(placement.part(whole, self._peers.rank), strides)
            return own.to(self.device, non_blocking=True) if is_on_device else own
        with failing_as_transfer():
            shape = placement.local_shape(shape, self._peers.rank) if placement else shape
            own = dense_empty(shape, strides, dtype, self.device if is_on_device else "cpu")
        if own.numel():
            self._start("receive", [(bytes_of(own), 0)])
            self._finish()
        return own

    def gathering_ticket(self, parts: Sequence[Tensor], sizes: Sequence[int], are_outputs: bool) -> Any:
        return [_is_framed(part, size) for part, size in zip(parts, sizes, strict=True)]

    def gather(self, parts: Sequence[Part], ticket: Any) -> list[Tensor]:
        """All memory is taken before the hosts meet, so that no replica can fail to start its transfer."""
        peers = self._peers
        if peers.rank:
            own = [dense_copy(part, layout[2]) for part, _, layout in parts]
            framed = [contents_of(it.untyped_storage()) for it, is_framed in zip(own, ticket, strict=True) if is_framed]
            sent = [
                (bytes_of(it), 0) for it, is_framed in zip(own, ticket, strict=True) if it.numel() and not is_framed
            ]
            with peers.meeting(TO_CALLER + "gather", pickle.dumps(framed)):
                self._start("send", sent)
            self._finish()
            return []

        wholes, pieces, received = [], [], list[Addressed]()
        for (part, placement, (dtype, shape, strides)), is_framed in zip(parts, ticket, strict=True):
            wholes.append(whole := dense_empty(shape, strides, dtype, part.device))
            placement.put(whole, 0, part)
            for rank in range(1, peers.size):
                piece = dense_empty(placement.local_shape(shape, rank), strides, dtype, part.device)
                pieces.append((whole, placement, rank, piece, is_framed))
                received += [] if is_framed or not piece.numel() else [(bytes_of(piece), rank)]
        with peers.meeting(TO_CALLER + "gather", pickle.dumps([])) as payloads:
            self._start("receive", received)
        frames = [iter(pickle.loads(it)) for it in payloads]
        self._finish()
        for whole, placement, rank, piece, is_framed in pieces:
            if is_framed:
                piece.untyped_storage().copy_(storage_from(next(frames[rank])))
            placement.put(whole, rank, piece)
        return wholes

    def wait(self, check: WaitCheck = None) -> None:
        self.post()
        self._finish(check)
        # What reaches the user must be known to be whole. A worker only has to keep its own work in order.
        if self._stream and not self.endpoint.number:
            self._stream.synchronize(check)

    def _new_gradient_sum(self, weights: Sequence[Tensor], sparse: Collection[int]) -> BucketedGradientSum:
        return BucketedGradientSum(self, weights, sparse)

    # What a gradient sum needs.

    @property
    def needs_meetings(self) -> bool:
        return self._workers_use_nccl

    def meeting(self, tag: str) -> AbstractContextManager[object]:
        return self._peers.meeting(tag)

    def reduce(self, flat: Tensor) -> None:
        self.reductions += 1
        size = self._peers.size - (not self.endpoint.caller_has_rows)
        self._with_replicas.submit(partial(self._groups.replicas.reduce, flat, size))

    def deliver_totals(self, flats: Sequence[Tensor]) -> None:
        self._finish()
        if flats and not self.endpoint.caller_has_rows:
            other = 1 - self.endpoint.number
            self._start("receive" if other else "send", [(bytes_of(it), other) for it in flats])
            self._finish()

    # The caller's end calls the remaining methods in the workers' ends.

    def connect(self, rendezvous: Rendezvous) -> None:
        self._thread.submit(partial(self._groups.connect, rendezvous))

    def finish_connecting(self) -> tuple[bool, str | None]:
        """Take the new groups into use. Return whether they are NCCL's, and how that has failed its test here."""
        self._is_connected, self._workers_use_nccl = True, self._groups.nccl is not None
        if self._groups.nccl:
            self._stream = CommunicationStream(self.device)
            if self.endpoint.caller_has_rows:
                self._peers.nccl = self._groups.nccl, self._stream
        return self._workers_use_nccl, self._groups.complaint

    def allocate(self, number: int, size: int) -> None:
        if self.endpoint.number:
            with torch.inference_mode(False):
                self._flat[number] = torch.empty(size, dtype=torch.uint8, device=self.device)

    def receive_parameters(self, locations: Sequence[FlatLocation], freed: Sequence[int]) -> None:
        groups, chunks = self._groups, [location.within(self._flat) for location in locations]
        if chunks and not (self.endpoint.caller_has_rows or groups.replicas.rank):  # It passes the caller's on.
            self._start("receive", [(chunk, 0) for chunk in chunks])
            self._finish()
        for chunk in chunks:
            self._with_replicas.submit(partial(groups.replicas.broadcast, chunk))
        self._finish()
        for number in freed:
            self._flat.pop(number, None)


def _is_framed(tensor: Tensor, size: int) -> bool:
    return tensor.is_cpu and size <= _MOST_FRAMED_BYTES
