"""A replica keeps its weights where libraries that know torch's replicas look for them."""

import copy
import importlib
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import abreast
from tests.data_parallel.support import assert_like_plain
from tests.support import Function, assert_same, lopsided, mlp

TWO = ["cpu"] * 2


def in_the_dict(module):
    return {name: value for name, value in vars(module).items() if torch.is_tensor(value)}


def test_the_layout_is_that_of_torchs_replica(monkeypatch):
    torchs = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(torchs, "_get_device_index", lambda index, _: index)
    monkeypatch.setattr(
        torchs, "_broadcast_coalesced_reshape", lambda tensors, *_, **__: [[tensor.clone() for tensor in tensors]] * 2
    )
    module = nn.Sequential(mlp(), nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.GRU(3, 3))
    module.append(nn.ParameterList([module[1].weight, nn.Parameter(torch.ones(1), requires_grad=False)]))
    for ours, theirs in zip(abreast.replicate(module, TWO), torchs.replicate(module, [0, 1]), strict=True):
        for found, expected in zip(ours.modules(), theirs.modules(), strict=True):
            assert found._is_replica is expected._is_replica
            assert {*vars(found)} >= {*vars(expected)}
            assert type(found._former_parameters) is type(expected._former_parameters)
            assert list(found._former_parameters) == list(expected._former_parameters) == list(in_the_dict(found))
            for name, weight in found.named_parameters(recurse=False):
                assert weight is vars(found)[name] is found._former_parameters[name]
                assert weight.equal(vars(expected)[name])


class Adjoint(torch.autograd.Function):
    """This function gives gradients only to the weights that it is handed, like an ODE solver's adjoint."""

    @staticmethod
    def forward(ctx, field, x, *weights):
        ctx.field, ctx.x, ctx.weights = field, x, weights
        return field(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            return None, None, *torch.autograd.grad(ctx.field(ctx.x), ctx.weights, gradient)


FINDERS = {
    "dict": lambda module: in_the_dict(module).values(),
    "former parameters": lambda module: module._former_parameters.values(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("finder", FINDERS)
@pytest.mark.parametrize("scripted", [False, True])
def test_weights_train_under_an_adjoint(wrap, devices, finder, scripted):
    def forward(self, x):
        if not getattr(self.field, "_is_replica", False):
            return self.field(x)
        return Adjoint.apply(self.field, x, *(it for part in self.field.modules() for it in FINDERS[finder](part)))

    plain = Function(forward, field=mlp())
    module = copy.deepcopy(plain)
    if scripted:
        module.field = torch.jit.script(module.field)
    assert_like_plain(wrap, module, devices, lopsided(6, 4).detach(), plain=plain)


def by_functional_call(layer, x):
    return torch.func.functional_call(layer, {"weight": 2 * layer.weight}, x) + layer(x)


def by_the_table(layer, x):
    before = dict(layer._parameters)
    layer._parameters.update(weight=2 * layer._parameters.pop("weight"))
    layer.bias = None
    output = layer(x)
    layer._parameters.clear()
    assert not hasattr(layer, "weight")
    layer._parameters.update(before)
    return output + layer(x)


def by_a_clone(layer, x):
    clone = object.__new__(type(layer))
    clone.__dict__ = layer.__dict__.copy()
    clone._parameters = clone._parameters.copy()
    clone._parameters["weight"] = 2 * layer.weight
    return clone(x) + layer(x)


def by_a_clone_that_is_filled(layer, x):
    vars(clone := object.__new__(type(layer))).update(vars(layer))
    clone._parameters = {name: 2 * weight for name, weight in layer.named_parameters()}
    return clone(x) + layer(x)


def by_a_shallow_copy(layer, x):
    clone = copy.copy(layer)
    clone._parameters = {name: 2 * weight for name, weight in layer.named_parameters()}
    return clone(x) + layer(x)


def by_a_replica_of_the_replica(layer, x):
    return by_functional_call(abreast.replicate(layer, [x.device] * 2)[1], x) + layer(x)


@pytest.mark.parametrize(
    "swap",
    [
        by_functional_call,
        by_the_table,
        by_a_clone,
        by_a_clone_that_is_filled,
        by_a_shallow_copy,
        by_a_replica_of_the_replica,
    ],
)
def test_a_weight_that_forward_swaps_is_the_one_that_is_used(wrap, devices, swap):
    module = Function(lambda self, x: swap(self.layer, x), layer=nn.Linear(4, 3))
    assert_like_plain(wrap, module, devices, lopsided(6, 4))


@pytest.mark.sampled(1)
def test_a_compiled_forward_may_list_and_swap_its_weights(wrap, devices):
    def forward(self, x):
        return by_functional_call(self.layer, x) * sum(weight.sum() for weight in self.parameters())

    torch.compiler.reset()
    plain, x = Function(forward, layer=nn.Linear(4, 3)), lopsided(6, 4)
    module = torch.compile(copy.deepcopy(plain).to(devices[0]), backend="eager", fullgraph=True)
    assert_same(wrap(module, devices)(x).cpu(), plain(x))


def test_a_weight_that_is_replaced_or_removed_is_so_everywhere():
    replica = abreast.replicate(nn.Linear(4, 3), TWO, detach=True)[1]
    replica.weight = weight = nn.Parameter(torch.ones(3, 4))
    del replica.bias
    assert in_the_dict(replica) == replica._former_parameters == {"weight": weight}
    prune.identity(replica, "weight")
    assert replica._former_parameters == {"weight_orig": weight}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda replica: pickle.loads(pickle.dumps(replica))])
def test_a_copy_of_a_replica_is_an_ordinary_module(duplicate):
    layer, x = nn.Linear(4, 3), lopsided(2, 4)
    twin = duplicate(abreast.replicate(layer, TWO, detach=True)[1])
    assert type(vars(twin)) is type(twin._parameters) is dict
    assert not hasattr(twin, "_is_replica")
    assert by_functional_call(twin, x).equal(by_functional_call(layer, x))
