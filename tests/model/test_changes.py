"""Changes to the model between calls."""

import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import abreast
from tests.support import Function, Twins, lopsided, mlp


def forward(self, x):
    hidden = self.norm(self.body(x)) * self.scale * self.config.gain + self.offset + self.table.sum()
    return self.head(self.activation(hidden) * self.options["factors"][0] * self.constant)


def build():
    model = Function(
        forward,
        body=mlp(),
        norm=nn.BatchNorm1d(3),
        head=nn.Linear(3, 2),
        scale=1.0,
        config=types.SimpleNamespace(gain=1.0),
        options={"factors": [1.0]},
        activation=torch.tanh,
        constant=torch.ones(3),
        table=np.zeros(2),
    )
    model.register_buffer("offset", torch.zeros(3))
    return model


def with_seed(action):
    def seeded(model):
        torch.manual_seed(1)
        action(model)

    return seeded


CHANGES = {
    "a write through .data": lambda model: model.head.weight.data.mul_(2),
    "new .data": lambda model: setattr(model.head.weight, "data", torch.full((2, 3), 0.5)),
    "a new parameter": lambda model: setattr(model.head, "bias", nn.Parameter(torch.ones(2))),
    "no more bias": lambda model: setattr(model.head, "bias", None),
    "load_state_dict": with_seed(lambda model: model.load_state_dict(build().state_dict())),
    "load_state_dict, assigning": with_seed(lambda model: model.load_state_dict(build().state_dict(), assign=True)),
    "vector_to_parameters": lambda model: nn.utils.vector_to_parameters(
        torch.linspace(-1, 1, 8), model.head.parameters()
    ),
    "share_memory": lambda model: model.share_memory(),
    "eval": lambda model: model.eval(),
    "eval on a part": lambda model: model.norm.eval(),
    "freezing": lambda model: model.body.requires_grad_(False),
    "a new head": with_seed(lambda model: setattr(model, "head", nn.Linear(3, 5))),
    "an appended layer": lambda model: model.body.append(nn.Sigmoid()),
    "an attribute": lambda model: setattr(model, "scale", 3.0),
    "a layer's setting": lambda model: setattr(model.norm, "momentum", None),
    "a config field": lambda model: setattr(model.config, "gain", -2.0),
    "an item deep in a container": lambda model: model.options["factors"].insert(0, 4.0),
    "a function": lambda model: setattr(model, "activation", lambda x: x * x),
    "a buffer, through .data": lambda model: model.offset.data.add_(1),
    "a replaced buffer": lambda model: setattr(model, "offset", torch.ones(3)),
    "running statistics": lambda model: model.norm.reset_running_stats(),
    "a plain tensor": lambda model: model.constant.mul_(3),
    "an array": lambda model: model.table.fill(0.25),
    "a parametrization": lambda model: nn.utils.parametrizations.weight_norm(model.head),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_sees(change):
    twins = Twins(build())
    twins.step(lopsided(7, 4))
    for model in twins:
        CHANGES[change](model)
    for _ in range(2):
        twins.step(lopsided(7, 4))


@pytest.mark.parametrize("change", ["scale", "data", "buffer", "container"])
def test_a_change_on_every_step_is_seen_on_every_step(change):
    twins = Twins(build())
    for step in range(1, 8):
        for model in twins:
            if change == "scale":
                model.scale = 1 + step / 10
            elif change == "data":
                model.head.weight.data = model.head.weight.data * 0.9
            elif change == "buffer":
                model.offset.add_(0.1)
            else:
                model.options["factors"][0] = 1 + step / 10
        twins.step(lopsided(7, 4))


def test_switching_between_train_and_eval(replicas):
    twins = Twins(build(), replicas)
    for step in range(8):
        for model in twins:
            model.train(step % 2 == 0)
        twins.step(lopsided(7, 4))


def test_a_change_of_dtype():
    twins = Twins(mlp().float())
    twins.step(lopsided(7, 4).float())
    for model in twins:
        model.double()
    twins.step(lopsided(7, 4), tolerance={"rtol": 1e-5, "atol": 1e-6})  # The first step's rounding is in the weights.


def test_a_variable_that_forward_closes_over():
    scale = 1.0
    twins = Twins(Function(lambda self, x: self.net(x) * scale, net=mlp()))
    twins.step(lopsided(6, 4))
    scale = 5.0
    twins.step(lopsided(6, 4))


def test_a_class_attribute_and_a_method_of_a_local_class():
    class Net(nn.Linear):
        scale = 1.0

        def forward(self, x):
            return super().forward(x) * self.scale

    twins = Twins(Net(4, 2))
    twins.step(lopsided(6, 4))
    Net.scale = 2.0
    twins.step(lopsided(6, 4))
    Net.forward = lambda self, x: x @ self.weight.T
    twins.step(lopsided(6, 4))


def test_a_counter_and_a_buffer_that_forward_writes_and_reads(replicas):
    def forward(self, x):
        self.calls += 1
        self.decay.mul_(0.5)
        return self.net(x) * self.calls * self.decay

    twins = Twins(Function(forward, net=mlp(), calls=0, decay=nn.Buffer(torch.ones(3))), replicas)
    for rows in (6, 2, 7, 6, 6, 6, 6, 6):
        twins.step(lopsided(rows, 4))
    assert twins.model.calls == 8


class Forgetful(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 3)
        self.function, self.scale, self.table = function, 3.0, (torch.randn(3), torch.randn(3))
        self.lock, self.owner = threading.Lock(), None

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name not in ("scale", "table", "lock", "owner")}

    def __setstate__(self, state):
        super().__setstate__(state | {"scale": 1.0, "table": None, "lock": threading.Lock()})

    def forward(self, x):
        with self.lock:
            return self.function(self, super().forward(x))


