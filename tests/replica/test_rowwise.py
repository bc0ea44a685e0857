"""`rowwise` gives a function or module one share's plain tensors."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.support import Function, Twins, lopsided, mlp, run_script


def of(function, **members):
    return Function(lambda self, x: function(self, self.net(x)), net=mlp(), **members)


def test_the_function_sees_plain_tensors_with_one_shares_rows(replicas):
    size = abreast.rowwise(lambda x: x.new_full((len(x),), len(x) * (type(x) is torch.Tensor)))
    model = abreast.parallelize(of(lambda self, y: size(y)), replicas)
    assert model(lopsided(7, 4)).tolist() == {2: [3] * 3 + [4] * 4, 3: [2] * 4 + [3] * 3}[replicas]


def weighted(x, weight, shift=0.0):
    return (x * weight + shift).sin()


USES = {
    "a parameter": lambda self, y: abreast.rowwise(weighted)(y, self.net[2].bias),
    "a mean of the batch": lambda self, y: abreast.rowwise(weighted, (0, None))(y, y.mean(0)),
    "dims by name": lambda self, y: abreast.rowwise(weighted, {"x": 0, "weight": None})(y, weight=y[0], shift=1.0),
    "other axes": lambda self, y: abreast.rowwise(lambda x: x.T[None].exp(), 1, 1)(y.T),
    "a replicated input": lambda self, y: abreast.rowwise(torch.sin)(y.cumsum(0)),
    "rows in another order": lambda self, y: abreast.rowwise(torch.sin)(torch.cat([y, y.cos()])),
    "several results": lambda self, y: abreast.rowwise(lambda x: {"a": x.sin(), "b": [x.sum(1), None]})(y),
    "a mean and a sum": lambda self, y: abreast.rowwise(lambda x: (x.mean(), x.sum(0)), 0, ("mean", "sum"))(y),
    "results of other lengths": lambda self, y: abreast.rowwise(lambda x: x[x > 0])(y),
    "an array": lambda self, y: (y, abreast.rowwise(np.sin)(y.detach().numpy())),
    "an edit of its own rows": lambda self, y: (abreast.rowwise(lambda x: x.mul_(2))(y), y + 1),
    "fewer rows than replicas": lambda self, y: abreast.rowwise(torch.sin)(y[:1]),
    "a checkpoint": lambda self, y: checkpoint(abreast.rowwise(torch.sin), y, use_reentrant=False),
    "another rowwise function": lambda self, y: abreast.rowwise(abreast.rowwise(torch.sin))(y),
    "a layer": lambda self, y: abreast.rowwise(self.net[1])(y),
}


@pytest.mark.parametrize("use", USES)
def test_it_gives_the_plain_results_with(use, replicas):
    twins = Twins(of(USES[use]), replicas)
    for rows in (7, 3, 2):  # With 3 rows, the bias is as long as the batch.
        twins.step(lopsided(rows, 4))


def test_as_a_decorator_of_a_method():
    class Net(nn.Linear):
        @abreast.rowwise
        def forward(self, x):
            return super().forward(x) + (x.data_ptr() == 0)

    Twins(Net(4, 3)).step(lopsided(7, 4))


def test_a_marked_module_keeps_whole_batch_statistics_in_batch_norm():
    Twins(nn.Sequential(abreast.rowwise(nn.Sequential(mlp(), nn.BatchNorm1d(3).eval())))).step(lopsided(7, 4))


def test_a_marked_module_is_saved_as_a_plain_one(tmp_path):
    torch.save(abreast.rowwise(mlp()), tmp_path / "model.pt")
    source = """
        import sys, torch
        print(len(torch.load("model.pt", weights_only=False)), "abreast" in sys.modules)
    """
    assert run_script(tmp_path, source) == "3 False\n"


def test_each_replica_draws_its_own_numbers_and_the_seed_repeats_them():
    model = abreast.parallelize(of(lambda self, y: (abreast.rowwise(torch.rand_like)(y), y + torch.rand(3))), 2)
    x = lopsided(4, 4)
    first, second = ((torch.manual_seed(1), model(x))[1] for _ in range(2))
    assert first[0].equal(second[0])
    assert len(first[0].unique()) == first[0].numel()


def test_in_a_plain_model_it_does_nothing():
    x = lopsided(4, 3)
    assert abreast.rowwise(weighted)(x, 2).equal(weighted(x, 2))
    assert abreast.rowwise(weighted).__name__ == "weighted"


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((3,), TypeError, "takes a function or a module, not a int"),
        ((weighted, "auto"), ValueError, "Give an axis"),
        ((weighted, 0, "median"), ValueError, "out_dims"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        abreast.rowwise(*arguments)


def test_a_hook_on_an_argument_that_is_returned_as_it_is_fires(replicas):
    hooked = abreast.rowwise(lambda y: (y.register_hook(lambda gradient: gradient * 3), y)[1])
    Twins(Function(lambda self, x: hooked(self.net(x)).sin(), net=mlp()), replicas).step(lopsided(7, 4))
