"""Collectives combine tensors over the replicas, in the middle of a forward or backward pass."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._torch.modes import without_function_modes
from .._transport.peers import Peers
from .placement import Placement
from .tensor import Spec


class Communicator:
    """A communicator runs one replica's collectives, in forward and backward passes.

    Each collective has a tag, which says what is combined and counts the collectives before it. Replicas that have
    taken different paths, as they can in a `rowwise` function, then find that their tags differ.
    """

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.on_exchange: Callable[[int], None] | None = None
        """A callback that is given the number of bytes that all replicas together put into each exchange."""
        self.count = 0
        """The number of collectives of the running instruction so far."""

    @property
    def rank(self) -> int:
        return self.peers.rank

    @property
    def size(self) -> int:
        return self.peers.size

    def next_tag(self, kind: str) -> str:
        """Return a tag for a new collective."""
        self.count += 1
        return f"{kind} {self.count}"

    def exchange(self, tag: str, payload: bytes, is_counted: bool = True) -> list[bytes]:
        """All-gather `payload`, and return every replica's bytes in rank order."""
        parts = self.peers.exchange(tag, payload)
        if is_counted:
            self._note_bytes(sum(map(len, parts)))
        return parts

    def all_gather_array(self, tag: str, values: NDArray[Any]) -> NDArray[Any]:
        """Return every replica's values, stacked."""
        joined = b"".join(self.exchange(f"{tag} {values.nbytes}", values.tobytes()))
        return np.ndarray((self.size, *values.shape), values.dtype, joined)

    def all_reduce_array(self, tag: str, values: NDArray[Any]) -> NDArray[Any]:
        """Return the sum of every replica's values, which is the same to the last bit in each."""
        total: NDArray[Any] = np.add.reduce(self.all_gather_array(tag, values))
        return total

    def all_reduce(self, kind: str, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over all replicas, differentiable to any order."""
        return _all_reduce(self, self.next_tag(f"{kind} {[*tensor.shape]} {tensor.dtype}"), tensor)

    def all_gather(self, local: Tensor, spec: Spec) -> Tensor:
        """Return the whole tensor of which `local` is this replica's part, differentiable to any order."""
        tag = self.next_tag(f"gather {spec.digest}")
        shapes = [spec.placement.local_shape(spec.shape, rank) for rank in range(self.size)]
        if self.is_on_device(local):
            sizes, requires_grad = list(map(math.prod, shapes)), self._any_requires_grad(tag, local)
            own = torch.empty(max(sizes), dtype=spec.dtype, device=local.device)
            own[: local.numel()].view(local.shape).copy_(local.detach().to_dense())
            table = self.all_gather_on_device(f"{tag} {requires_grad}", own.view(torch.uint8)) if len(own) else None
            parts = [own if table is None else table[rank].view(spec.dtype)[:size] for rank, size in enumerate(sizes)]
        else:
            parts, requires_grad = self._exchange_tensor(tag, local, spec.dtype)
        with torch.inference_mode(False), torch.no_grad():  # With a version counter, which shows an edit.
            whole = spec.empty()
            for rank, (part, shape) in enumerate(zip(parts, shapes, strict=True)):
                spec.placement.put(whole, rank, part.view(shape))
        return _attach(self, tag, local, whole, spec.placement) if requires_grad else whole

    def is_on_device(self, tensor: Tensor) -> bool:
        """Tell whether a tensor's collectives run on its GPU. All others go by way of the host."""
        return (on_device := self.peers.on_device) is not None and tensor.device == on_device.device

    def all_reduce_on_device(self, tag: str, flat: Tensor) -> Tensor:
        """Replace a real vector with the sum of all replicas', and return it."""
        assert self.peers.on_device is not None
        self.peers.on_device.all_reduce(tag, flat)
        self._note_bytes(flat.nbytes * self.size)
        return flat

    def all_gather_on_device(self, tag: str, flat: Tensor) -> Tensor:
        """Return a table with each replica's vector as a row."""
        assert self.peers.on_device is not None
        self._note_bytes(flat.nbytes * self.size)
        return self.peers.on_device.all_gather(tag, flat)

    def _note_bytes(self, count: int) -> None:
        if self.on_exchange is not None:
            self.on_exchange(count)

    def _any_requires_grad(self, tag: str, tensor: Tensor) -> bool:
        """Tell whether any replica's tensor does. In a graph of gradients, one's may when another's does not."""
        if not torch.is_grad_enabled() or not _is_inexact(tensor):
            return False
        return b"\1" in self.exchange(tag, bytes([tensor.requires_grad]), is_counted=False)

    def _exchange_tensor(self, tag: str, tensor: Tensor, dtype: torch.dtype) -> tuple[list[Tensor], bool]:
        """Return each replica's elements in a flat tensor, and whether any replica's require grad.

        In a graph of gradients, one replica's may when another's do not. The collective must be in every graph or none.
        """
        flat = torch.empty(tensor.numel(), dtype=dtype, device="cpu")
        flat.view(tensor.shape).copy_(tensor.detach().to_dense())
        flag = bytes([tensor.requires_grad and torch.is_grad_enabled()])
        parts = self.exchange(tag, b"".join([flat.view(torch.uint8).numpy().data, flag]) if len(flat) else flag)
        tensors = [
            torch.frombuffer(bytearray(part), dtype=dtype, count=(len(part) - 1) // dtype.itemsize)
            if len(part) > 1
            else flat[:0]
            for part in parts
        ]
        return tensors, any(part[-1] for part in parts)


def _all_reduce(communicator: Communicator, tag: str, tensor: Tensor) -> Tensor:
    if communicator.is_on_device(tensor) and tensor.numel():
        requires_grad = communicator._any_requires_grad(tag, tensor)
        wide = torch.promote_types(tensor.dtype, torch.float32) if _is_inexact(tensor) else torch.int64
        total = torch.empty(tensor.shape, dtype=wide, device=tensor.device).copy_(tensor.detach().to_dense())
        flat = (torch.view_as_real(total) if total.is_complex() else total).view(-1)
        communicator.all_reduce_on_device(f"{tag} {requires_grad}", flat)
    else:
        parts, requires_grad = communicator._exchange_tensor(tag, tensor, tensor.dtype)
        total = parts[0].to(torch.promote_types(tensor.dtype, torch.float64) if _is_inexact(tensor) else torch.int64)
        for part in parts[1:]:
            total += part
    total = total.view(tensor.shape).to(tensor.device, tensor.dtype, copy=True)
    return _attach(communicator, tag, tensor, total, None) if requires_grad else total


def _attach(communicator: Communicator, tag: str, given: Tensor, result: Tensor, placement: Placement | None) -> Tensor:
    given = given if given.requires_grad else given.detach().requires_grad_()
    attached: Tensor = _Collective.apply(given, [result], communicator, tag, placement)  # type: ignore[no-untyped-call]
    return attached


class _Collective(torch.autograd.Function):
    """The autograd node of an all-reduce or an all-gather whose result has been computed already.

    The result is replicated, so its gradient is partial. Adding that up gives the gradient of each term of a sum, and
    a replica's part of the total is the gradient of its part of a gathered tensor.
    """

    @staticmethod
    def forward(
        ctx: Any, given: Tensor, result: list[Tensor], communicator: Communicator, tag: str, placement: Placement | None
    ) -> Tensor:
        ctx.collective = communicator, tag, placement, given.shape
        return result.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        communicator, tag, placement, shape = ctx.collective
        with without_function_modes():
            total = _all_reduce(communicator, f"{tag} backward", gradient)
            own = total if placement is None else placement.part(total, communicator.rank).reshape(shape)
        return own, None, None, None, None


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _Running(threading.local):
    """The communicator of the `rowwise` function that a thread is running on a share."""

    communicator: Communicator | None = None


_running = _Running()


@contextmanager
def communicating_through(communicator: Communicator | None) -> Iterator[None]:
    """Mark this thread as running a `rowwise` function."""
    before, _running.communicator = _running.communicator, communicator
    try:
        yield
    finally:
        _running.communicator = before


def current_communicator() -> Communicator | None:
    """Return the communicator of the `rowwise` function that this thread is running on a share, if there is one."""
    return _running.communicator
