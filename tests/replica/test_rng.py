import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.support import Function, Twins, assert_same, lopsided, loss_of, mlp

DRAWS = {
    "randn_like": lambda x: x + torch.randn_like(x),
    "in place": lambda x: x * torch.empty_like(x).bernoulli_(0.5) + x.clone().normal_(),
    "a distribution": lambda x: torch.distributions.Normal(x, 1.0).rsample(),
    "numpy": lambda x: x * np.random.rand(),
    "numpy's normal numbers, which come in pairs": lambda x: x * np.random.randn(),
    "random": lambda x: x * random.random(),
}
MORE_DRAWS = {
    "a shuffle": lambda x: x + x[torch.randperm(len(x))],
    "noise from numpy": lambda x: x + torch.from_numpy(np.random.randn(*x.shape)),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x, hard=True),
    "multinomial": lambda x: x.gather(1, x.softmax(1).multinomial(2)),
    "a random mask": lambda x: (x * (mask := torch.rand_like(x) < 0.75)).sum() / mask.sum(),
    "a skipped layer": lambda x: x.tanh() if torch.rand(()) < 0.5 else x,
    "noise on the gradient": lambda x: (x.register_hook(lambda it: it + torch.randn_like(it) * np.random.rand()), x)[1],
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


@pytest.mark.parametrize("draw", DRAWS | MORE_DRAWS)
def test_draws_are_the_plain_models_and_the_generators_end_as_they_would(draw, replicas):
    twins = Twins(Function(lambda self, x: (DRAWS | MORE_DRAWS)[draw](self.net(x)), net=mlp()), replicas)

    def train(model, x):
        seed_all(1)
        outputs = [model(x) for _ in range(3)]
        for output in outputs:
            loss_of(output).backward()
        return outputs, repr(states())

    twins.compare(lambda model, x=lopsided(7, 4): train(model, x))  # noqa: B008


OWN_GENERATORS = {
    "torch": (lambda: torch.Generator().manual_seed(1), lambda it, x: torch.rand(x.shape, generator=it)),
    "numpy": (lambda: np.random.default_rng(1), lambda it, x: torch.tensor(it.random(x.shape))),
    "numpy's older one": (lambda: np.random.RandomState(1), lambda it, x: it.randn()),
    "random": (lambda: random.Random(1), lambda it, x: it.gauss()),
}


@pytest.mark.parametrize("kind", OWN_GENERATORS)
def test_a_generator_of_the_models_own(kind, replicas):
    make, draw = OWN_GENERATORS[kind]
    twins = Twins.built_by(
        lambda: Function(lambda self, x: self.net(x + draw(self.own, x)), net=mlp(), own=make()), replicas
    )
    for rows in (7, 2, 6):
        twins.step(x := lopsided(rows, 4))
        assert_same(*(draw(model.own, x) for model in twins))


@pytest.mark.parametrize(
    ("draw", "verify"),
    [
        (F.dropout, True),
        *((abreast.rowwise(it), True) for it in DRAWS.values()),
        *((it, False) for it in DRAWS.values()),
    ],
)
def test_what_a_share_draws_for_itself_is_new_in_every_share_and_call_and_seeding_repeats_it(draw, verify, replicas):
    model = abreast.parallelize(Function(lambda self, x: draw(x)), replicas, verify=verify)
    seed_all(1)
    first = shares_of_calls(model, 3, replicas)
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
