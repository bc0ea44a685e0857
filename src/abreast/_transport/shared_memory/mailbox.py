"""A shared mailbox carries the tensors of messages between two processes of one machine."""

import math
from functools import partial

import torch

from ..interface import View
from .segment import HighWaterMark, Segment, tensor_in


class SharedMailbox:
    """This `Mailbox` has a segment for each direction. A packet is overwritten by the sender's next one."""

    device = torch.device("cpu")
    alone_from = math.inf

    def __init__(self, outbox: Segment, inbox: Segment) -> None:
        self.outbox, self.inbox = outbox, inbox
        self._mark = HighWaterMark()

    def prepare(self, size: int) -> tuple[View, None]:
        self.outbox.grow(size)  # If that is refused, the size must not count as used.
        self.outbox.give_back(size, self._mark.surplus_after(size))
        return partial(tensor_in, self.outbox.memory(size)), None

    def send(self, packet: object) -> None:
        """What has been written has arrived."""

    def accept(self, size: int) -> View:
        return partial(tensor_in, self.inbox.memory(size))
