"""NCCL pairs operations by their order alone, so whatever path a call takes, it must leave none unmatched."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests import simulator
from tests.support import Function, Twins, lopsided, loss_of

pytestmark = pytest.mark.simulated

MOVES = {
    "norm": lambda self, x: self.norm(x),
    "mean": lambda self, x: x - x.mean(0) / 2,
    "total": lambda self, x: x / (1 + x.square().sum()).sqrt(),
    "gather": lambda self, x: x + x.flip(0) / 2,
    "item": lambda self, x: x * (1 if x.sum().item() > 0 else -1),
    "layer": lambda self, x: self.layer(x).tanh(),
    "checkpoint": lambda self, x: checkpoint(lambda x: self.layer(x - x.mean(0) / 3), x, use_reentrant=False),
    "expert": lambda self, x: self.expert(x),
}


class Expert(nn.Linear):
    """A replica none of whose rows is routed to it gives it no gradient."""

    def forward(self, x):
        is_routed = x[:, :1] > 0.5
        return super().forward(x).where(is_routed, x) if is_routed.any() else x


class Program(nn.Module):
    """This model makes the moves that it is told."""

    def __init__(self):
        super().__init__()
        self.first, self.layer, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.expert = abreast.rowwise(Expert(4, 4))

    def forward(self, x, moves):
        x = self.first(x)
        for move in moves.split():
            x = MOVES[move](self, x)
        return x


CALLS = st.tuples(st.lists(st.sampled_from([*MOVES]), max_size=4).map(" ".join), st.integers(3, 9), st.integers(1, 3))


@pytest.mark.filterwarnings("ignore:.* is not divided:abreast.NotSplitWarning")
@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(CALLS, min_size=2, max_size=4))
@pytest.mark.slow
def test_calls_that_repeat_and_then_take_other_paths_or_leave_replicas_idle(spare_pools, calls):
    twins = Twins(Program().to(0), [0, 1, 2, 3])
    for moves, rows, repeats in calls:
        for _ in range(repeats):
            twins.step(lopsided(rows, 4).to(0), moves)
            assert simulator.in_flight() == 0
    spare_pools.take_back()


@pytest.mark.slow
def test_passes_of_several_kinds_interleave():
    def step(model):
        losses = [
            loss_of(model(x[:rows], moves)) for rows, moves in ((9, "norm mean"), (2, "layer total"), (5, "norm"))
        ]
        with torch.no_grad():
            evaluated = model(x, "mean")
        for index in (1, 2, 0):
            losses[index].backward()
        return losses, evaluated

    twins, x = Twins(Program().to(0), [0, 1, 2]), lopsided(9, 4).to(0)
    for _ in range(3):
        twins.compare(step)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("after", [0, 1, 2])
def test_no_replica_goes_on_without_the_part_of_one_that_has_failed(rank, after):
    def check(x, marks, stage):
        if stage == after and marks.any():
            raise ValueError("on purpose")
        assert x.isfinite().all()
        return x

    def forward(self, x, marks):
        for stage in range(3):
            x = abreast.rowwise(check, in_dims=(0, 0, None))(x, marks, stage)
            x = x / marks.eq(marks).to(x).amin(0)  # With zeros in the place of a replica's part, it is infinite.
        return self.layer(x)

    twins, x = Twins(Function(forward, layer=nn.Linear(4, 2)).to(0), [0, 1, 2]), lopsided(3, 4).to(0)
    marks = torch.arange(3).to(0) == rank
    for _ in range(2):
        twins.step(x, marks & False)
    pids = twins.status.worker_pids
    with pytest.raises(ValueError, match=f"on purpose.*replica {rank}" if rank else "on purpose"):
        twins.model(x, marks)
    assert simulator.in_flight() == 0
    twins.step(x, marks & False)
    assert twins.status.worker_pids == pids


def test_replicas_that_make_different_collectives_of_one_size_are_caught():
    def combine(x, is_odd):
        return x - (abreast.all_gather(x[:1]).sum(0) if is_odd.any() else abreast.all_sum(x.sum(0)))

    model = Function(lambda self, x, is_odd: abreast.rowwise(combine)(self.layer(x), is_odd), layer=nn.Linear(4, 2))
    twins, x, is_odd = Twins(model.to(0), [0, 1]), lopsided(6, 4).to(0), torch.arange(6).to(0) == 5
    with pytest.raises(RuntimeError, match="replicas"):
        twins.model(x, is_odd)
    assert simulator.in_flight() == 0
    twins.step(x, is_odd & False)
