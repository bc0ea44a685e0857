"""From the inside, a replica looks like the module itself."""

import copy
import functools
import gc
import io
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import abreast
from tests.data_parallel.support import assert_like_plain, by_shares, on_cpu
from tests.support import Function, assert_same, lopsided, mlp, state_of


def test_a_replica_lists_its_own_parameters_and_state(wrap, devices):
    seen = []

    def forward(self, x):
        seen.append((x.device, dict(self.named_parameters()), self.state_dict(), self.net[0].weight))
        return self.net(x) * sum(parameter.square().sum() for parameter in self.parameters())

    module = Function(forward, net=mlp())
    module.register_buffer("count", torch.ones(()))
    module.register_buffer("scratch", torch.ones(()), persistent=False)
    assert_like_plain(wrap, module, devices, lopsided(6, 4))
    for device, parameters, state, weight in seen:
        assert list(parameters) == [name for name, _ in module.named_parameters()]
        assert list(state) == list(module.state_dict())
        assert {tensor.device for tensor in (*parameters.values(), *state.values())} == {device}
        assert parameters["net.0.weight"] is weight


class Referring(nn.Module):
    """Reaches its layer by `route(self)`, and checks that this leads to its own."""

    def __init__(self, route):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        self.reach = route(self)

    def own_layer(self):
        return self.layer

    def forward(self, x):
        reach = self.reach
        while not callable(reach):
            reach = next(iter(reach.values() if isinstance(reach, dict) else reach))
        layer = reach if isinstance(reach, nn.Module) else reach()
        assert layer is self.layer
        return layer(x)


def recursive(self):
    def find(depth=2):
        return find(depth - 1) if depth else self.layer

    return find


def cyclic(self):
    holder = [self.layer]
    holder.append(holder)
    return holder


ROUTES = {
    "bound method": lambda self: self.own_layer,
    "list": lambda self: [self.layer],
    "nested containers": lambda self: {"stages": [(frozenset({self.layer}), 1)]},
    "long list": lambda self: [self.layer] * 1000,
    "list of methods": lambda self: [self.own_layer],
    "closure": lambda self: lambda: self.layer,
    "default argument": lambda self: lambda layer=self.layer: layer,
    "partial": lambda self: functools.partial(Referring.own_layer, self),
    "weak reference": lambda self: weakref.ref(self.layer),
    "recursive closure": recursive,
    "list that holds itself": cyclic,
}


@pytest.mark.parametrize("route", ROUTES)
def test_references_to_the_models_parts_point_at_the_replica(wrap, devices, route):
    module, plain = Referring(ROUTES[route]), Referring(ROUTES[route])
    plain.load_state_dict(module.state_dict())
    assert_like_plain(wrap, module, devices, lopsided(6, 4), plain=plain)


def with_own_forward(module):
    def forward(self, x):
        return inner(x) + self[0].bias.sum()

    inner = module.forward
    module.forward = types.MethodType(forward, module)
    return module


def test_an_instances_own_forward_points_at_the_replica(wrap, devices):
    module = mlp()
    plain = with_own_forward(copy.deepcopy(module))
    assert_like_plain(wrap, with_own_forward(module), devices, lopsided(6, 4), plain=plain)
    for replica in abreast.replicate(module, devices):
        assert replica.forward.__self__ is replica


class Tapping(nn.Module):
    """Stores its layers' outputs on itself, by hooks that refer to `self`."""

    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.net[0].register_forward_hook(self.tap)
        self.net[1].register_forward_hook(lambda _, __, output: setattr(self, "second", output))

    def tap(self, layer, inputs, output):
        self.first = output

    def forward(self, x):
        return self.net(x), self.first, self.second


def test_the_models_own_hooks_write_to_the_replica(wrap, devices):
    module, plain = Tapping(), Tapping()
    plain.load_state_dict(module.state_dict())
    assert_like_plain(wrap, module, devices, lopsided(6, 4), plain=plain)


