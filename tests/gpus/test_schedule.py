"""The schedule of collectives is a guess from earlier passes. A pass that departs from it is as exact as any other."""

import os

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
    """This model makes the moves that it is told. A string tells it, so that all calls are of one kind."""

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


@pytest.mark.filterwarnings("ignore:Only .* of:abreast.NotSplitWarning")
@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(CALLS, min_size=2, max_size=4))
def test_calls_that_repeat_and_then_take_other_paths_or_leave_replicas_idle(spare_pools, calls):
    twins = Twins(Program().to(0), [0, 1, 2, 3])
    for moves, rows, repeats in calls:
        for _ in range(repeats):
            twins.step(lopsided(rows, 4).to(0), moves)
            assert simulator.in_flight() == 0
    spare_pools.take_back()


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
def test_the_error_is_that_of_the_replica_which_failed_not_of_those_that_went_on_with_zeros(rank, after):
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
    with pytest.raises(ValueError, match=f"on purpose.*replica {rank}"):
        twins.model(x, marks)
    twins.step(x, marks & False)
    assert twins.status.worker_pids == pids


def test_replicas_that_make_different_collectives_of_one_size_are_caught(tmp_path):
    def forward(self, x):
        x = self.layer(x)
        return x - (x.amax(0) if os.getpid() != caller and (tmp_path / "odd").exists() else x.amin(0))

    caller = os.getpid()
    twins, x = Twins(Function(forward, layer=nn.Linear(4, 2)).to(0), [0, 1]), lopsided(6, 4).to(0)
    for _ in range(2):
        twins.step(x)
    (tmp_path / "odd").touch()
    with pytest.warns(abreast.NotSplitWarning, match="replicas"):
        twins.step(x, split=False)
