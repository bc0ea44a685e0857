"""`SharedMemoryTransport` puts the parameters, the messages' tensors and the gradients where all processes see them."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..._system.memory import require_memory
from ..._system.waiting import WaitCheck
from ..interface import Endpoint, GradientSum, Transport, View, WorkerEnds
from ..peers import Peers
from .gradients import GradientBuffers, SharedGradientSum
from .parameters import SharedLocation, SharedParameters, make_private, move_to_shared_memory
from .segment import Segment, tensor_in

_CPU = torch.device("cpu")


class SharedMailbox(NamedTuple):
    """This mailbox has a segment for each direction. A packet is overwritten by the sender's next one."""

    outbox: Segment
    inbox: Segment

    @property
    def device(self) -> torch.device:
        return _CPU

    def prepare(self, size: int) -> tuple[View, Callable[[], None]]:
        self.outbox.grow(size)
        return partial(tensor_in, self.outbox.memory(size)), lambda: None

    def accept(self, size: int) -> View:
        return partial(tensor_in, self.inbox.memory(size))


class SharedMemoryTransport(Transport):
    """This is one process's end of the transport for CPU replicas on one machine. Nothing in it is ever in flight."""

    def __init__(self, endpoint: Endpoint, descriptors: Sequence[int] = ()) -> None:
        super().__init__(endpoint)
        if descriptors:
            inbox, outbox, *others = map(Segment, descriptors)
            self._mailboxes, self._gradients = {0: SharedMailbox(outbox, inbox)}, GradientBuffers(others)
        else:
            self._mailboxes = {it + 1: SharedMailbox(Segment(), Segment()) for it in range(endpoint.workers)}
            self._gradients = GradientBuffers.create()
        self._has_room_to_train = False

    def descriptors_for(self, number: int) -> Sequence[int]:
        return [segment.descriptor for segment in (*self._mailboxes[number], *self._gradients.segments)]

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

    def mailbox(self, number: int) -> SharedMailbox:
        return self._mailboxes[number]

    def dispatching(self, workers: WorkerEnds, gradient_sum: GradientSum | None) -> AbstractContextManager[None]:
        return nullcontext()

    def wait(self, check: WaitCheck = None) -> None:
        """What has been written has arrived."""

    def peers(self, relayed: Peers) -> Peers:
        return relayed

    def require_room_to_train(self, gradient_bytes: Callable[[], int]) -> None:
        if not self._has_room_to_train:  # After the first step, that memory is in use already.
            # Each replica has its own gradients, and all but one a copy of them in the gradient buffers.
            replicas = self.endpoint.workers + 1
            way_out = "Use fewer replicas, freeze some parameters, or call the model under torch.no_grad()."
            require_memory((2 * replicas - 1) * gradient_bytes(), f"for the gradients of {replicas} replicas", way_out)
            self._has_room_to_train = True

    def _new_gradient_sum(self, weights: Sequence[Tensor], sparse: set[int], replicas: int) -> SharedGradientSum:
        return SharedGradientSum(self._gradients, weights, replicas)
