"""`all_sum` and `all_gather`."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import all_gather, all_sum
from tests.support import Function, Twins, lopsided, loss_of, mlp


def centred(y):
    return y - all_sum(y.sum(0)) / all_sum(torch.tensor(len(y)))


def contrastive(y):
    rows = all_gather(y)
    return F.cross_entropy(rows @ rows.flip(1).T, torch.arange(len(rows)))


USES = {
    "centring": centred,
    "a masked mean": lambda y: all_sum((y * (y > 0)).sum()) / all_sum((y > 0).sum()),
    "own rows against all": lambda y: (y @ all_gather(y).T).logsumexp(1),
    "in-batch negatives": contrastive,
    "another axis": lambda y: y / all_gather(y.T, dim=-1).amax(),
    "selected rows, of which a share may have none": lambda y: y * all_gather(y[y[:, 0] > y[:, 1] + 0.5]).sum(),
    "complex numbers and flags": lambda y: y * all_sum(y.sum() * 1j).imag * all_gather(y > 0).double().mean(),
    "under a checkpoint": lambda y: checkpoint(lambda y: centred(y).sin(), y, use_reentrant=False),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.sampled(6)
def test_uneven_shares_to_second_order(use, verify, replicas):
    out_dims = None if use in ("a masked mean", "in-batch negatives") else 0
    model = Function(lambda self, x: USES[use](self.net(x)), net=mlp())
    twins = Twins(model, replicas, verify=verify, out_dims=out_dims)

    def with_penalty(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(loss_of(output := model(x)), x, create_graph=True)
        loss_of((output, slope)).backward()
        return output, slope, x.grad

    for rows in (7, 2, 8):
        twins.step(x := lopsided(rows, 4))
        twins.compare(lambda model, x=x: with_penalty(model, x))


def test_in_a_plain_model_they_return_their_argument():
    x = torch.ones(2)
    assert all_sum(x) is x
    assert all_gather(x) is x


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a tensor, not a int"):
        all_sum(3)
    with pytest.raises(IndexError, match="has no dim 0"):
        all_gather(torch.ones(()))


def test_calls_that_differ_between_the_replicas_are_refused():
    twins = Twins(Function(lambda self, x: all_sum(self.net(x)).sum(), net=mlp()), verify=False)
    with pytest.raises(RuntimeError, match="did not make the same collectives"):
        twins.model(lopsided(7, 4))
    twins.step(lopsided(6, 4))


def test_within_a_rowwise_function_they_combine_the_shares(replicas):
    twins = Twins(Function(lambda self, x: abreast.rowwise(centred)(self.net(x)), net=mlp()), replicas)
    twins.step(lopsided(7, 4))