def test_other_objects_are_shared_with_the_original(wrap, devices):
    def forward(self, x):
        self.log.append(len(x))
        self.trainer.calls.append(self.trainer.model is not self)
        self.register_forward_hook(lambda *_: None)
        return x

    module = Function(forward, log=[], trainer=types.SimpleNamespace(calls=[]))
    module.trainer.model = module
    wrap(module, devices)(lopsided(6, 4))
    assert module.log == [6 // len(devices)] * len(devices)
    assert module.trainer.calls == [True] * len(devices)
    assert not module._forward_hooks


def test_parameter_list_and_dict(wrap, devices):
    def forward(self, x):
        for weight in self.weights:
            x = x @ weight
        return x + self.named["shift"] * len(self.weights)

    weights, named = nn.ParameterList([*torch.randn(2, 4, 4)]), nn.ParameterDict({"shift": torch.randn(4)})
    assert_like_plain(wrap, Function(forward, weights=weights, named=named), devices, lopsided(6, 4))


def test_tied_weights_and_a_layer_used_twice(wrap, devices):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    module = nn.Sequential(first, nn.Tanh(), second, first)
    plain = copy.deepcopy(module)
    module.to(devices[0])
    for model in (module, plain):
        model[2].weight = model[0].weight
    for replica in abreast.replicate(module, devices):
        assert replica[2].weight is replica[0].weight
        assert replica[3] is replica[0]
    assert_like_plain(wrap, module, devices, lopsided(6, 4), plain=plain)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "reparametrize",
    [
        parametrizations.weight_norm,
        parametrizations.orthogonal,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_parametrizations(wrap, devices, reparametrize):
    def build():
        torch.manual_seed(0)
        return reparametrize(nn.Linear(4, 4))

    assert_like_plain(wrap, build(), devices, lopsided(6, 4), plain=build())


def test_batch_norm_sees_each_share_and_keeps_the_first_ones_estimates(wrap, devices):
    plain, x = nn.BatchNorm1d(4), lopsided(12, 4)
    module = copy.deepcopy(plain).to(devices[0])
    assert_same(wrap(module, devices)(x).cpu(), by_shares(plain, devices, x))
    assert_same(on_cpu(state_of(module)[:3]), state_of(plain)[:3])
    assert module.num_batches_tracked == 1


class Recurrent(nn.Module):
    """Has an LSTM, which lists its weights a second time, and a buffer."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 3, batch_first=True)
        self.register_buffer("scale", torch.randn(3))

    def forward(self, x):
        state = x[None, :, 0, :3].contiguous()  # A trace would hold the device of the zeros that the LSTM makes.
        return self.rnn(x, (state, state))[0] * self.scale


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        lambda module: torch.jit.trace(module, torch.ones(2, 3, 4, device=module[1].weight.device)),
        lambda module: nn.Sequential(torch.jit.script(module[0]), module[1]),
        lambda module: nn.Sequential(module[0], torch.fx.symbolic_trace(module[1])),
    ],
    ids=["scripted", "traced", "scripted part", "graph module"],
)
def test_scripted_and_traced_modules(wrap, devices, convert):
    plain, x = nn.Sequential(Recurrent(), nn.Linear(3, 2)), lopsided(6, 3, 4)
    module = convert(copy.deepcopy(plain).to(devices[0]))
    for call in (wrap(module, devices), plain):
        call(x).sin().sum().backward()
    assert_same(on_cpu(state_of(module)[:3]), state_of(plain)[:3])

    replica, expected = abreast.replicate(module, devices)[-1], plain(x)
    with torch.no_grad():
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.zero_()
    assert_same(replica(x.to(devices[-1])).cpu(), expected)


@pytest.mark.parametrize("how", ["whole", "part", "in place", "method"])
@pytest.mark.sampled(3)
def test_compiled_modules_run_compiled_on_the_replicas_weights(wrap, devices, how):
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(None) or graph(*inputs)

    torch.compiler.reset()
    plain, x = Function(lambda self, x: self.net(x), net=Function(lambda self, x: self.a(x), a=mlp())), lopsided(6, 4)
    module = copy.deepcopy(plain).to(devices[0])
    if how == "whole":
        module = torch.compile(module, backend=backend)
    elif how == "part":
        module.net = torch.compile(module.net, backend=backend)
    elif how == "in place":
        module.compile(backend=backend)
    else:
        module.forward = torch.compile(module.forward, backend=backend)

    for call in [wrap(module, devices), plain] * 4:
        call(x).sin().sum().backward()
    assert_same([p.grad.cpu() for p in module.parameters()], [p.grad for p in plain.parameters()])
    assert len(runs) == 4 * len(devices)
    assert len(graphs) == len(set(devices))

    replica, expected = abreast.replicate(module, devices)[-1], plain(x)
    with torch.no_grad():
        next(module.parameters()).zero_()
    assert_same(replica(x.to(devices[-1])).cpu(), expected)


def test_the_wrapper_itself_can_be_compiled(devices):
    def wrap(module, devices):
        return torch.compile(abreast.DataParallel(module, devices), backend="eager")

    assert_like_plain(wrap, mlp(), devices, lopsided(6, 4))


def test_a_modules_own_way_of_being_replicated_is_used(wrap, devices):
    class Counting(nn.Linear):
        def _replicate_for_data_parallel(self):
            replica = super()._replicate_for_data_parallel()
            replica.out_features = 7
            return replica

        def forward(self, x):
            return super().forward(x), self.out_features

    assert wrap(Counting(4, 3).to(devices[0]), devices)(lopsided(6, 4))[1] == 7


def test_a_lazy_or_parallelized_module_is_refused(wrap):
    with pytest.raises(RuntimeError, match="uninitialized parameters"):
        wrap(nn.LazyLinear(3), ["cpu"] * 2)(lopsided(6, 4))
    with pytest.raises(RuntimeError, match="Remove the DataParallel wrapper"):
        wrap(nn.Sequential(abreast.parallelize(mlp(), 1)), ["cpu"] * 2)(lopsided(6, 4))


@pytest.mark.parametrize("detach", [False, True])
def test_replicas_can_be_saved(detach):
    module, file, x = mlp(), io.BytesIO(), lopsided(2, 4)
    torch.save(abreast.replicate(module, ["cpu"] * 2, detach), file)
    file.seek(0)
    assert torch.load(file, weights_only=False)[1](x).equal(module(x))


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_a_call_leaves_no_reference_cycles(wrap, devices):
    def call():
        module = nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.GRU(3, 3)).to(devices[0])
        wrap(module, devices)(lopsided(6, 4))[0].sum().backward()

    call()  # For what torch imports on first use.
    gc.collect()
    call()
    assert gc.collect() == 0


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("grad", [True, False])
def test_replicas_that_refer_to_themselves_are_freed_with_the_graph(devices, grad):
    replicas = []

    class Checkpointed(Referring):
        def forward(self, x):
            replicas.append(weakref.ref(self.layer))
            return checkpoint(super().forward, x, use_reentrant=False)

    wrapper = abreast.DataParallel(Checkpointed(ROUTES["bound method"]).to(devices[0]), devices)
    with torch.set_grad_enabled(grad):
        output = wrapper(lopsided(6, 4))
    if grad:
        output.sum().backward()
    del output
    assert [replica() for replica in replicas] == [None] * len(devices)


def test_a_replica_that_the_user_keeps_stays_whole(devices):
    kept = []
    module = with_own_forward(mlp().to(devices[0]))
    module.register_forward_hook(lambda replica, *_: kept.append(replica))
    abreast.DataParallel(module, devices)(lopsided(6, 4))
    assert [replica.forward.__self__ for replica in kept] == kept
    assert all(replica(torch.ones(1, 4, device=replica[0].bias.device)).shape == (1, 3) for replica in list(kept))
