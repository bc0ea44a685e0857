"""The transport for GPUs and clusters sends, broadcasts and reduces tensors while the process computes."""

import pickle
import warnings
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..._errors import users_stack_level
from ..._system.waiting import WaitCheck
from ..._torch.storage import bytes_of, contents_of, dense_copy, dense_empty, storage_from
from ..interface import Endpoint, Part, Placing, Transport, WorkerEnds
from ..peers import TO_CALLER, Peers, Relay
from .backends import Addressed
from .gradients import BucketedGradientSum
from .parameters import CopiedParameters, FlatLocation, ParameterCopies
from .peers import DistributedPeers
from .process_groups import Rendezvous
from .queues import failing_as_transfer
from .transfers import QueuedTransfers

_MOST_FRAMED_BYTES = 1 << 16
"""A tensor on the host that is no larger travels within a frame, which is faster than a transfer of its own."""


class DistributedTransport(Transport):
    """One process's end of the transport for GPUs and clusters. It connects when it is first needed."""

    staying_bytes = 64 << 20
    transfers: QueuedTransfers

    def __init__(self, endpoint: Endpoint, descriptors: Sequence[int] = ()) -> None:
        super().__init__(endpoint)
        self.transfers = QueuedTransfers(endpoint)
        self._groups, self._copies = self.transfers.groups, ParameterCopies(self.device)
        self._flat: dict[int, Tensor] = {}
        """A worker's flat copies of the parameters, as bytes, by number."""

    def open(self, relay: Relay, workers: WorkerEnds | None = None) -> Peers:
        self._peers, self.transfers.workers = DistributedPeers(relay, self.transfers), workers
        return self._peers

    def begin(self, ticket: Any = None) -> Any:
        self.transfers.are_in_doubt, self.transfers.reductions = False, 0
        if self.transfers.workers is not None and not self.transfers.is_connected:
            self._connect(self.transfers.workers)

    def _connect(self, workers: WorkerEnds) -> None:
        workers.call_everywhere("connect", self._groups.host_rendezvous(), is_slow=True)
        outcomes = workers.call_everywhere("finish_connecting")
        self.transfers.replicas_use_nccl = outcomes[0][0]
        if complaint := next(filter(None, [self._groups.complaint, *(complaint for _, complaint in outcomes)]), None):
            warnings.warn(
                f"NCCL failed a test transfer ({complaint}), so abreast moves tensors through the host with gloo, "
                "which is slower. NCCL_DEBUG=INFO may show why, and NCCL_P2P_DISABLE=1 often helps.",
                RuntimeWarning,
                stacklevel=users_stack_level(),
            )

    def close(self) -> None:
        self.transfers.close()
        self._sums.clear()

    def parameter_buffer(self, tensors: Sequence[Tensor]) -> CopiedParameters:
        assert self.transfers.workers is not None
        return self._copies.add(
            tensors, partial(self.transfers.workers.call_everywhere, "allocate"), self._send_parameters
        )

    def _send_parameters(self) -> None:
        chunks, freed = self._copies.take_changes()
        if self.transfers.workers is not None and (chunks or freed):
            self.transfers.workers.notify("receive_parameters", [chunk.location for chunk in chunks], freed)
        for chunk in chunks:
            self.transfers.with_replicas.submit(partial(chunk.send, self._broadcast))
        # What follows may edit the model's memory, or read the digests. The workers cannot begin any sooner.
        if not all(chunk.is_recorded for chunk in chunks):
            self.transfers.finish()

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

    def send(self, tensor: Tensor, strides: tuple[int, ...], placement: Placing | None) -> Any:
        contents, ranks = None, range(1, self._peers.size)
        if _is_framed(tensor, tensor.nbytes):
            contents = contents_of(dense_copy(tensor, strides).untyped_storage())
        else:
            if placement is None:
                parts = [dense_copy(tensor, strides)] * len(ranks)
            else:
                parts = [dense_copy(placement.part(tensor, rank), strides) for rank in ranks]
            self.transfers.unposted += [
                (bytes_of(it), rank) for rank, it in zip(ranks, parts, strict=True) if it.numel()
            ]
        return contents, tensor.device == self.device, tensor.dtype, tuple(tensor.shape), strides, placement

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
            self.transfers.start("receive", [(bytes_of(own), 0)])
            self.transfers.finish()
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
                self.transfers.start("send", sent)
            self.transfers.finish()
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
            self.transfers.start("receive", received)
        frames = [iter(pickle.loads(it)) for it in payloads]
        self.transfers.finish()
        for whole, placement, rank, piece, is_framed in pieces:
            if is_framed:
                piece.untyped_storage().copy_(storage_from(next(frames[rank])))
            placement.put(whole, rank, piece)
        return wholes

    def wait(self, check: WaitCheck = None) -> None:
        self.transfers.post()
        self.transfers.finish(check)
        # What reaches the user must be known to be whole. A worker only has to keep its own work in order.
        if self.transfers.stream and not self.endpoint.number:
            self.transfers.stream.synchronize(check)

    def _new_gradient_sum(self, weights: Sequence[Tensor], sparse: Collection[int]) -> BucketedGradientSum:
        return BucketedGradientSum(self._peers, self.transfers, weights, sparse)

    # The caller's end calls the remaining methods in the workers' ends.

    def connect(self, rendezvous: Rendezvous) -> None:
        self.transfers.thread.submit(partial(self._groups.connect, rendezvous))

    def finish_connecting(self) -> tuple[bool, str | None]:
        """Take the new groups into use. Return whether they are NCCL's, and how that has failed its test here."""
        self.transfers.take_up_groups()
        return self.transfers.replicas_use_nccl, self._groups.complaint

    def allocate(self, number: int, size: int) -> None:
        if self.endpoint.number:
            with torch.inference_mode(False):
                self._flat[number] = torch.empty(size, dtype=torch.uint8, device=self.device)

    def receive_parameters(self, locations: Sequence[FlatLocation], freed: Sequence[int]) -> None:
        groups, chunks = self._groups, [location.within(self._flat) for location in locations]
        if chunks and not (self.endpoint.caller_has_rows or groups.replicas.rank):  # It passes the caller's on.
            self.transfers.start("receive", [(chunk, 0) for chunk in chunks])
            self.transfers.finish()
        for chunk in chunks:
            self.transfers.with_replicas.submit(partial(groups.replicas.broadcast, chunk))
        self.transfers.finish()
        for number in freed:
            self._flat.pop(number, None)


def _is_framed(tensor: Tensor, size: int) -> bool:
    return tensor.is_cpu and size <= _MOST_FRAMED_BYTES
