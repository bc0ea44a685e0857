import collections
import dataclasses
import itertools

import numpy as np
import pytest
import torch

from abreast._model.snapshot import Snapshot
from abreast._model.watch import Changes, Watch
from tests.support import Function, mlp


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int = 0


def build():
    members = {"table": {"a": 1, "b": [2]}, "tags": {"x"}, "queue": collections.deque([1]), "slotted": Slotted()}
    generators = {"numpy": np.random.default_rng(0), "torch": torch.Generator(), "count": itertools.cycle([1, 2])}
    return Function(None, net=mlp(), rate=0.5, nan=torch.tensor(torch.nan), **members, **generators)


def watching(model):
    snapshot = Snapshot(model)
    assert snapshot.obstacle is None
    return snapshot, Watch(snapshot.objects, snapshot.tensors, snapshot.shared_indices())


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: model.table.update(a=2), "self.table['a']"),
        (lambda model: model.table.update(a=model.table.pop("a")), "self.table"),
        (lambda model: model.table["b"].clear(), "self.table['b']"),
        (lambda model: model.tags.add("y"), "self.tags"),
        (lambda model: model.queue.append(2), "self.queue"),
        (lambda model: setattr(model.slotted, "value", 1), "self.slotted"),
        (lambda model: next(model.count), "self.count"),
        (lambda model: delattr(model, "rate"), "self.rate"),
        (lambda model: setattr(model.net[0], "new", 1), "self.net.0.new"),
        (lambda model: model.net[2].weight.data.resize_(1000), "self.net.2.weight"),
        (lambda model: model.nan.requires_grad_(), "self.nan"),
    ],
)
def test_a_change_is_noticed_and_named(change, name):
    model = build()
    snapshot, watch = watching(model)
    assert watch.changes() == Changes()
    change(model)
    assert name in [snapshot.names.of_change(found.holder, found.key) for found in watch.changes().others]


@pytest.mark.parametrize("draw", [lambda it: it.numpy.random(), lambda it: torch.rand(1, generator=it.torch).item()])
def test_a_draw_from_the_models_own_generator_is_an_edit_that_can_be_undone_and_applied(draw):
    model = build()
    _, watch = watching(model)
    first, changes, second = draw(model), watch.changes(), draw(model)
    watch.undo(changes)
    assert draw(model) == first
    watch.apply(changes.edits)
    assert draw(model) == second


def test_assigning_an_equal_value_is_no_change():
    model = build()
    _, watch = watching(model)
    model.rate = float("0.5")
    assert watch.changes() == Changes()


def test_undo_puts_back_attributes_containers_and_contents():
    model = build()
    _, watch = watching(model)
    model.rate, model.new = 0.1, []
    model.table["b"].append(3)
    model.nan.fill_(1)
    watch.undo(watch.changes())
    assert (model.rate, hasattr(model, "new"), model.table["b"], model.nan.isnan()) == (0.5, False, [2], True)
    assert watch.changes() == Changes()
