"""On GPUs, the replicas' hosts meet before each collective, and only then put it on their streams.

NCCL pairs operations by their order alone. One that is not matched spins for ever, and with it whatever waits for that
GPU. After a meeting, every replica is known to start the same one. So an exception in a replica never needs an abort,
and no replica computes on values that another has made up. The hosts do not wait for their GPUs.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from ..peers import DeviceCollectives, Relay
from .queues import failing_as_transfer
from .transfers import QueuedTransfers


class DistributedPeers:
    """The distributed transport's `Peers`. Their hosts exchange by way of the caller."""

    def __init__(self, relay: Relay, transfers: QueuedTransfers) -> None:
        self.rank, self.device, self._relay, self._transfers = relay.rank, transfers.endpoint.device, relay, transfers
        self._are_all_on_gpus = transfers.endpoint.has_gpus and transfers.endpoint.caller_has_rows

    @property
    def size(self) -> int:
        return self._relay.size

    @property
    def on_device(self) -> DeviceCollectives | None:
        return self if self._are_all_on_gpus else None

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        return self._relay.exchange(tag, payload)  # Keeping the bound method would keep a dropped model's workers.

    @contextmanager
    def meeting(self, tag: str, payload: bytes = b"") -> Iterator[list[bytes]]:
        """Exchange with the other hosts, and surround the start of the transfer that all have thereby agreed on."""
        self._transfers.are_in_doubt = True  # It stays set if the meeting is cut short.
        with failing_as_transfer() if self.rank else nullcontext():  # The caller's error may be the user's own.
            yield self.exchange(tag, payload)
        self._transfers.are_in_doubt = False

    def all_reduce(self, tag: str, tensor: Tensor) -> None:
        if (nccl := self._transfers.nccl) is None:
            tensor.copy_(self.all_gather(tag, tensor).sum(0))
            return
        with self.meeting(f"{tag} {tensor.nbytes}"):
            nccl[1].run(partial(nccl[0].all_reduce, tensor, self.size))

    def all_gather(self, tag: str, own: Tensor) -> Tensor:
        if (nccl := self._transfers.nccl) is None:
            parts = self.exchange(f"{tag} {own.nbytes}", own.cpu().view(torch.uint8).numpy().tobytes())
            return torch.frombuffer(bytearray().join(parts), dtype=own.dtype).view(self.size, -1).to(own.device)
        # Kernels that are queued behind an aborted transfer still run. Zeros would give BatchNorm NaNs, on which later
        # kernels assert, and that would end this process's CUDA context.
        table = own.repeat(self.size, 1)
        with self.meeting(f"{tag} {own.nbytes}"):
            nccl[1].run(partial(nccl[0].all_gather, table, own))
        return table
