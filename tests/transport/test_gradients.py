"""The gradient sum in shared memory, with threads for replicas."""

import os
import select
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from abreast._transport.interface import Endpoint, FactorRows
from abreast._transport.shared_memory import gradients as gradients_module
from abreast._transport.shared_memory.transport import SharedMemoryTransport
from tests.support import assert_same


class ThreadRelay:
    def __init__(self, rank, size):
        self.rank, self.size = rank, size

    def sleeper(self, descriptor):
        def sleep(_):
            assert select.select([descriptor], [], [], 20)[0], "A replica has missed its wake-up."

        return sleep

    def abandon(self, error):
        raise error


class Ends:
    def __init__(self, replicas):
        self.ends = [first := SharedMemoryTransport(Endpoint(0, replicas - 1, True, torch.device("cpu")))]
        for number in range(1, replicas):
            descriptors = list(map(os.dup, first.descriptors_for(number)))
            self.ends.append(SharedMemoryTransport(first.endpoint._replace(number=number), descriptors))
        self.peers = [end.open(ThreadRelay(rank, replicas)) for rank, end in enumerate(self.ends)]
        ticket = first.begin()
        for end in self.ends[1:]:
            end.begin(ticket)

    def run(self, action):
        with ThreadPoolExecutor(len(self.ends)) as threads:
            return list(threads.map(action, self.peers))

    def summed(self, shapes, backward):
        """Return the totals after `backward(rank, weights, total)` has run in every replica."""
        weights = [[torch.empty_like(it).requires_grad_() for it in shapes] for _ in self.ends]
        sums = [end.gradient_sum(0, own, ()) for end, own in zip(self.ends, weights, strict=True)]
        buffer = sums[0].reserve()

        def reduce(peers):
            total, own = sums[peers.rank], weights[peers.rank]
            with total.reducing(own, buffer, False):
                backward(peers.rank, own, total)
                contribution = total.contribute([weight.grad for weight in own], True)
            peers.exchange("contributed", b"")
            return total.collect(buffer, contribution.present)

        return self.run(reduce)[0]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    for name in ("_PIECE_BYTES", "_SMALLEST_HOOKED_BYTES", "_LEAST_BUDGET", "SMALLEST_FACTORED_BYTES"):
        monkeypatch.setattr(gradients_module, name, 1 << 10)


SHAPES = st.sampled_from([(), (0,), (3,), (1, 2_000), (2, 900), (130, 70), (8, 9, 5, 3)])
PARAMETERS = st.builds(
    lambda shape, flip: torch.empty(shape).permute(sorted(range(len(shape)), reverse=flip)), SHAPES, st.booleans()
)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(PARAMETERS, min_size=1, max_size=4), st.integers(2, 5), st.data())
def test_the_total_is_the_sum_whichever_gradients_come_in_whichever_order_and_how_often(shapes, replicas, data):
    ends = Ends(replicas)
    for _ in range(2):  # The second time over what the first has left.
        orders = [data.draw(st.lists(st.integers(0, len(shapes) - 1), max_size=6)) for _ in range(replicas)]
        terms = [[(index, torch.randn(shapes[index].shape)) for index in order] for order in orders]

        def backward(rank, weights, _, terms=terms):
            for index, term in terms[rank]:
                weights[index].backward(term)

        columns = [[term for own in terms for at, term in own if at == index] for index in range(len(shapes))]
        assert_same(ends.summed(shapes, backward), [sum(column) if column else None for column in columns])


def test_the_total_is_the_same_to_the_last_bit_whichever_replica_is_late():
    ends, terms = Ends(4), torch.randn(4, 3, 50, 50, dtype=torch.float32)

    def total(late):
        def backward(rank, weights, _):
            for weight, term in zip(weights, terms[rank], strict=True):
                time.sleep(0.01 * (rank == late))
                weight.backward(term)

        return torch.stack(ends.summed(list(terms[0]), backward))

    assert all(total(late).equal(total(None)) for late in range(4))


def test_a_fast_replica_holds_few_gradients_however_slow_another_is():
    held = []

    def backward(rank, weights, total):
        for weight in weights:
            time.sleep(0.002 * (rank == 1))
            weight.backward(torch.ones(50, 50))
            held.append(len(total._held) + sum(it.grad is not None for it in weights))

    totals = Ends(3).summed([torch.empty(50, 50)] * 60, backward)
    assert torch.stack(totals).eq(3).all()
    assert max(held) <= 15


@pytest.mark.parametrize("shape", [(90, 60), (60, 90)])
@pytest.mark.parametrize("kinds", ["ppp", "lll", "pld", "d-p", "-b-"])
def test_factors_of_both_kinds_and_dense_gradients_add_up(shape, kinds):
    lefts, rights, dense = torch.randn(3, 5, shape[0]), torch.randn(3, 5, shape[1]), torch.randn(3, *shape)
    indices = torch.randint(shape[0], (3, 5))

    def backward(rank, weights, total):
        if kinds[rank] == "d":
            weights[0].backward(dense[rank])
        elif kinds[rank] != "-":
            assert 0 in total.choose_factored({0: FactorRows(5, 5)})
            for rows in (slice(2), slice(2, 5)):
                for left in {"p": [lefts], "l": [indices], "b": [lefts, indices]}[kinds[rank]]:
                    total.add_factors(0, left[rank, rows], rights[rank, rows])

    expected = torch.zeros(shape)
    for rank, kind in enumerate(kinds):
        expected += dense[rank] * (kind == "d") + lefts[rank].T @ rights[rank] * (kind in "pb")
        expected.index_add_(0, indices[rank], rights[rank] * (kind in "lb"))
    ends = Ends(3)
    for _ in range(2):
        assert_same(ends.summed([torch.empty(shape)], backward), [expected])


def test_a_total_is_reused_only_once_it_has_been_dropped():
    ends = Ends(2)

    def total(value):
        return ends.summed([torch.empty(5000)], lambda _, weights, __: weights[0].backward(torch.full((5000,), value)))[
            0
        ]

    kept = [total(float(value)) for value in range(5)]
    assert [tensor[0].item() for tensor in kept] == [0, 2, 4, 6, 8]
    address = kept.pop(0).data_ptr()
    assert total(9.0).data_ptr() == address


def test_payloads_of_any_size_reach_every_replica_while_their_regions_grow():
    def payload(rank, step):
        return bytes([rank, step]) * (step**4 * (rank + 1) % 300_007)

    def exchange(peers):
        return [
            peers.exchange("x", payload(peers.rank, it)) == [payload(at, it) for at in range(4)] for it in range(40)
        ]

    assert Ends(4).run(exchange) == [[True] * 40] * 4


def test_a_replica_with_another_tag_is_a_disagreement():
    with pytest.raises(RuntimeError, match="did not make the same collectives"):
        Ends(3).run(lambda peers: peers.exchange("other" if peers.rank == 1 else "usual", b""))
