import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast._transport.shared_memory.gradients import GradientBuffers, SharedGradientSum
from tests.support import assert_same


class ThreadPeers:
    def __init__(self, rank, payloads, barrier):
        self.rank, self.size, self._payloads, self._barrier = rank, len(payloads), payloads, barrier

    def exchange(self, tag, payload):
        self._payloads[self.rank] = payload
        self._barrier.wait()
        return list(self._payloads)


def summed(buffers, parameters, gradients):
    replicas = len(gradients)
    sums = [SharedGradientSum(buffers, parameters, replicas) for _ in gradients]
    buffer, payloads, barrier = sums[0].reserve(), [b""] * replicas, threading.Barrier(replicas, timeout=60)
    with ThreadPoolExecutor(replicas) as threads:
        peers = [ThreadPeers(rank, payloads, barrier) for rank in range(replicas)]
        parts = list(
            threads.map(lambda total, own, peer: total.contribute(own, buffer, peer, True), sums, gradients, peers)
        )
    return sums[0].collect(buffer, parts[0].present)


SHAPES = st.sampled_from([(), (0,), (3,), (1, 20_000), (2, 9_000), (130, 70), (8, 9, 11, 13)])
PARAMETERS = st.builds(
    lambda shape, flip: torch.empty(shape).permute(sorted(range(len(shape)), reverse=flip)), SHAPES, st.booleans()
)


@settings(max_examples=50)
@given(st.lists(PARAMETERS, max_size=4), st.integers(1, 5), st.data())
def test_the_total_is_the_sum_of_the_gradients_that_exist(parameters, replicas, data):
    buffers = GradientBuffers.create()
    for _ in range(2):  # The second time over what the first left in the scratch memory.
        gradients = [
            [torch.randn(p.shape) if data.draw(st.booleans()) else None for p in parameters] for _ in range(replicas)
        ]
        terms = [[term for term in column if term is not None] for column in zip(*gradients, strict=True)]
        assert_same(summed(buffers, parameters, gradients), [sum(column) if column else None for column in terms])


def test_a_total_is_reused_only_once_it_has_been_dropped():
    buffers, parameters = GradientBuffers.create(), [torch.empty(5)]

    def total(value):
        return summed(buffers, parameters, [[torch.full((5,), value)]] * 2)[0]

    kept = [total(float(value)) for value in range(5)]
    assert [tensor[0].item() for tensor in kept] == [0, 2, 4, 6, 8]
    address = kept.pop(0).data_ptr()
    assert total(9.0).data_ptr() == address


def test_each_replica_owns_an_equal_part_even_of_one_large_tensor():
    parameters = [torch.empty(1000, 100), torch.empty(10)]
    owned = [0] * 4
    for piece in SharedGradientSum(GradientBuffers.create(), parameters, 4)._pieces:
        owned[piece.owner] += piece.of(parameters[piece.parameter]).numel()
    assert max(owned) - min(owned) <= 200
