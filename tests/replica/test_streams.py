import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.support import Function, assert_same, lopsided, mlp

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "randn_like": lambda x: x + torch.randn_like(x),
    "a distribution": lambda x: torch.distributions.Normal(x, 1.0).rsample(),
    "numpy": lambda x: x * np.random.rand(),
    "random": lambda x: x * random.random(),
}


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def states():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2:],
        random.getstate(),
    )


def shares_of_calls(model, calls, replicas):
    shares = [share for _ in range(calls) for share in model(torch.ones(2 * replicas, 64)).chunk(replicas)]
    assert abreast.status(model).whole_calls == 0
    return [tuple(share.flatten().tolist()) for share in shares]


@pytest.mark.parametrize("draw", DRAWS)
def test_every_share_of_every_call_draws_anew_and_seeding_repeats_them(draw, replicas):
    model = abreast.parallelize(Function(lambda self, x: DRAWS[draw](x)), replicas)
    seed_all(1)
    first = shares_of_calls(model, 3, replicas)  # With a rehearsal, which must not show.
    seed_all(1)
    assert shares_of_calls(model, 3, replicas) == first
    seed_all(2)
    assert len({*first, *shares_of_calls(model, 3, replicas)}) == 6 * replicas


def test_seeding_torch_alone_repeats_dropout():
    model = abreast.parallelize(nn.Dropout(), 2)
    runs = []
    for other_seed in (1, 2):
        seed_all(other_seed)
        torch.manual_seed(0)
        runs.append(shares_of_calls(model, 2, 2))
    assert runs[0] == runs[1]


def test_restoring_the_generator_resumes_a_run():
    model = abreast.parallelize(nn.Dropout(), 2)
    shares_of_calls(model, 2, 2)
    state = torch.get_rng_state()
    expected = shares_of_calls(model, 2, 2)
    torch.set_rng_state(state)
    assert shares_of_calls(abreast.parallelize(nn.Dropout(), 2), 2, 2) == expected


def test_a_worker_draws_anew_even_if_replica_0_draws_nothing():
    model = abreast.parallelize(Function(lambda self, x: torch.stack([F.dropout(r) if r[0] else r for r in x])), 2)
    x = torch.tensor([0.0, 0.0, 1.0, 1.0]).outer(torch.ones(64))
    assert not model(x).equal(model(x))
    assert abreast.status(model).split_calls == 2


def test_a_model_that_draws_nothing_leaves_the_generators_alone():
    model, x = abreast.parallelize(mlp(), 2), lopsided(6, 4)
    np.random.randn()  # Which keeps a second number for next time.
    before = states()
    model(x).sum().backward()
    assert states() == before
    assert abreast.status(model).split_calls == 1


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_the_gradient_belongs_to_the_mask_that_was_drawn(reentrant, replicas):
    def forward(self, x):
        return F.dropout(x) if reentrant is None else checkpoint(F.dropout, x, use_reentrant=reentrant)

    model = abreast.parallelize(Function(forward), replicas)
    first, second = (torch.ones(6, 64, requires_grad=True) for _ in range(2))
    outputs = model(first), model(second)
    (outputs[0].sum() + outputs[1].sum()).backward()
    assert_same((first.grad, second.grad), tuple(output.detach() for output in outputs))
    assert abreast.status(model).split_calls == 2
