"""A step costs what `forward` uses, whatever else the model carries."""

import collections
import json
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import abreast
from abreast._model import references
from abreast._replica_group import manager
from tests.support import Function, Twins, assert_same, lopsided, mlp

WORDS = 5000


@pytest.fixture
def records(monkeypatch):
    taken, take = [], manager.ModelRecord

    def noting(*arguments):
        taken.append(record := take(*arguments))
        record.pickled_bytes = len(record.snapshot.for_workers.pickled)
        return record

    monkeypatch.setattr(manager, "ModelRecord", noting)
    return taken


def size_of(record):
    """The bytes that each worker is sent."""
    return record.pickled_bytes + sum(tensor.nbytes for tensor in record.tensors)


def vocabulary():
    return {f"word {number}": number for number in range(WORDS)}


class Tokenizer:
    def __init__(self):
        self.words, self.scale = vocabulary(), 2.0


class Settings(dict):
    __getattr__ = dict.get


class Forgetful(Function):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "table"}


class Counting(Function):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.count = len(self.words)


CARGO = {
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


@pytest.mark.parametrize("kind", CARGO)
def test_what_forward_does_not_read_is_not_sent(kind, records):
    model = Function(lambda self, x: self.net(x), net=mlp(), cargo=CARGO[kind]())
    model.net[0].more = CARGO[kind]()
    twins = Twins(model)
    for _ in range(3):
        twins.step(lopsided(6, 4))
    assert len(records) == 2
    assert max(map(size_of, records)) < 10_000


@pytest.mark.parametrize("holder", [types.SimpleNamespace, Settings, dict, collections.OrderedDict])
def test_the_unread_part_of_a_configuration_is_not_sent(holder, records):
    def forward(self, x):
        config = self.configs[0]
        return self.net(x) * (config["scale"] if isinstance(config, dict) else config.scale)

    model = Function(forward, net=mlp(), configs=[holder(scale=2.0, words=vocabulary())])
    twins = Twins(model, plain=Function(forward, net=mlp(), configs=[{"scale": 2.0}]))
    twins.plain.load_state_dict(model.state_dict())
    x = lopsided(6, 4)
    assert_same(model(x), twins.plain(x))
    assert twins.status.split_calls == 1
    assert max(map(size_of, records)) < 10_000


def test_cargo_that_a_constructor_takes_from_its_closure_is_not_sent(records):
    table = np.ones(100_000)

    class Net(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            self.table = table

    Twins(Net()).step(lopsided(6, 4))
    assert max(map(size_of, records)) < 10_000


def test_cargo_need_not_be_fit_to_send():
    def build():
        return Function(lambda self, x: self.net(x), net=mlp(), data=[vocabulary(), threading.Lock()])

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
def test_cargo_that_a_later_call_reads_is_as_the_user_has_left_it(read):
    tokenizer, net = Tokenizer(), mlp()
    members = {"words": tokenizer.words, "alias": tokenizer.words, "table": np.ones(100_000), "tokenizer": tokenizer}
    members |= {"mask": nn.Buffer(torch.ones(100_000)), "parts": {"net": net, **vocabulary()}}
    twins = Twins(Function(lambda self, x: self.net(x) * (READS[read](self) if len(x) > 6 else 1), net=net, **members))
    for step, rows in enumerate([6, 6, 7, 7, 6, 7]):
        for model in twins:
            model.words["word 7"] = model.table[3] = model.mask.data[3] = step * 11
        twins.step(lopsided(rows, 4))


def test_forward_reads_many_large_attributes():
    tables = {f"table_{number}": np.full(70_000 + number, number) for number in range(30)}
    model = Function(lambda self, x: self.net(x) * sum(getattr(self, f"table_{it}")[0] for it in range(30)), **tables)
    model.net = mlp()
    Twins(model).step(lopsided(6, 4))


def test_forward_replaces_edits_or_returns_cargo():
    def forward(self, x):
        self.last, self.words["seen"] = self.net(x).detach(), len(x)
        return self.net(x), self.tokenizer

    twins = Twins(Function(forward, net=mlp(), last=torch.ones(100_000), words=vocabulary(), tokenizer=Tokenizer()))
    for rows in (6, 7):
        twins.step(lopsided(rows, 4))


@pytest.mark.parametrize("how", ["a hook", "rowwise", "verify=False"])
def test_cargo_that_only_the_backward_pass_reads(how):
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


def test_a_compiled_model_with_cargo(records):
    model = Function(lambda self, x: self.net(x), net=mlp())
    model.net[0].words, model.net[0].mask = vocabulary(), nn.Buffer(torch.ones(100_000))
    twins = Twins(model)
    model.net.compile(backend="aot_eager")
    for _ in range(3):
        twins.step(lopsided(6, 4))
    assert records[-1].pickled_bytes < 20_000


def test_a_small_list_that_only_the_user_appends_to_costs_no_snapshots(records):
    twins = Twins(Function(lambda self, x: self.net(x), net=mlp(), losses=[]))
    for step in range(8):
        twins.step(lopsided(6, 4))
        for model in twins:
            model.losses.append(step)
    assert len(records) == 3


@pytest.mark.skipif(not references.HAS_DICT_VERSIONS, reason="This interpreter's dicts have no versions.")
def test_large_containers_that_forward_reads_are_not_gone_through(monkeypatch):
    model = Function(lambda self, x: self.net(x) * self.words["word 2"] * self.ids[3], net=mlp())
    model.words, model.ids = vocabulary(), list(range(WORDS))
    twins, compared = Twins(model), []
    twins.step(lopsided(6, 4))
    for module in ("abreast._model.references", "abreast._system.identity"):
        monkeypatch.setattr(f"{module}.is_", lambda a, b: compared.append(None) or a is b)
    twins.step(lopsided(6, 4))
    assert len(compared) < 500
    for model in twins:
        model.ids[3] = 3.5
    twins.step(lopsided(6, 4))


# Logs

ITEMS = {
    "a number": lambda y: y.mean().item(),
    "a tensor": lambda y: y.mean(0),
    "a dict": lambda y: {"rows": len(y), "mean": y.detach().mean()},
}


@pytest.mark.parametrize("item", ITEMS)
def test_appending_to_a_list_costs_no_snapshots(item, records, replicas):
    def forward(self, x):
        self.history.append(ITEMS[item](y := self.net(x)))
        return y * len(self.history)

    twins = Twins(Function(forward, net=mlp(), history=[]), replicas)
    for step, rows in enumerate([6, 2, 2, 7, 6, 2, 6, 6]):
        twins.step(lopsided(rows, 4))
        for model in twins if step == 4 else ():
            del model.history[1:3]
    assert len(records) == 2
    for model in twins:
        model.net[1] = nn.Sigmoid()
    twins.step(lopsided(6, 4))
    assert len(records[-1].tensors) == 4


@pytest.mark.parametrize("reach", [1, 5, 100])
def test_forward_reads_what_it_has_appended(reach, records):
    def forward(self, x):
        y = self.net(x) + sum(self.history[-reach:])
        self.history.append(y.detach().mean(0).tanh())
        return y

    twins = Twins(Function(forward, net=mlp(), history=[]))
    for _ in range(9):
        twins.step(lopsided(6, 4))
        for model in twins:
            model.history[-1] *= 0.5
    assert len(records[-1].tensors) == 4 + (2 if reach == 1 else 8)


def test_a_list_of_which_forward_keeps_only_the_end():
    def forward(self, x):
        self.history.append((y := self.net(x)).detach().sum())
        del self.history[:-3]
        return y

    twins = Twins(Function(forward, net=mlp(), history=[]))
    for _ in range(7):
        twins.step(lopsided(6, 4))


def test_a_global_list_keeps_its_own_items(records):
    namespace = {"__name__": "__main__", "seen": []}
    exec("def forward(self, x):\n seen.append(self.net(x).detach()); return self.net(x) * len(seen)", namespace)
    model, x = abreast.parallelize(Function(namespace["forward"], net=mlp()), 2), lopsided(6, 4)
    outputs = [model(x).detach() / (step + 1) for step in range(5)]
    assert_same(namespace["seen"], outputs)
    assert (abreast.status(model).split_calls, len(records)) == (5, 2)


# Arguments


def python_calls(action):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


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
