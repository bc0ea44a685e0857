"""The distributed transport's mailbox sends the packets of a message from point to point."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..interface import View
from .backends import Addressed


class Unposted(NamedTuple):
    """These packets wait for the transport to start their transfers, all in one call."""

    to_send: list[Addressed]
    to_receive: list[Addressed]


class DistributedMailbox(NamedTuple):
    """This `Mailbox` makes new packets for each message. `number` is that of the other end."""

    device: torch.device
    number: int
    unposted: Unposted
    alone_from: float = 1 << 20

    def prepare(self, size: int) -> tuple[View, Tensor]:
        packet = torch.empty(size, dtype=torch.uint8, device=self.device)
        return partial(_view, packet), packet

    def send(self, packet: Tensor) -> None:
        if len(packet):
            self.unposted.to_send.append((packet, self.number))

    def accept(self, size: int) -> View:
        view, packet = self.prepare(size)
        if size:
            self.unposted.to_receive.append((packet, self.number))
        return view


def _view(packet: Tensor, offset: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    empty = torch.empty(0, dtype=dtype, device=packet.device)
    return empty.set_(packet.untyped_storage(), offset // dtype.itemsize, shape, strides)
