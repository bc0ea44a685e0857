"""Models that do something unusual with their state, their arguments or their parts, and are split all the same."""

import os
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import abreast
from tests.support import Function, Twins, assert_same, assert_split_like_plain, lopsided, loss_of, mlp

SCALE = 1.0


def of(function, **members):
    """A model that applies `function` to the output of a small net."""
    return Function(lambda self, x, *rest: function(self, self.net(x), *rest), net=mlp(), **members)


@pytest.mark.parametrize("argument", [torch.Generator(), iter([1]), torch.eye(8).to_sparse()], ids=type)
def test_an_argument_that_could_not_be_sent(argument):
    twins, x = Twins(of(lambda self, y, extra: y * (1 + (extra is argument)))), lopsided(8, 4)
    twins.compare(lambda model: model(x, argument))


def test_an_embedding_with_max_norm():
    assert_split_like_plain(nn.Sequential(nn.Embedding(9, 4, max_norm=0.5), mlp()), torch.randint(9, (8,)))


@pytest.mark.parametrize("limit", [9, 0.1])
def test_a_clamp_through_data(limit):
    assert_split_like_plain(of(lambda self, y: y @ self.net[2].weight.data.clamp_(-limit, limit)), lopsided(8, 4))


@pytest.mark.parametrize("use", [lambda self: self.zero_grad(), lambda self: self.net[0].bias.grad is None])
@pytest.mark.parametrize("verify", [True, False])
def test_a_parameters_gradient_that_is_read_or_cleared(use, verify):
    twins, x = Twins(of(lambda self, y: y * (1 + bool(use(self)))), verify=verify), lopsided(8, 4)
    for _ in range(2):
        twins.compare(lambda model: loss_of(model(x)).backward())


def test_an_argument_edited_in_place():
    assert_split_like_plain(nn.Sequential(nn.ReLU(inplace=True), mlp()), lopsided(8, 4) - 1)


@pytest.mark.parametrize(
    ("edit", "argument"),
    [
        (lambda items: items.append(1), lambda: [1, 2]),
        (lambda array: array.fill(0), lambda: np.ones(8)),
        (lambda targets: targets[0].append(1), lambda: [[row] for row in range(8)]),
        (lambda cache: setattr(cache, "length", 4), lambda: types.SimpleNamespace(length=0)),
    ],
)
def test_an_argument_edited_in_another_way(edit, argument):
    twins, x = Twins(of(lambda self, y, extra: edit(extra) or y)), lopsided(8, 4)
    twins.compare(lambda model: (model(x, given := argument()), given))


def test_a_class_attribute_that_forward_counts_up():
    class Net(nn.Linear):
        calls = 0

        def forward(self, x):
            Net.calls += 1
            return super().forward(x)

    (model := abreast.parallelize(Net(4, 2), 2))(lopsided(8, 4))
    assert (Net.calls, abreast.status(model).last_shares) == (1, (4, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_part_that_is_scripted_later():
    twins = Twins(mlp())
    twins.step(lopsided(8, 4))
    for model in twins:
        model[2] = torch.jit.script(model[2])
    twins.step(lopsided(8, 4))


def test_a_trainable_tensor_from_outside_the_model_gets_its_gradient():
    temperature = torch.tensor(2.0, requires_grad=True)

    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x) / temperature

    model, x = Net(4, 2), lopsided(8, 4)
    (expected,) = torch.autograd.grad(loss_of(model(x)), temperature)
    loss_of(abreast.parallelize(model, 2)(x)).backward()
    assert_same(temperature.grad, expected)
    assert abreast.status(model).last_shares == (4, 4)


def test_a_backward_hook_on_an_inner_layer_sees_the_whole_batch_until_it_is_removed():
    twins, seen = Twins(mlp()), []
    twins.step(lopsided(8, 4))
    hook = twins.model[1].register_full_backward_hook(
        lambda module, of_input, of_output: seen.append(len(of_output[0]))
    )
    twins.step(lopsided(8, 4))
    hook.remove()
    twins.step(lopsided(8, 4))
    assert seen == [8]


def test_a_lock_that_is_added_between_calls():
    twins = Twins(mlp())
    twins.step(lopsided(8, 4))
    twins.model[0].lock = threading.Lock()
    twins.step(lopsided(8, 4))


class NeedsTheCaller(nn.Linear):
    def __setstate__(self, state):
        super().__setstate__(state)
        if os.getpid() != self.pid:
            raise ImportError("No such module here")


@pytest.mark.parametrize("verify", [True, False])
def test_a_model_that_a_worker_could_not_unpickle(verify):
    model = NeedsTheCaller(4, 2)
    model.pid = os.getpid()
    Twins(model, verify=verify).step(lopsided(8, 4))


class ReadsAGlobal(nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE


def test_a_changed_global_of_an_imported_module(monkeypatch):
    twins = Twins(ReadsAGlobal(4, 2))
    twins.step(lopsided(8, 4))
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    twins.step(lopsided(8, 4))
