"""These are private process groups of gloo and NCCL. They are not registered, so the default group stays the user's.

Every call here waits. A gloo group's until the transfer is done, an NCCL group's only on the current stream.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..._torch.private import gloo_backend, nccl_backend

dist: Any = torch.distributed
"""Its names are looked up late, since some builds of torch lack them."""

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


class Group:
    """This is a process group whose root is rank 0. It takes flat, dense and real tensors, as every back end does."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self.rank: int = backend.rank()
        self.size: int = backend.size()
        self._backend = backend
        self._device = device

    def send(self, tensor: Tensor, rank: int) -> None:
        self._wait(self._backend.send([tensor.to(self._device)], rank, 0))

    def receive(self, tensor: Tensor, rank: int) -> None:
        with self._staged(tensor, reads=False, writes=True) as staged:
            self._wait(self._backend.recv([staged], rank, 0))

    def broadcast(self, tensor: Tensor) -> None:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, _NO_HURRY
        with self._staged(tensor, reads=not self.rank, writes=bool(self.rank)) as staged:
            self._wait(self._backend.broadcast([staged], options))

    def reduce(self, tensor: Tensor) -> None:
        """Leave the sum in the root's tensor, and anything in the others'."""
        options = dist.ReduceOptions()
        options.rootRank, options.timeout = 0, _NO_HURRY
        self._wait(self._backend.reduce([tensor], options))

    def abort(self) -> None:
        """End every wait for a transfer of this group. Any thread may call this."""
        self._backend.abort()

    def _wait(self, work: Any) -> None:
        work.wait()

    @contextmanager
    def _staged(self, tensor: Tensor, reads: bool, writes: bool) -> Iterator[Tensor]:
        if tensor.device == self._device:
            yield tensor
            return
        yield (staged := tensor.to(self._device) if reads else torch.empty_like(tensor, device=self._device))
        if writes:
            tensor.copy_(staged)


class GlooGroup(Group):
    """This is a group of gloo's. It cannot send from a GPU, so tensors there go by way of the host."""

    def __init__(self, store: Store, rank: int, size: int, host: str, interface: str | None) -> None:
        super().__init__(gloo_backend(store, rank, size, host, interface, RENDEZVOUS_TIME), torch.device("cpu"))

    def reduce(self, tensor: Tensor) -> None:
        """Reduce up a binary tree. gloo's own takes more than twice as long between two processes."""
        children = [child for child in (2 * self.rank + 1, 2 * self.rank + 2) if child < self.size]
        theirs = torch.empty_like(tensor) if children else tensor
        for child in children:
            self.receive(theirs, child)
            tensor.add_(theirs)
        if self.rank:
            self.send(tensor, (self.rank - 1) // 2)

    def abort(self) -> None:
        """gloo's `abort` does nothing. But when a wait runs out, it closes all of the group's connections."""
        for rank in set(range(self.size)) - {self.rank}:
            with suppress(RuntimeError):
                self._backend.recv([torch.empty(1, device="cpu")], rank, _NEVER_SENT).wait(timedelta(milliseconds=1))

    def _wait(self, work: Any) -> None:
        work.wait(_NO_HURRY)


def open_nccl(store: Store, rank: int, size: int, device: torch.device) -> Group:
    with environment(_NCCL_MANNERS):
        return Group(nccl_backend(store, rank, size, _NO_HURRY), device)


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
