"""`SharedMemoryTransport` puts parameters, inputs, outputs and gradients where all processes see them."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from ..._system.waiting import WaitCheck
from ..._torch.storage import aligned, dense_copy
from ..interface import Endpoint, Part, Placing, Transport, WorkerEnds
from ..peers import Peers, Relay
from . import lending
from .collectives import SharedPeers, closing, open_doorbells
from .gradients import TOTALS, SharedGradientSum
from .outputs import SEGMENTS, SharedOutputs
from .parameters import SharedLocation, SharedParameters
from .scratch import TABLE_BYTES, Region
from .segment import HighWaterMark, SharedSegment, tensor_in

_LEAST_CUT_BYTES = 1 << 20


class SharedMemoryTransport(Transport):
    """One process's end of the transport for CPU replicas on one machine. Nothing in it is ever in flight."""

    def __init__(self, endpoint: Endpoint, descriptors: Sequence[int] = ()) -> None:
        super().__init__(endpoint)
        replicas, common = endpoint.workers + 1, 2 + TOTALS + SEGMENTS
        if descriptors:
            self._segments = list(map(SharedSegment, descriptors[:common]))
            doorbell, *self._bell_pushes = descriptors[common:]
        else:
            self._segments = [SharedSegment() for _ in range(common)]
            self._segments[1].grow(TABLE_BYTES)
            (doorbell, *self._doorbells), self._bell_pushes = open_doorbells(replicas)
            self._closer = closing(self._doorbells)
        self._inputs, scratch, *others = self._segments
        self._totals, self._outputs = others[:TOTALS], SharedOutputs(others[TOTALS:])
        self._peers = SharedPeers(endpoint.number, scratch, doorbell, self._bell_pushes)
        self._factors = Region(scratch, endpoint.number, replicas, use=2)
        self._sent = self._most_sent = self._exchanges_when_sent = 0
        self._mark = HighWaterMark()

    def descriptors_for(self, number: int) -> Sequence[int]:
        return [*(segment.descriptor for segment in self._segments), self._doorbells[number - 1], *self._bell_pushes]

    def open(self, relay: Relay, workers: WorkerEnds | None = None) -> Peers:
        self._peers.relay, self._workers = relay, workers
        return self._peers

    def begin(self, ticket: Any = None) -> Any:
        # After a failure, a worker may have got one exchange further than the caller.
        self._peers.begin(count := self._peers.count + 2 if ticket is None else ticket)
        return count

    def close(self) -> None:
        """The segments go with the last tensor that lies on them."""
        self._peers.relay = self._workers = None
        for total in self._totals:
            lending.retire(total)

    def parameter_buffer(self, tensors: Sequence[Tensor]) -> SharedParameters:
        return SharedParameters(tensors)

    def storage_at(self, location: SharedLocation) -> UntypedStorage:
        return location.storage()

    @property
    def unread_bytes(self) -> int:  # type: ignore[override]
        """A worker that has come to an exchange has taken all that was sent before it."""
        return self._sent if self._exchanges_when_sent == self._peers.count else 0

    def send(self, tensor: Tensor, strides: tuple[int, ...], placement: Placing | None) -> Any:
        offset, layout = self.unread_bytes, (tensor.dtype, tuple(tensor.shape), strides)
        self._inputs.grow(end := offset + aligned(tensor.nbytes))
        whole = tensor_in(self._inputs.memory(end), offset, *layout)
        if placement is None or tensor.nbytes < _LEAST_CUT_BYTES:
            whole.copy_(tensor)
        else:  # The pages of the caller's own part are never touched, and so take no memory.
            for rank in range(1, self._peers.size):
                placement.put(whole, rank, placement.part(tensor, rank))
        self._sent, self._most_sent, self._exchanges_when_sent = end, max(self._most_sent, end), self._peers.count
        return offset, end, layout, placement

    def receive(self, ticket: Any) -> Tensor:
        offset, end, layout, placement = ticket
        whole = tensor_in(self._inputs.memory(end), offset, *layout)
        return dense_copy(whole if placement is None else placement.part(whole, self._peers.rank), layout[2])

    def gathering_ticket(self, parts: Sequence[Tensor], sizes: Sequence[int], are_outputs: bool) -> Any:
        assert self._workers is not None
        return self._outputs.reserve(self._workers, are_outputs)

    def gather(self, parts: Sequence[Part], ticket: Any) -> list[Tensor]:
        layouts, rank = [layout for _, _, layout in parts], self._peers.rank
        for whole, (part, placement, _) in zip(self._outputs.open(ticket, layouts), parts, strict=True):
            placement.put(whole, rank, part)
        self._peers.exchange("gathered", b"")
        return [] if rank else self._outputs.collect(ticket, layouts)

    def replace_segment(self, use: str, buffer: int, segment: SharedSegment) -> None:
        (self._totals if use == "totals" else self._outputs.segments)[buffer], self._segments = segment, []

    def wait(self, check: WaitCheck = None) -> None:
        """Nothing needs waiting for. But this is a good moment to give back what the inputs no longer need."""
        if self._most_sent and not self.unread_bytes:
            self._inputs.give_back(self._most_sent, self._mark.surplus_after(self._most_sent))
            self._most_sent = 0

    def _new_gradient_sum(self, weights: Sequence[Tensor], sparse: Collection[int]) -> SharedGradientSum:
        return SharedGradientSum(self._totals, self._peers, self._factors, weights, self._workers)
