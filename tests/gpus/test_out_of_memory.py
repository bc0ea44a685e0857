"""Whichever allocation of a step fails, in whichever process, the user gets that error and can repeat the step."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from tests import simulator
from tests.support import Function, Twins, assert_same, lopsided

pytestmark = [pytest.mark.simulated, pytest.mark.timeout(900)]


def forward(self, x, labels):
    scores = self.last(self.norm(self.first(x)))
    return F.cross_entropy(scores, labels), scores


def fails_cleanly(twins, number, rank, x, labels):
    """Take a step whose `number`-th allocation in a replica fails. Return `False` if it makes fewer."""
    model, seed, error = twins.model, x.new_ones(()), None
    model.zero_grad()
    with simulator.fail_allocation(number, (None, *twins.status.worker_pids)[rank]) as failure:
        try:
            model(x, labels)[0].backward(seed)
        except torch.OutOfMemoryError as caught:
            error = " ".join([str(caught), *getattr(caught, "__notes__", ())])
        assert (error is not None) == failure.has_struck, number
    assert simulator.in_flight() == 0
    assert error is None or not rank or f"replica {rank}" in error

    expected = torch.autograd.grad(twins.plain(x, labels)[0], [*twins.plain.parameters()])
    for ours, theirs, gradient in zip(model.parameters(), twins.plain.parameters(), expected, strict=True):
        assert_same(ours, theirs)
        if ours.grad is not None:
            assert_same(ours.grad, gradient)
    twins.plain.norm.load_state_dict(model.norm.state_dict())  # A failed pass may or may not have counted.
    twins.step(x, labels)
    return error is not None


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("gpus", "rank"),
    [([0, 1], 1), slow([0, 1], 0), slow([0, 1, 2, 3], 0), slow([0, 1, 2, 3], 2), slow([0, 0], 0), slow([0, 0], 1)],
    ids=str,
)
@pytest.mark.parametrize("is_rebuilt", [False, slow(True)])
@pytest.mark.slow
def test_each_allocation_of_a_step_in_turn(gpus, rank, is_rebuilt):
    layers = {"first": nn.Linear(4, 5), "norm": nn.BatchNorm1d(5), "last": nn.Linear(5, 3)}
    twins, x, labels = Twins(Function(forward, **layers).to(0), gpus), lopsided(9, 4).to(0), torch.arange(9).to(0) % 3
    for _ in range(2):
        twins.step(x, labels)
    restarts = 0
    for number in itertools.count(1):
        for model in twins if is_rebuilt else ():
            model.last = copy.deepcopy(model.last)
        pids = twins.status.worker_pids
        if not fails_cleanly(twins, number, rank, x, labels):
            break
        restarts += pids != twins.status.worker_pids
    assert number > 25
    assert restarts < number / 4  # Only where a replica lacks the memory even to keep in step.
    abreast.release(twins.model)
