"""Private process groups of gloo and NCCL. They are not registered, so the default group stays the user's.

Every call here waits. A gloo group's until the transfer is done, an NCCL group's only on the current stream.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..._torch.distributed import all_gather_into, coalesced, gloo_backend, nccl_backend

dist: Any = torch.distributed
"""The module's names are looked up late, since some builds of torch lack them."""

Store: TypeAlias = Any

RENDEZVOUS_TIME = timedelta(seconds=120)
"""Processes that are all up get this long to find each other."""

_NO_HURRY = timedelta(days=14)
"""The caller keeps the user's time limit. One that runs out in torch would also count a suspension by Ctrl-Z."""

_NEVER_SENT = 1

_NCCL_MANNERS = {
    # By default, each of these lets one of torch's threads end the process over a peer's fault. That is the caller.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
}


Addressed = tuple[Tensor, int]
"""A tensor, with the rank that it goes to or comes from."""


class Group(ABC):
    """A process group whose root is rank 0. It takes flat, dense and real tensors, as every back end does.

    Where a method has a `size`, only the first so many ranks call it.
    """

    def __init__(self, backend: Any) -> None:
        self.rank: int = backend.rank()
        self.size: int = backend.size()
        self._backend = backend

    @abstractmethod
    def send(self, tensors: Sequence[Addressed]) -> None: ...

    @abstractmethod
    def receive(self, tensors: Sequence[Addressed]) -> None: ...

    @abstractmethod
    def broadcast(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def reduce(self, tensor: Tensor, size: int) -> None:
        """Leave the sum in the root's tensor, and anything in the others'."""

    @abstractmethod
    def abort(self) -> None:
        """End every wait for a transfer of this group. Any thread may call this."""


class GlooGroup(Group):
    """A group of gloo's. It cannot send from a GPU, so tensors there go by way of the host."""

    def __init__(self, store: Store, rank: int, size: int, host: str, interface: str | None) -> None:
        super().__init__(gloo_backend(store, rank, size, host, interface, RENDEZVOUS_TIME))

    def send(self, tensors: Sequence[Addressed]) -> None:
        for work in [self._backend.send([tensor.cpu()], rank, 0) for tensor, rank in tensors]:
            work.wait(_NO_HURRY)

    def receive(self, tensors: Sequence[Addressed]) -> None:
        staged = [_room_on_host(tensor) for tensor, _ in tensors]
        works = [self._backend.recv([room], rank, 0) for room, (_, rank) in zip(staged, tensors, strict=True)]
        for work, room, (tensor, _) in zip(works, staged, tensors, strict=True):
            work.wait(_NO_HURRY)
            if room is not tensor:
                tensor.copy_(room)

    def broadcast(self, tensor: Tensor) -> None:
        staged = _room_on_host(tensor) if self.rank else tensor.cpu()
        self._backend.broadcast([staged], _from_root(dist.BroadcastOptions())).wait(_NO_HURRY)
        if self.rank and staged is not tensor:
            tensor.copy_(staged)

    def reduce(self, tensor: Tensor, size: int) -> None:
        """Reduce up a binary tree. gloo's own takes more than twice as long between two processes."""
        children = [child for child in (2 * self.rank + 1, 2 * self.rank + 2) if child < size]
        theirs = torch.empty_like(tensor) if children else tensor
        for child in children:
            self.receive([(theirs, child)])
            tensor.add_(theirs)
        if self.rank:
            self.send([(tensor, (self.rank - 1) // 2)])

    def abort(self) -> None:
        """gloo's `abort` does nothing. But when a wait runs out, it closes all of the group's connections."""
        for rank in set(range(self.size)) - {self.rank}:
            with suppress(RuntimeError):
                self._backend.recv([torch.empty(1, device="cpu")], rank, _NEVER_SENT).wait(timedelta(milliseconds=1))


class NcclGroup(Group):
    """A group of NCCL's, with a single communicator. Its abort, or a member's death, tells no other member.

    NCCL's collectives need every rank. Among fewer, tensors go from point to point, by way of the root.
    """

    def __init__(self, store: Store, rank: int, size: int) -> None:
        with environment(_NCCL_MANNERS):
            super().__init__(nccl_backend(store, rank, size, _NO_HURRY))

    def connect(self, device: torch.device) -> None:
        self._backend.eager_connect_single_device(device)

    def send(self, tensors: Sequence[Addressed]) -> None:
        coalesced(self._backend, self._backend.send, tensors).wait()

    def receive(self, tensors: Sequence[Addressed]) -> None:
        coalesced(self._backend, self._backend.recv, tensors).wait()

    def broadcast(self, tensor: Tensor) -> None:
        self._backend.broadcast([tensor], _from_root(dist.BroadcastOptions())).wait()

    def reduce(self, tensor: Tensor, size: int) -> None:
        if size == self.size:
            self._backend.reduce([tensor], _from_root(dist.ReduceOptions())).wait()
        elif self.rank:
            self.send([(tensor, 0)])
        else:
            theirs = torch.empty_like(tensor)
            for rank in range(1, size):
                self.receive([(theirs, rank)])
                tensor.add_(theirs)

    def all_reduce(self, tensor: Tensor, size: int) -> None:
        if size == self.size:
            self._backend.allreduce([tensor], dist.AllreduceOptions()).wait()
        else:
            self.reduce(tensor, size)
            self._pass_on(tensor, size)

    def all_gather(self, table: Tensor, own: Tensor) -> None:
        """Fill a table that has a row for each rank that takes part."""
        if (size := len(table)) == self.size:
            all_gather_into(self._backend, table.view(-1), own).wait()
            return
        if self.rank:
            self.send([(own, 0)])
        else:
            table[0].copy_(own)
            self.receive([(table[rank], rank) for rank in range(1, size)])
        self._pass_on(table.view(-1), size)

    def _pass_on(self, tensor: Tensor, size: int) -> None:
        if self.rank:
            self.receive([(tensor, 0)])
        else:
            self.send([(tensor, rank) for rank in range(1, size)])

    def abort(self) -> None:
        self._backend.abort()


def _from_root(options: Any) -> Any:
    options.rootRank, options.timeout = 0, _NO_HURRY
    return options


def _room_on_host(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu")


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables for a while, since torch and NCCL take some settings in no other way."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
