"""How the tensors of a message travel: packed side by side, in shared memory or over the collective link."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._transport.distributed.transport import Port
from .._transport.shared_memory.segment import Segment, tensor_in

View = Callable[[int, torch.dtype, tuple[int, ...], tuple[int, ...]], Tensor]
"""Gives the tensor at an offset of a packet, with a dtype, shape and strides."""


class Post(Protocol):
    @property
    def device(self) -> torch.device:
        """It carries only tensors that are here."""

    def prepare(self, size: int) -> tuple[View, Callable[[], None]]:
        """A packet to fill, and what dispatches it."""

    def accept(self, size: int) -> View:
        """The other end's next packet. On the collective link, it is filled once the port has been waited for."""


class Mailboxes(NamedTuple):
    """A packet is overwritten by the sender's next one."""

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


class Transfers(NamedTuple):
    port: Port
    seat: int
    """Of the other end."""

    @property
    def device(self) -> torch.device:
        return self.port.device

    def prepare(self, size: int) -> tuple[View, Callable[[], None]]:
        packet = torch.empty(size, dtype=torch.uint8, device=self.device)
        return partial(_view, packet), partial(self.port.send, packet, self.seat) if size else lambda: None

    def accept(self, size: int) -> View:
        packet = torch.empty(size, dtype=torch.uint8, device=self.device)
        if size:
            self.port.receive(packet, self.seat)
        return partial(_view, packet)


_CPU = torch.device("cpu")


def _view(packet: Tensor, offset: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    empty = torch.empty(0, dtype=dtype, device=packet.device)
    return empty.set_(packet.untyped_storage(), offset // dtype.itemsize, shape, strides)