def test_forward_uses_tensors_and_numbers_that_getstate_leaves_out():
    twins = Twins.built_by(lambda: Forgetful(lambda self, y: y * self.scale + (self.table[1] if self.table else 0)))
    for _ in range(2):
        twins.step(lopsided(6, 4))
        for model in twins:
            model.table[1].mul_(2)
            model.owner = threading.Event()


def test_forward_uses_any_other_object_that_getstate_leaves_out():
    def function(self, y):
        return y if self.owner is None else y * (2 + self.owner.is_set())

    twins = Twins.built_by(lambda: Forgetful(function))
    twins.step(lopsided(6, 4))
    for model in twins:
        model.owner = threading.Event()
    twins.step(lopsided(6, 4))
    assert abreast.check(twins.model, lopsided(6, 4)).ok


def test_without_verify_every_replica_has_what_getstate_leaves_out():
    def function(self, y):
        return y * self.scale + self.table[1]

    Twins.built_by(lambda: Forgetful(function), verify=False).step(lopsided(6, 4))


def test_a_parcel_leaves_out_what_getstate_does():
    opened = abreast.share(Forgetful(None)).open()
    assert (opened.scale, opened.table, hasattr(opened, "owner")) == (1.0, None, False)


@pytest.mark.parametrize(
    ("base", "methods"),
    [
        (object, {"__getstate__": lambda self: {}}),
        (object, {"__setstate__": lambda self, state: vars(self).update(state, epoch=0)}),
        (nn.Module, {"__reduce__": lambda self: (type(self), ())}),
    ],
)
def test_forward_uses_a_number_that_a_pickle_would_lose(base, methods):
    cls = type("Schedule", (base,), {"epoch": 0, **methods})

    def build():
        (schedule := cls()).epoch = 4
        return Function(lambda self, x: self.net(x) * self.schedule.epoch, net=mlp(), schedule=schedule)

    Twins.built_by(build).step(lopsided(6, 4))
