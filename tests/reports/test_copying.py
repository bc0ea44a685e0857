"""The copy on which `check` and `profile` work computes by itself, and shares only what cannot be copied."""

import functools
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import abreast
from abreast._errors import CannotSplit
from abreast._reports.copying import private_copy
from tests.support import Function, assert_same, lopsided, mlp


def scaled(x, by=2):
    return x * by


def compiled_in_place():
    (model := mlp()).compile(backend="eager")
    return model


def with_old_weight_norm():
    return nn.utils.weight_norm(nn.Linear(4, 3))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "build",
    [
        mlp,
        lambda: nn.Sequential(nn.GRU(4, 3), Function(lambda _, pair: pair[0])),
        lambda: parametrizations.spectral_norm(nn.Linear(4, 3)).eval(),
        with_old_weight_norm,
        lambda: torch.fx.symbolic_trace(mlp()),
        lambda: nn.Sequential(torch.jit.script(mlp())),
        lambda: torch.compile(mlp(), backend="eager"),
        compiled_in_place,
        lambda: Function(lambda self, x: self.relu(self.net(x)), net=mlp(), relu=torch.ops.aten.relu.default),
    ],
    ids=["mlp", "rnn", "parametrized", "non-leaf", "fx", "scripted", "compiled", "compiled in place", "operator"],
)
def test_a_copy_computes_the_same_with_its_own_weights(build):
    model, x = build(), lopsided(6, 4)
    twin = private_copy(model)
    (output := twin(x)).sum().backward()
    assert_same(output, model(x))
    assert {weight.grad is None for weight in model.parameters()} == {True}
    assert {weight.grad is None for weight in twin.parameters()} == {False}


def test_tensors_keep_their_ties_views_and_attributes_also_under_inference_mode():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LazyBatchNorm1d())
    model[1].weight, model.row = model[0].weight, model[0].weight.detach()[1]
    model[0].bias.owner = model[0]
    with torch.inference_mode():
        twin = private_copy(model)
    twin.row.zero_()
    assert twin[1].weight is twin[0].weight
    assert (twin[0].weight[1].any(), model[0].weight[1].all(), twin[0].bias.owner) == (False, True, twin[0])
    assert twin(lopsided(6, 4)).requires_grad
    assert nn.parameter.is_lazy(model[2].running_mean)


def test_whatever_refers_to_the_model_refers_to_the_copy():
    class Hook:
        def __init__(self):
            self.model, self.lock = model, threading.Lock()

        def __call__(self):
            return self.model

    def recursive(depth=2):
        return recursive(depth - 1) if depth else model

    model = mlp()
    proxy, holder = weakref.proxy(model), types.SimpleNamespace(model=model)
    model.ways = [
        *(lambda: model, lambda it=model: it, recursive, Hook(), model.train, weakref.ref(model)),
        *(functools.partial(lambda it: it, model), lambda: proxy.train(), lambda: holder.model),
    ]
    twin = private_copy(model)
    assert [way() for way in twin.ways] == [twin] * len(model.ways)


def test_closures_share_their_variables_with_each_other_and_not_with_the_originals():
    def count(*_):
        nonlocal calls
        calls += 1

    model, calls = mlp(), 0
    model.register_forward_hook(count)
    model.calls = lambda: calls
    (twin := private_copy(model))(lopsided(2, 4))
    assert (twin.calls(), model.calls()) == (1, 0)


def test_what_cannot_be_copied_is_shared_and_so_are_definitions(tmp_path):
    class Local(nn.Linear):
        pass

    model = Local(4, 3)
    with (tmp_path / "log").open("w") as log:
        trainer = types.SimpleNamespace(model=model, logger=types.SimpleNamespace(file=log))
        model.things = [threading.Lock(), log, trainer, (it for it in "ab"), object(), Local, scaled, torch.relu, torch]
        model.config = types.SimpleNamespace(sizes=[1])
        twin = private_copy(model)
    assert type(twin) is Local
    assert twin.things is not model.things
    assert list(map(id, twin.things)) == list(map(id, model.things))
    assert twin.config == model.config
    assert twin.config.sizes is not model.config.sizes


def test_a_trainer_that_getstate_leaves_out_is_shared():
    class Trained(nn.Linear):
        def __getstate__(self):
            return super().__getstate__() | {"trainer": None, "cache": None}

    model = Trained(4, 3)
    model.trainer, model.cache = types.SimpleNamespace(epoch=3), {"seen": 1}
    twin = private_copy(model)
    assert twin.trainer is model.trainer
    assert twin.cache == model.cache
    assert twin.cache is not model.cache


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_parallelized_models_copy_is_plain(is_wrapped):
    model, x = abreast.parallelize(mlp(), 2), lopsided(6, 4)
    if is_wrapped:
        forward = model.forward
        model.forward = lambda x: forward(x) + 1
    twin = private_copy(model)
    (output := twin(x)).sum().backward()
    assert (type(vars(twin)), "forward" in vars(twin)) == (dict, is_wrapped)
    assert (abreast.status(model).split_calls, abreast.status(model).whole_calls, model[0].weight.grad) == (0, 0, None)
    assert_same(output, model(x))


def test_a_part_that_cannot_be_rebuilt_is_reported():
    class Broken:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(CannotSplit, match="no number"):
        private_copy(Function(None, part=Broken()))
