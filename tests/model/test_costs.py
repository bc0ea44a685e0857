"""A step costs what `forward` uses, whatever else the model carries."""

import json
import threading

import numpy as np
import pytest
import torch
from torch import nn

import abreast
from tests.support import Function, Twins, assert_same, lopsided, mlp, python_calls

WORDS = 5000


def vocabulary():
    return {f"word {number}": number for number in range(WORDS)}


class Tokenizer:
    def __init__(self):
        self.words, self.scale = vocabulary(), 2.0


class Forgetful(Function):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "table"}


class Counting(Function):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.count = len(self.words)


ATTRIBUTES = {
    "an array": lambda: np.ones(100_000),
    "a dict": vocabulary,
    "a list": lambda: [[number] for number in range(WORDS)],
    "a set": lambda: set(vocabulary()),
    "text": lambda: "x" * 1_000_000,
    "an object": Tokenizer,
    "a tensor": lambda: torch.ones(100_000),
    "a view": lambda: torch.ones(100_000).view(10, -1),
    "a buffer": lambda: nn.Buffer(torch.ones(100_000)),
    "many small arrays": lambda: [np.ones(1000) for _ in range(100)],
}


@pytest.mark.parametrize("kind", ATTRIBUTES)
def test_what_forward_does_not_read_adds_no_work_to_a_step(kind):
    def work(**attributes):
        twins, x = Twins(Function(lambda self, x: self.net(x), net=mlp(), **attributes)), lopsided(6, 4)
        for _ in range(2):
            twins.step(x)
        return min(python_calls(lambda: twins.model(x).sum().backward()) for _ in range(3))

    assert work(extra=ATTRIBUTES[kind]()) < work() + 50


class Unpicklable:
    def __reduce__(self):
        raise AssertionError("It was pickled.")


def test_nothing_of_the_model_is_pickled():
    def build():
        return Function(lambda self, x: self.net(x) * len(self.data), net=mlp(), data=[Unpicklable(), threading.Lock()])

    Twins.built_by(build).step(lopsided(6, 4))


def swallowing(self):
    try:
        return self.words["word 7"]
    except Exception:
        return -1


