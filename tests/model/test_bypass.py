"""Work that bypasses a parallelized model shows in its status, and gets one warning whose advice works."""

import io
import warnings
from functools import reduce

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from tests.controller.support import each
from tests.support import Function, Twins, assert_same, lopsided, mlp


class Adversaries(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = nn.Linear(4, 4), mlp()
        self.heads = nn.ModuleDict({"the first": mlp(), "class": mlp()})

    def forward(self, x):
        return self.generator(x)

    def judge(self, x):
        return self.critic(x)


class Factorization(nn.Module):
    def __init__(self):
        super().__init__()
        self.basis = nn.Parameter(torch.randn(4, 8))

    def encode(self, x):
        return x @ self.basis

    def norm(self):
        return self.basis.norm()


def holding(build):
    return lambda: Function(lambda self, x: self.inner(x), inner=build())


def tower():
    layers = nn.ModuleList([nn.Linear(4, 4) for _ in range(12)])
    return Function(lambda self, x: through(self.layers, x), layers=layers)


def through(layers, x):
    return reduce(lambda h, layer: layer(h), layers, x)


def warnings_of(step, times=8):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(times):
            step()
    return [str(warning.message) for warning in caught]


STEPS = {
    "a critic": (Adversaries, lambda model, x: model.critic(model(x)) + model.critic(x)),
    "a method": (Adversaries, lambda model, x: model.judge(x) + model.judge(-x)),
    "two children": (Adversaries, lambda model, x: model.critic(model.generator(x))),
    "names that are no attributes": (Adversaries, lambda model, x: sum(head(x) for head in model.heads.values())),
    "a numbered child": (lambda: nn.Sequential(mlp(), nn.Linear(3, 3)), lambda model, x: model[0](x)),
    "a grandchild": (holding(Adversaries), lambda model, x: model.inner.critic(x) + model.inner.critic(-x)),
    "a child's method": (holding(Adversaries), lambda model, x: model.inner.judge(x) + model.inner.judge(-x)),
    "a child's forward": (holding(mlp), lambda model, x: model.inner.forward(x)),
    "many small layers deep down": (holding(holding(tower)), lambda model, x: through(model.inner.inner.layers, x)),
}


@pytest.mark.parametrize("is_training", [True, False])
@each("case", STEPS)
def test_the_advice_is_followed_for(case, is_training):
    follow_the_advice(case, is_training)


def test_the_advice_is_followed_for_a_method_that_calls_no_module():
    assert follow_the_advice((Factorization, lambda model, x: model.encode(x)), True).endswith("methods=('encode',))")


def test_weights_that_only_functions_outside_the_model_use():
    model = abreast.parallelize(mlp(), 2)
    (warning,) = warnings_of(lambda: (lopsided(6, 4) @ model[0].weight.T).sum().backward())
    assert warning.startswith("Sequential.0.weight keeps being used")
    assert abreast.status(model).bypassed_fraction == 1


def with_a_head(words, forward=lambda self, x: self.body(x)):
    return abreast.parallelize(Function(forward, body=nn.Linear(4, 4), words=nn.Parameter(torch.randn(words, 4))), 2)


HEADS = {
    "a product": lambda h, words: h @ words.T,
    "linear": lambda h, words: F.linear(h, words.float().double()),
    "einsum": lambda h, words: torch.einsum("wd,btd->btw", words, h),
    "a convolution": lambda h, words: F.conv1d(h.mT, words[..., None]),
}


@each("head", HEADS)
def test_the_advice_is_followed_for_a_large_head_outside_the_model_as(head):
    model, x = with_a_head(36), lopsided(6, 5, 4)
    (warning,) = warnings_of(lambda: head(model(x), model.words).sum().backward(), 20)
    assert "Function.words" in warning
    assert "into forward" in warning
    assert abreast.status(model).bypassed_fraction == pytest.approx(0.9, abs=0.03)

    model = with_a_head(36, lambda self, x: head(self.body(x), self.words))
    assert warnings_of(lambda: model(x).sum().backward()) == []
    assert abreast.status(model).last_split_fraction > 0.9


LITTLE = {
    "a head on one token": lambda model, x: model(x)[:, 0] @ model.words.T,
    "a penalty": lambda model, x: model(x[:, :2]).sum() + (model.words @ model.words.T).sum() + model.words.norm(),
    "a lookup": lambda model, x: model(x) @ model.words[torch.arange(4)],
}


@each("step", LITTLE)
def test_no_warning_is_given_for_a_use_of_the_weights_that_is(step):
    model, x = with_a_head(36), lopsided(6, 50, 4)
    assert warnings_of(lambda: step(model, x).sum().backward(), 20) == []
    assert abreast.status(model).bypassed_fraction < 0.25
    assert not model.words._post_accumulate_grad_hooks


def test_a_layer_that_is_called_within_another_parallelized_model_is_not_bypassed():
    model = abreast.parallelize(nn.Sequential(abreast.parallelize(nn.Linear(4, 4), 2)), 2)
    assert warnings_of(lambda: model(lopsided(6, 4)).sum().backward()) == []


def follow_the_advice(case, is_training):
    def step():
        with torch.set_grad_enabled(is_training):
            output = case[1](model, lopsided(6, 4))
        if is_training:
            output.sum().backward()

    def parallelize(module, **options):
        parts.append(abreast.parallelize(module, 2, **options))

    model, parts = abreast.parallelize(case[0](), 2), []
    (warning,) = warnings_of(step)
    status = abreast.status(model)
    assert status.bypassed_fraction > 0.5 > status.last_split_fraction
    assert warning.split()[0] == status.last_reason.split()[0]

    exec(warning.partition("as in: ")[2].replace("abreast.", ""), {"parallelize": parallelize, "model": model})
    assert warnings_of(step, 20) == []
    assert all(abreast.status(it).split_calls >= 20 for it in parts)
    assert abreast.status(model).bypassed_fraction < 0.1 or not abreast.status(model).split_calls
    return warning


def test_the_status_recovers_when_the_model_is_called_again():
    model, x = abreast.parallelize(mlp(), 2), lopsided(6, 4)
    assert len(warnings_of(lambda: model[0](x))) == 1
    for _ in range(20):
        model(x)
    assert (abreast.status(model).last_reason, abreast.status(model).last_split_fraction > 0.9) == (None, True)


def test_a_little_work_beside_split_calls_gets_no_warning():
    model = abreast.parallelize(Function(lambda self, x: self.body(x), body=mlp(), head=nn.Linear(3, 3)), 2)
    assert warnings_of(lambda: model.head(model(lopsided(6, 4))).sum().backward(), 20) == []
    assert warnings_of(lambda: model.body(lopsided(1, 4)), 20) == []
    assert 0 < abreast.status(model).bypassed_fraction < 0.5


def test_saving_a_tensor_is_not_blamed_for_other_work():
    def forward(self, x):
        torch.save(h := self.net(x), io.BytesIO())
        return h * (self.square @ self.square).mean()

    model = abreast.parallelize(Function(forward, net=mlp(), square=nn.Parameter(torch.randn(12, 12))), 2)
    (warning,) = warnings_of(lambda: model(lopsided(14, 4)))
    assert ("rowwise" in warning, "Use a larger batch" in warning) == (False, True)
    assert model(lopsided(200, 4)).shape == (200, 3)
    assert abreast.status(model).last_split_fraction > 0.5


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_child_may_be_called_with_a_nested_tensor():
    twins, x = Twins(mlp()), torch.nested.nested_tensor([lopsided(2, 4), lopsided(3, 4)])
    assert_same(*(model[0](x).unbind() for model in twins))
