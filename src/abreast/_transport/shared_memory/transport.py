"""`SharedMemoryTransport` puts the parameters, the messages' tensors and the gradients where all processes see them."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, UntypedStorage

from ..._system.memory import require_memory
from ..._system.pages import PrivateMapping
from ..._system.waiting import WaitCheck
from ..interface import Endpoint, PassPlan, Transport, WorkerEnds
from ..peers import Peers, Relay
from .collectives import SharedPeers, close_all, open_doorbells
from .gradients import TOTALS, SharedGradientSum
from .mailbox import SharedMailbox
from .outputs import SEGMENTS, SharedOutputs
from .parameters import SharedLocation, SharedParameters, lend, make_private, move_to_shared_memory
from .scratch import TABLE_BYTES, Region
from .segment import Segment


class SharedMemoryTransport(Transport):
    """This is one process's end of the transport for CPU replicas on one machine. Nothing in it is ever in flight."""

    outputs: SharedOutputs

    def __init__(self, endpoint: Endpoint, descriptors: Sequence[int] = ()) -> None:
        super().__init__(endpoint)
        replicas, common = endpoint.workers + 1, 2 + TOTALS + SEGMENTS
        if descriptors:
            *self._segments, outbox = map(Segment, descriptors[: common + 1])
            requests, scratch, *others = self._segments
            doorbell, *self._bell_pushes = descriptors[common + 1 :]
            self._mailboxes = {0: SharedMailbox(outbox, requests)}
        else:
            requests, scratch, *others = self._segments = [Segment() for _ in range(common)]
            scratch.grow(TABLE_BYTES)
            self._mailboxes = {number: SharedMailbox(requests, Segment()) for number in range(1, replicas)}
            (doorbell, *self._doorbells), self._bell_pushes = open_doorbells(replicas)
            weakref.finalize(self, close_all, self._doorbells)
        self._totals, self.outputs = others[:TOTALS], SharedOutputs(others[TOTALS:])
        self._peers = SharedPeers(endpoint.number, scratch, doorbell, self._bell_pushes)
        self._factors = Region(scratch, endpoint.number, replicas, use=2)
        self._has_room_to_train = False

    def descriptors_for(self, number: int) -> Sequence[int]:
        segments = [*self._segments, self._mailboxes[number].inbox]
        return [*(segment.descriptor for segment in segments), self._doorbells[number - 1], *self._bell_pushes]

    def close(self) -> None:
        """The segments go with the last tensor that lies on them."""

    @staticmethod
    def adopt_parameters(tensors: Sequence[Tensor]) -> None:
        move_to_shared_memory(tensors)

    @staticmethod
    def release_parameters(tensors: Iterable[Tensor]) -> None:
        make_private(tensors)

    def parameter_buffer(self, tensors: Sequence[Tensor], workers: WorkerEnds) -> SharedParameters:
        return SharedParameters(tensors)

    def storage_at(self, location: SharedLocation) -> UntypedStorage:
        return location.storage()

    def await_parameters(self, location: SharedLocation | None = None) -> None:
        """Every process reads the one copy."""

    @staticmethod
    def lend_buffers(tensors: Sequence[Tensor]) -> bool:
        return lend(tensors)

    def borrow(self, location: SharedLocation) -> PrivateMapping:
        return PrivateMapping(location.segment.descriptor, location.offset, location.size)

    def mailboxes(self, number: int) -> Sequence[SharedMailbox]:
        return [self._mailboxes[number]]

    def audiences(self, workers: int) -> Sequence[range]:
        return [range(workers)]

    def dispatching(self, workers: WorkerEnds, plan: PassPlan | None) -> AbstractContextManager[None]:
        self._peers.reset()
        if plan and isinstance(plan.gradient_sum, SharedGradientSum):
            plan.gradient_sum.reset()
        return nullcontext()

    def post(self) -> None:
        """A packet needs no transfer."""

    def abort(self) -> None:
        """Nothing is ever under way."""

    def miss_pass(self, relay: Relay) -> None:
        """The other replicas hear of it from the caller."""

    def wait(self, check: WaitCheck = None) -> None:
        """What has been written has arrived."""

    def peers(self, relay: Relay) -> AbstractContextManager[Peers]:
        return self._peers.during_pass(relay)

    def replace_output_segment(self, buffer: int, segment: Segment) -> None:
        self.outputs.segments[buffer], self._segments = segment, []

    def require_room_to_train(self, gradient_bytes: Callable[[], int]) -> None:
        if not self._has_room_to_train:  # After the first step, that memory is in use already.
            way_out = "Freeze some parameters, or call the model under torch.no_grad()."
            require_memory(gradient_bytes(), "for the gradients", way_out)
            self._has_room_to_train = True

    def _new_gradient_sum(self, weights: Sequence[Tensor], sparse: set[int], replicas: int) -> SharedGradientSum:
        return SharedGradientSum(self._totals, self._peers, self._factors, weights, replicas)