READS = {
    "an item": lambda self: self.words["word 7"],
    "its type": lambda self: type(self.words) is dict,
    "its class": lambda self: isinstance(self.table, np.ndarray) + torch.is_tensor(self.mask),
    "an alias": lambda self: (self.words is self.alias) + (self.words is self.tokenizer.words),
    "getattr": lambda self: type(getattr(self, "table", None)) is np.ndarray,
    "hasattr": lambda self: hasattr(self.tokenizer, "words") + hasattr(self.tokenizer, "other"),
    "vars": lambda self: sum(it[3] / 50 for it in vars(self).values() if isinstance(it, np.ndarray)),
    "C code": lambda self: (len(json.dumps(self.words)) + np.sum(self.table)) / 1e5,
    "all buffers": lambda self: sum(it[3] / 50 for it in self.buffers()),
    "a caught error": swallowing,
    "a module inside": lambda self: self.parts["net"][0].weight.sum() + (self.parts["net"] is self.net),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.sampled(3)
def test_an_attribute_that_a_later_call_reads_is_as_the_user_has_left_it(read):
    tokenizer, net = Tokenizer(), mlp()
    members = {"words": tokenizer.words, "alias": tokenizer.words, "table": np.ones(100_000), "tokenizer": tokenizer}
    members |= {"mask": nn.Buffer(torch.ones(100_000)), "parts": {"net": net, **vocabulary()}}
    twins = Twins(Function(lambda self, x: self.net(x) * (READS[read](self) if len(x) > 6 else 1), net=net, **members))
    for step, rows in enumerate([6, 6, 7, 7, 6, 7]):
        for model in twins:
            model.words["word 7"] = model.table[3] = model.mask.data[3] = step * 3
        twins.step(lopsided(rows, 4))


def test_forward_replaces_edits_or_returns_a_large_attribute():
    def forward(self, x):
        self.last, self.words["seen"] = self.net(x).detach(), len(x)
        return self.net(x), self.tokenizer

    twins = Twins(Function(forward, net=mlp(), last=torch.ones(100_000), words=vocabulary(), tokenizer=Tokenizer()))
    for rows in (6, 7):
        twins.step(lopsided(rows, 4))


@pytest.mark.parametrize("how", ["a hook", "rowwise", "verify=False"])
def test_an_attribute_that_only_the_backward_pass_reads(how):
    def hooked(self, x):
        (y := self.net(x)).register_hook(lambda gradient: gradient * self.table[5])
        return y

    function = (lambda self, x: abreast.rowwise(lambda x: hooked(self, x))(x)) if how == "rowwise" else hooked
    twins = Twins(Function(function, net=mlp(), table=np.arange(100_000.0)), verify=how != "verify=False")
    twins.step(lopsided(6, 4))


def test_classes_that_pickle_in_their_own_way():
    model = Forgetful(lambda self, x: self.net(x) * self.table[2], net=mlp(), table=np.arange(100_000.0))
    twins = Twins(model)
    twins.plain.table = model.table
    twins.step(lopsided(6, 4))
    Twins(Counting(lambda self, x: self.net(x) * self.count, net=mlp(), words=vocabulary(), count=WORDS)).step(
        lopsided(6, 4)
    )


# Logs

ITEMS = {
    "a number": lambda y: y.mean().item(),
    "a tensor": lambda y: y.mean(0),
    "a dict": lambda y: {"rows": len(y), "mean": y.detach().mean()},
}


@pytest.mark.parametrize("item", ITEMS)
def test_forward_appends_to_a_list_that_the_user_edits(item, replicas):
    def forward(self, x):
        self.history.append(ITEMS[item](y := self.net(x)))
        return y * len(self.history)

    twins = Twins(Function(forward, net=mlp(), history=[]), replicas)
    for step, rows in enumerate([6, 2, 2, 7, 6, 2, 6, 6]):
        twins.step(lopsided(rows, 4))
        for model in twins if step == 4 else ():
            del model.history[1:3]
    for model in twins:
        model.net[1] = nn.Sigmoid()
    twins.step(lopsided(6, 4))


@pytest.mark.parametrize("reach", [1, 5, 100])
def test_forward_reads_what_it_has_appended(reach):
    def forward(self, x):
        y = self.net(x) + sum(self.history[-reach:])
        self.history.append(y.detach().mean(0).tanh())
        return y

    twins = Twins(Function(forward, net=mlp(), history=[]))
    for _ in range(9):
        twins.step(lopsided(6, 4))
        for model in twins:
            model.history[-1] *= 0.5


def test_a_list_of_which_forward_keeps_only_the_end():
    def forward(self, x):
        self.history.append((y := self.net(x)).detach().sum())
        del self.history[:-3]
        return y

    twins = Twins(Function(forward, net=mlp(), history=[]))
    for _ in range(7):
        twins.step(lopsided(6, 4))


def test_a_global_list_keeps_its_own_items():
    namespace = {"__name__": "__main__", "seen": []}
    exec("def forward(self, x):\n seen.append(self.net(x).detach()); return self.net(x) * len(seen)", namespace)
    model, x = abreast.parallelize(Function(namespace["forward"], net=mlp()), 2), lopsided(6, 4)
    outputs = [model(x).detach() / (step + 1) for step in range(5)]
    assert_same(namespace["seen"], outputs)
    assert abreast.status(model).split_calls == 5


# Arguments


@pytest.mark.parametrize("verify", [True, False])
def test_the_work_on_large_arguments_and_outputs_is_linear(verify):
    model = Function(lambda self, x, table, items: (self.net(x), dict(table), [[*it] for it in items]), net=mlp())
    model, x = abreast.parallelize(model, 2, verify=verify), lopsided(6, 4)

    def work(size):
        table, items = {str(number): number for number in range(size)}, [[number] for number in range(size)]
        return python_calls(lambda: model(x, table, items))

    work(10)
    assert work(800) < 4.2 * work(200)
    assert abreast.status(model).split_calls == 3
