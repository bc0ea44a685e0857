import os
import socket

import pytest
import torch

from abreast._transport.shared_memory.mailbox import SharedMailbox
from abreast._transport.shared_memory.segment import Segment
from abreast._workers.channel import Channel
from abreast._workers.serialization import Classes, Serializer
from tests.support import assert_same


class GaveUp(Exception):
    pass


def give_up():
    raise GaveUp


@pytest.fixture
def ends():
    first, second = socket.socketpair()
    down, up = Segment(), Segment()
    with first, second:
        theirs = SharedMailbox(*(Segment(os.dup(segment.descriptor)) for segment in (up, down)))
        yield (
            Serializer(Channel(first), [SharedMailbox(down, up)], Classes()),
            Serializer(Channel(second), [theirs], Classes(True)),
        )


def deliver(ends, message):
    sender, receiver = ends
    letter = sender.encode(message)
    sender.channel.send(letter.frame, letter.descriptors, give_up)
    frame = receiver.channel.receive(give_up)
    return receiver.accept(frame)(), len(frame)


def test_tensors_travel_in_one_reused_buffer_and_not_in_the_pickle(ends):
    sizes = []
    for rows in (10, 10_000, 5_000, 10_000):
        message = {"x": torch.randn(rows, 7).T, "mask": torch.rand(rows) > 0.5, "none": torch.ones(0, 3).bfloat16()}
        received, pickled = deliver(ends, message)
        assert_same(received, message)
        assert pickled < 400
        sizes.append(os.fstat(ends[0].mailboxes[0].outbox.descriptor).st_size)
    assert sizes[0] < sizes[1] == sizes[2] == sizes[3]


def test_more_segments_than_the_kernel_passes_at_once(ends):
    segments = [Segment() for _ in range(300)]
    for size, segment in enumerate(segments):
        segment.grow(size)
    received, _ = deliver(ends, segments)
    assert [os.fstat(segment.descriptor).st_size for segment in received] == list(range(300))


def test_neither_sending_nor_receiving_waits_for_good(ends):
    channel = ends[0].channel
    with pytest.raises(GaveUp):
        channel.receive(give_up)
    with pytest.raises(GaveUp):
        channel.send(bytes(1 << 24), (), give_up)
