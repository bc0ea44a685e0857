"""The frames that pass over a worker's socket."""

import os
import socket

import pytest

from abreast._transport.shared_memory.segment import SharedSegment
from abreast._workers import protocol
from abreast._workers.channel import Channel


class GaveUp(Exception):
    pass


def give_up():
    raise GaveUp


@pytest.fixture
def ends():
    first, second = socket.socketpair()
    with first, second:
        yield Channel(first), Channel(second)


def test_more_segments_than_the_kernel_passes_at_once(ends):
    sender, receiver = ends
    receiver.descriptors = protocol.arrived_descriptors
    segments = [SharedSegment() for _ in range(300)]
    for size, segment in enumerate(segments):
        segment.grow(size)
    sender.send(*protocol.encode(protocol.BATCH, segments), give_up)
    received = protocol.decode(receiver.receive(give_up))
    assert [os.fstat(segment.descriptor).st_size for segment in received] == list(range(300))


def test_neither_sending_nor_receiving_waits_for_good(ends):
    with pytest.raises(GaveUp):
        ends[0].receive(give_up)
    with pytest.raises(GaveUp):
        ends[0].send(bytes(1 << 24), (), give_up)
