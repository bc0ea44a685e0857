"""Combining small tensors over the replicas, in the middle of a forward or backward pass."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._links.peers import Peers


class Pool:
    """The pooled steps of one call, and of the backward passes through it.

    Each step's tag says what is pooled and counts the steps before it. Replicas that have taken different paths
    through the model then fail to meet, where they would otherwise pool one layer's values with another's.
    """

    def __init__(self, peers: Peers, weights_and_buffers: Sequence[Tensor]) -> None:
        self._peers = peers
        self.rank, self.size = peers.rank, peers.size
        self._steps = 0
        self._tensors = weights_and_buffers
        self._indices: dict[int, int] = {}

    def next_tag(self, kind: str, owned: Tensor | None = None) -> str:
        """A tag for a new step. `owned` is a tensor of the layer's, by which other replicas know the layer."""
        self._indices = self._indices or {id(tensor): index for index, tensor in enumerate(self._tensors)}
        self._steps += 1
        return f"{kind} {self._indices.get(id(owned))} {self._steps}"

    def gather(self, tag: str, values: NDArray[Any]) -> NDArray[Any]:
        """Every replica's values, stacked."""
        joined = self._peers.exchange(tag, values.tobytes())
        return np.ndarray((self.size, *values.shape), values.dtype, joined)

    def add_up(self, tag: str, values: NDArray[Any]) -> NDArray[Any]:
        """The sum of every replica's values, the same to the last bit in each."""
        total: NDArray[Any] = np.add.reduce(self.gather(tag, values))
        return total

    def sum(self, kind: str, tensor: Tensor) -> Tensor:
        """The sum over all replicas, differentiable to any order."""
        total: Tensor = _Sum.apply(tensor, self, self.next_tag(f"{kind} {[*tensor.shape]}"))  # type: ignore[no-untyped-call]
        return total


class _Sum(torch.autograd.Function):
    """Each replica's copy of the sum gets its own gradient, so the gradient of each term is again a sum."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, pool: Pool, tag: str) -> Tensor:
        ctx.pool, ctx.tag = pool, tag
        exact = torch.promote_types(tensor.dtype, torch.float64) if _is_inexact(tensor) else torch.int64
        total = pool.add_up(tag, tensor.detach().to(exact).numpy(force=True))
        return torch.tensor(total).to(tensor.dtype).to(tensor.device, non_blocking=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Sum.apply(gradient, ctx.pool, f"{ctx.tag} backward"), None, None  # type: ignore[no-untyped-call]


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _Running(threading.local):
    pool: Pool | None = None


_running = _Running()


@contextmanager
def pooling_through(pool: Pool) -> Iterator[None]:
    """Around a replica's pass."""
    before, _running.pool = _running.pool, pool
    try:
        yield
    finally:
        _running.pool = before


def inside_replica() -> bool:
    """Whether this thread is running a share. A parallelized model that is called from there just runs."""
    return _running.pool is not None


def current_pool() -> Pool | None:
    """That of the share which this thread is running, unless the share is the whole batch."""
    pool = _running.pool
    return pool if pool is not None and pool.size > 1 else None
