"""Calls that cannot be split exactly: they give the plain result, and one warning that names the cause."""

import pytest
import torch

import abreast
from tests.support import Function, Twins, lopsided, loss_of, mlp


def test_the_warning_names_the_model_the_cause_and_the_users_line():
    model = abreast.parallelize(mlp(), 2)
    with pytest.warns(abreast.NotSplitWarning, match="Sequential ran whole on cpu: it was called under") as caught:
        torch.vmap(model)(lopsided(2, 8, 4))
    assert caught[0].filename == __file__


def test_a_bad_batch_raises_the_plain_error_and_does_not_count_against_the_model():
    twins = Twins(mlp())
    for _ in range(3):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            twins.model(lopsided(8, 5))
    twins.step(lopsided(8, 4))


def test_no_tensor_among_the_arguments():
    Twins(Function(lambda self, n: self.net(torch.ones(n, 4)), net=mlp())).step_whole("no argument has a batch axis", 4)


def under_the_users_hooks(model, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        loss_of(model(x)).backward()


TRANSFORMS = {
    "vmap": lambda model, x: torch.vmap(model)(x.view(2, 4, 4)),
    "vmap or jvp": lambda model, x: torch.func.jvp(model, (x,), (x,)),
    "torch.jit.trace": lambda model, x: torch.jit.trace(model, x, check_trace=False)(x[:3]),
    "saved-tensor hooks": under_the_users_hooks,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_call_under(transform):
    x = lopsided(8, 4)
    with pytest.warns(abreast.NotSplitWarning, match=transform.split()[0]):
        Twins(mlp()).compare(lambda model: TRANSFORMS[transform](model, x), split=False)
