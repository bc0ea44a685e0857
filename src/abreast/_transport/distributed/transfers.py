"""One end's process groups, with the queues in which their transfers wait.

Every end queues them in the order of the instructions. None is queued before the frame that announces it has been sent,
since a transfer that spins on a GPU may hold up its whole process.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

from ..._errors import TransferError
from ..._system.waiting import WaitCheck
from ..interface import Endpoint, Transfers, WorkerEnds
from .backends import Addressed, NcclGroup
from .process_groups import ProcessGroups
from .queues import CommunicationStream, CommunicationThread

_CLOSING_SECONDS = 0.5


class QueuedTransfers(Transfers):
    """The transfers of one end of the distributed transport: gloo's in a thread, and NCCL's on a stream."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self.groups, self.hold_up_workers = endpoint, ProcessGroups(endpoint), endpoint.workers > 1
        self.thread = CommunicationThread(endpoint.device, on_failure=self.groups.abort)
        self.stream: CommunicationStream | None = None
        self.is_connected = self.replicas_use_nccl = False
        self.unposted: list[Addressed] = []
        self.workers: WorkerEnds | None = None

    @property
    def with_replicas(self) -> CommunicationStream | CommunicationThread:
        """The queue for the group of the replicas that have rows."""
        return self.stream or self.thread

    @property
    def nccl(self) -> tuple[NcclGroup, CommunicationStream] | None:
        """NCCL's group and queue, if every replica, the caller's included, is on a GPU of its own."""
        group, stream = self.groups.nccl, self.stream
        return (group, stream) if group and stream and self.endpoint.caller_has_rows else None

    def take_up_groups(self) -> None:
        self.is_connected, self.replicas_use_nccl = True, self.groups.nccl is not None
        self.stream = CommunicationStream(self.endpoint.device) if self.groups.nccl else None

    def start(self, direction: Literal["send", "receive"], tensors: Sequence[Addressed]) -> None:
        """Start transfers between the caller and workers. NCCL takes those that it can, and gloo the others."""
        if (nccl := self.nccl) and (on_gpus := [it for it in tensors if not it[0].is_cpu]):
            nccl[1].submit(partial(getattr(nccl[0], direction), on_gpus))
            tensors = [it for it in tensors if it[0].is_cpu]
        if tensors:
            is_on_host = all(tensor.is_cpu for tensor, _ in tensors)
            self.thread.submit(partial(getattr(self.groups.everyone, direction), tensors), is_on_host)

    def post(self) -> None:
        if self.unposted:
            tensors, self.unposted = self.unposted, []
            self.start("send", tensors)

    def finish(self, check: WaitCheck = None) -> None:
        """Have all that this thread does from now on follow its transfers. With NCCL, the host does not wait."""
        self.thread.wait(check or (self.workers.check() if self.workers else None))
        if self.stream:
            self.stream.wait()

    def can_block(self) -> bool:
        if self.is_connected:
            return self.stream is not None
        return self.endpoint.tries_nccl and self.endpoint.caller_has_rows  # The first session needs a watchdog too.

    def started(self) -> int:
        return self.thread.count + (self.stream.count if self.stream else 0)

    def are_unfinished(self) -> bool:
        """Connecting is start-up, which has a time limit of its own."""
        return self.is_connected and (self.thread.is_busy() or self.with_replicas.is_busy())

    def own_failure(self) -> TransferError | None:
        return self.thread.failure

    def abort(self) -> None:
        if self.stream:
            self.stream.stop()
        self.groups.abort(_CLOSING_SECONDS)

    def close(self) -> None:
        self.abort()
        self.thread.stop(_CLOSING_SECONDS)
        if self.stream:
            with suppress(RuntimeError):  # After an assertion in a kernel, every call to CUDA raises.
                self.stream.drain(_CLOSING_SECONDS / 2)
        self.groups.close()
        self.workers, self.unposted = None, []
