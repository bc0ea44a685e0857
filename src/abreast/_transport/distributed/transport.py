"""`DistributedTransport` queues sends, broadcasts and reductions, which a thread makes while the process computes.

Each end must queue the same transfers in the same order as the other ends that they involve.
"""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..._errors import users_stack_level
from ..._system.waiting import WaitCheck
from ..interface import Endpoint, GradientSum, Transport, View, WorkerEnds
from ..peers import Peers, Relay
from .communication_thread import CommunicationThread
from .gradients import BucketedGradientSum, BucketSize
from .parameters import CopiedParameters, FlatLocation, ParameterCopies, Stretch
from .process_groups import ProcessGroups, Rendezvous

_CLOSING_SECONDS = 0.5


class DistributedTransport(Transport):
    """This is one process's end of the transport for GPUs and clusters. It connects when it is first needed."""

    overlaps = True
    """Whether gradients are reduced while the backward pass runs. The benchmark measures what that gains."""

    def __init__(self, endpoint: Endpoint, descriptors: Sequence[int] = ()) -> None:
        super().__init__(endpoint)
        self._groups = ProcessGroups(endpoint)
        self._thread = CommunicationThread(self.device, on_failure=self._groups.abort)
        self._is_connected = False
        self._flat: dict[int, Tensor] = {}
        """This process's flat copies of the parameters, as bytes, by number."""
        self._copies = ParameterCopies(self._flat)

    def descriptors_for(self, number: int) -> Sequence[int]:
        return ()

    def close(self) -> None:
        aborter = threading.Thread(target=self._groups.abort, name="abreast abort", daemon=True)
        try:  # Aborting NCCL can hang, and the user may be waiting for an error.
            aborter.start()
            aborter.join(_CLOSING_SECONDS)
        except RuntimeError:  # The interpreter is exiting.
            self._groups.abort()
        self._thread.stop(_CLOSING_SECONDS)
        self._flat.clear()
        self._sums.clear()

    @staticmethod
    def adopt_parameters(tensors: Sequence[Tensor]) -> None:
        """The model's tensors stay where they are, and are copied."""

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
        self._is_connected = True
        if complaint := next(filter(None, [self.complaint(), *workers.call_everywhere("complaint")]), None):
            warnings.warn(
                f"NCCL failed a test transfer ({complaint}), so abreast moves tensors through the host with gloo, "
                "which is slower. NCCL_DEBUG=INFO may show why, and NCCL_P2P_DISABLE=1 often helps.",
                RuntimeWarning,
                stacklevel=users_stack_level(),
            )

    def storage_at(self, location: FlatLocation) -> UntypedStorage:
        return location.storage(self._flat)

    def mailbox(self, number: int) -> "_DistributedMailbox":
        send, receive = partial(self._groups.send, number=number), partial(self._groups.receive, number=number)
        return _DistributedMailbox(self.device, self._thread, send, receive)

    def audiences(self, workers: int) -> Sequence[range]:
        return [range(index, index + 1) for index in range(workers)]

    @contextmanager
    def dispatching(self, workers: WorkerEnds, gradient_sum: GradientSum | None) -> Iterator[None]:
        stretches, freed = self._copies.take_changes()
        if stretches or freed:
            workers.notify(1, "update_parameters", stretches, freed)
            self.update_parameters(stretches, freed)
        yield
        if isinstance(gradient_sum, BucketedGradientSum) and gradient_sum.sizes:
            first_idle = gradient_sum.replicas + (not self.endpoint.caller_is_replica)
            workers.notify(first_idle, "reduce_zeros", gradient_sum.sizes)
            if not self.endpoint.caller_is_replica:
                gradient_sum.receive()

    def wait(self, check: WaitCheck = None) -> None:
        self._thread.wait(check)

    def peers(self, relay: Relay) -> AbstractContextManager[Peers]:
        return nullcontext(relay)

    def require_room_to_train(self, gradient_bytes: Callable[[], int]) -> None:
        """The memory is a GPU's or another machine's, and running out of it is an ordinary exception there."""

    def _new_gradient_sum(self, weights: Sequence[Tensor], sparse: set[int], replicas: int) -> BucketedGradientSum:
        return BucketedGradientSum(self, weights, sparse, replicas)

    def reduce(self, tensor: Tensor) -> None:
        """Queue the transfer that leaves the sum of all replicas' tensors in the caller's."""
        self._thread.submit(partial(self._groups.reduce, tensor))

    # The caller's end calls the remaining methods in the workers' ends.

    def connect(self, rendezvous: Rendezvous) -> None:
        self._thread.submit(partial(self._groups.connect, rendezvous))

    def complaint(self) -> str | None:
        return self._groups.complaint

    def allocate(self, number: int, size: int) -> None:
        with torch.inference_mode(False):
            self._flat[number] = torch.empty(size, dtype=torch.uint8, device=self.device)

    def update_parameters(self, stretches: Sequence[Stretch], freed: Sequence[int]) -> None:
        """Broadcast some stretches of the flat copies, and drop the copies that are no longer used."""
        for number, start, stop in stretches:
            self._thread.submit(partial(self._groups.broadcast, self._flat[number][start:stop]))
        for number in freed:
            self._flat.pop(number, None)

    def reduce_zeros(self, sizes: Sequence[BucketSize]) -> None:
        """Take part in reductions without adding anything."""

        def reduce(dtype: torch.dtype, length: int) -> None:
            self._groups.reduce(torch.zeros(length, dtype=dtype, device=self.device))

        for size in sizes:
            self._thread.submit(partial(reduce, *size))


class _DistributedMailbox(NamedTuple):
    """This mailbox makes a new packet for each message, and sends it from point to point."""

    device: torch.device
    thread: CommunicationThread
    send: Callable[[Tensor], None]
    receive: Callable[[Tensor], None]

    def prepare(self, size: int) -> tuple[View, Callable[[], None]]:
        packet = torch.empty(size, dtype=torch.uint8, device=self.device)
        return partial(_view, packet), partial(self.thread.submit, partial(self.send, packet)) if size else lambda: None

    def accept(self, size: int) -> View:
        packet = torch.empty(size, dtype=torch.uint8, device=self.device)
        if size:
            self.thread.submit(partial(self.receive, packet))
        return partial(_view, packet)


def _view(packet: Tensor, offset: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    empty = torch.empty(0, dtype=dtype, device=packet.device)
    return empty.set_(packet.untyped_storage(), offset // dtype.itemsize, shape, strides)
