"""Calls that cannot be split exactly: they give the plain result, and one warning that names the cause."""

import os
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.support import Function, Twins, assert_same, lopsided, loss_of, mlp

SCALE = 1.0


def of(function, **members):
    """A model that applies `function` to the output of a small net."""
    return Function(lambda self, x, *rest: function(self, self.net(x), *rest), net=mlp(), **members)


def test_the_warning_names_the_model_the_cause_and_the_users_line():
    model = abreast.parallelize(nn.Embedding(9, 4, max_norm=0.5), 2)
    with pytest.warns(abreast.NotSplitWarning, match=r"Embedding ran whole on cpu: forward\(\) edits") as caught:
        model(torch.arange(8))
    assert caught[0].filename == __file__


def test_a_bad_batch_raises_the_plain_error_and_does_not_count_against_the_model():
    twins = Twins(mlp())
    for _ in range(3):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            twins.model(lopsided(8, 5))
    twins.step(lopsided(8, 4))


@pytest.mark.parametrize("argument", [torch.Generator(), iter([1]), torch.eye(8).to_sparse()], ids=type)
def test_an_argument_that_cannot_be_sent(argument):
    model = abreast.parallelize(Function(lambda self, x, extra: self.net(x), net=mlp()), 2)
    with pytest.warns(abreast.NotSplitWarning, match="argument 'extra' is of"):
        model(lopsided(8, 4), extra=argument)


def test_no_tensor_among_the_arguments():
    Twins(Function(lambda self, n: self.net(torch.ones(n, 4)), net=mlp())).step_whole("no argument has a batch axis", 4)


def test_an_embedding_with_max_norm():
    Twins(nn.Embedding(9, 4, max_norm=0.5)).step_whole("edits a parameter in place", torch.randint(9, (8,)))


def test_a_clamp_through_data_that_does_nothing_yet():
    twins = Twins(of(lambda self, y: y @ self.net[2].weight.data.clamp_(-9, 9)))
    twins.step_whole("edits a parameter in place", lopsided(8, 4))


@pytest.mark.parametrize("use", [lambda self: self.zero_grad(), lambda self: self.net[0].bias.grad is None])
@pytest.mark.parametrize("verify", [True, False])
def test_a_parameters_gradient_that_is_read_or_cleared(use, verify):
    Twins(of(lambda self, y: y * (1 + bool(use(self)))), verify=verify).step_whole("uses its .grad", lopsided(8, 4))


def test_an_argument_edited_in_place():
    Twins(nn.Sequential(nn.ReLU(inplace=True), mlp())).step_whole("edits an argument", lopsided(8, 4) - 1)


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
    model, given, expected = abreast.parallelize(of(lambda self, y, extra: edit(extra) or y), 2), argument(), argument()
    with pytest.warns(abreast.NotSplitWarning, match="argument"):
        model(lopsided(8, 4), given)
    edit(expected)
    assert repr(given) == repr(expected)


def test_a_class_attribute_that_forward_counts_up():
    class Net(nn.Linear):
        calls = 0

        def forward(self, x):
            Net.calls += 1
            return super().forward(x)

    with pytest.warns(abreast.NotSplitWarning, match="writes to Net.calls"):
        abreast.parallelize(Net(4, 2), 2)(lopsided(8, 4))
    assert Net.calls == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_part():
    twins = Twins(mlp())
    for model in twins:
        model[2] = torch.jit.script(model[2])
    twins.step_whole("cannot be sent to another process", lopsided(8, 4))


def test_a_trainable_tensor_from_outside_the_model_gets_its_gradient():
    temperature = torch.tensor(2.0, requires_grad=True)

    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x) / temperature

    model, x = Net(4, 2), lopsided(8, 4)
    (expected,) = torch.autograd.grad(loss_of(model(x)), temperature)
    with pytest.warns(abreast.NotSplitWarning, match="neither an argument nor one of the model's parameters"):
        loss_of(abreast.parallelize(model, 2)(x)).backward()
    assert_same(temperature.grad, expected)


def test_a_backward_hook_on_an_inner_layer_sees_the_whole_batch_until_it_is_removed():
    twins, seen = Twins(mlp()), []
    twins.step(lopsided(8, 4))
    hook = twins.model[1].register_full_backward_hook(
        lambda module, of_input, of_output: seen.append(len(of_output[0]))
    )
    twins.step_whole("self.1 has a backward hook", lopsided(8, 4))
    hook.remove()
    twins.step(lopsided(8, 4))
    assert seen == [8, 8]


def test_a_hook_on_all_modules():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        Twins(mlp()).step_whole("a hook on all modules", lopsided(8, 4))


def test_an_attribute_that_cannot_be_sent_until_it_is_removed():
    twins = Twins(mlp())
    twins.model[0].lock = threading.Lock()
    twins.step_whole("self.0.lock cannot be sent to another process", lopsided(8, 4))
    del twins.model[0].lock
    twins.step(lopsided(8, 4))


class NeedsTheCaller(nn.Linear):
    def __setstate__(self, state):
        super().__setstate__(state)
        if os.getpid() != self.pid:
            raise ImportError("No such module here")


@pytest.mark.only_on("shared", "gloo")
def test_a_model_that_a_worker_cannot_unpickle():
    model = NeedsTheCaller(4, 2)
    model.pid = os.getpid()
    Twins(model).step_whole("ImportError: No such module here", lopsided(8, 4))


class ReadsAGlobal(nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE


def test_a_changed_global_of_an_imported_module(monkeypatch):
    twins = Twins(ReadsAGlobal(4, 2))
    twins.step(lopsided(8, 4))
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    twins.step_whole("at run time", lopsided(8, 4))


TRANSFORMS = {
    "vmap": lambda model, x: torch.vmap(model)(x.view(2, 4, 4)),
    "vmap or jvp": lambda model, x: torch.func.jvp(model, (x,), (x,)),
    "torch.jit.trace": lambda model, x: torch.jit.trace(model, x, check_trace=False)(x[:3]),
    "saved-tensor hooks": lambda model, x: loss_of(checkpoint(model, x, use_reentrant=False)).backward(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_call_under(transform):
    x = lopsided(8, 4)
    with pytest.warns(abreast.NotSplitWarning, match=transform.split()[0]):
        Twins(mlp()).compare(lambda model: TRANSFORMS[transform](model, x), split=False)
