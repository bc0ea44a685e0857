"""A model stays split whatever replaces or wraps its `forward`, before or after `parallelize`."""

import copy
import functools
import pickle
from types import MethodType
from unittest import mock

import pytest
import torch

import abreast
from tests.controller.support import assert_split, batch, each, like_plain, net, step, steps


def other_forward(self, x):
    return self.a(x).sin() @ self.b.weight


def wrap(model):
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda x: inner(x * 2) @ model.b.weight)


def wrap_twice(model):
    wrap(model)
    model.train()
    wrap(model)


def put_back(model):
    with mock.patch.object(model, "forward", functools.partial(other_forward, model)):
        model.train()


REPLACEMENTS = {
    "a method": lambda model: setattr(model, "forward", MethodType(other_forward, model)),
    "a partial": lambda model: setattr(model, "forward", functools.partial(other_forward, model)),
    "a wrapper": wrap,
    "two wrappers": wrap_twice,
    "the class's own": lambda model: setattr(model, "forward", MethodType(type(model).forward, model)),
    "nothing": lambda model: vars(model).pop("forward", None),
    "what was there before": put_back,
    "compiled code": lambda model: setattr(model, "forward", torch.compile(model.forward, backend="eager")),
}


@pytest.mark.parametrize("is_before", [False, True])
@each("replace", REPLACEMENTS)
@like_plain(fraction=0.9)
def test_forward_is_replaced_by(parallelize, replace, is_before):
    model = net()
    for action in (replace, parallelize) if is_before else (parallelize, replace):
        action(model)
    yield steps(model)


def test_a_replacement_that_is_called_directly_is_split_once_the_mode_has_been_set():
    model = abreast.parallelize(net(), 2)
    model.forward = MethodType(other_forward, model)
    torch.nn.Sequential(model).train()
    model.forward(batch())
    assert_split(model, fraction=0.9)


def test_copies_and_release_leave_the_replacement():
    model, x = abreast.parallelize(net(), 2), batch()
    model.forward = replacement = functools.partial(other_forward, model)
    expected = model(x)
    assert abreast.status(model).split_calls == 1
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert (duplicate.forward.args, vars(duplicate).keys()) == ((duplicate,), vars(model).keys())
        torch.testing.assert_close(duplicate(x), expected)
    abreast.release(model)
    assert (model.forward, type(vars(model))) == (replacement, dict)


@like_plain
def test_a_wrapper_around_an_untracked_forward(parallelize):
    wrap(model := parallelize(net(), verify=False))
    yield step(model, batch())
