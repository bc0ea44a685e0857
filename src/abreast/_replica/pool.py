"""Combining small tensors over the replicas, in the middle of a forward or backward pass."""

from collections.abc import Sequence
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
        return np.ndarray((self._peers.size, *values.shape), values.dtype, joined)

    def add_up(self, tag: str, values: NDArray[Any]) -> NDArray[Any]:
        """The sum of every replica's values, the same to the last bit in each."""
        total: NDArray[Any] = np.add.reduce(self.gather(tag, values))
        return total

    def sum(self, kind: str, tensor: Tensor) -> Tensor:
        """The sum over all replicas, differentiable to any order."""
        total: Tensor = _Sum.apply(tensor, self, self.next_tag(kind))  # type: ignore[no-untyped-call]
        return total


class _Sum(torch.autograd.Function):
    """Each replica's copy of the sum gets its own gradient, so the gradient of each term is again a sum."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, pool: Pool, tag: str) -> Tensor:
        ctx.pool, ctx.tag = pool, tag
        return torch.tensor(pool.add_up(tag, tensor.detach().double().numpy()), dtype=tensor.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Sum.apply(gradient, ctx.pool, f"{ctx.tag} backward"), None, None  # type: ignore[no-untyped-call]
