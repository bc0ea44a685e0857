"""Gradients flow through the drop-in as they do through the plain module."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

import abreast
from abreast._data_parallel import broadcasting
from tests.data_parallel.support import assert_like_plain, by_shares, on_cpu
from tests.support import Function, assert_same, lopsided, loss_of, mlp, state_of

GRADIENTS_OFF = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def test_outputs_and_gradients_are_the_plain_models(wrap, devices):
    assert_like_plain(wrap, mlp(), devices, lopsided(7, 4).requires_grad_())


@GRADIENTS_OFF
def test_with_gradients_off_replication_involves_no_autograd_function(wrap, devices, mode, monkeypatch):
    monkeypatch.setattr(broadcasting._Broadcast, "apply", None)
    seen = []

    def forward(self, x):
        seen.extend((p.requires_grad, p.grad_fn, p._is_view(), torch.is_grad_enabled()) for p in self.parameters())
        return self.net(x)

    with mode():
        output = wrap(Function(forward, net=mlp()).to(devices[0]), devices)(lopsided(6, 4))
    assert seen == [(False, None, False, False)] * 4 * len(devices)
    assert output.is_inference() == (mode is torch.inference_mode)


def test_detached_replicas_send_no_gradient_to_the_original(devices):
    for replica in abreast.replicate(mlp().to(devices[0]), devices, detach=True):
        assert not any(parameter.requires_grad for parameter in replica.parameters())


@GRADIENTS_OFF
def test_a_replica_can_flatten_its_rnn(wrap, devices, mode):
    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.rnn(x)[0]

    module, x = Function(forward, rnn=nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True)), lopsided(6, 3, 4)
    plain = copy.deepcopy(module)
    parallel = wrap(module.to(devices[0]), devices)
    with mode():
        assert_same(on_cpu(parallel(x)), plain(x))
    assert_like_plain(wrap, module, devices, x, plain=plain)


@GRADIENTS_OFF
def test_a_replica_can_set_a_weight(wrap, devices, mode):
    def forward(self, x):
        self.layer.weight.set_(self.layer.weight * 2)
        return self.layer(x)

    module, x = Function(forward, layer=nn.Linear(4, 3, bias=False)), lopsided(6, 4)
    expected = module.layer(x).detach() * 2
    module.to(devices[0])
    with mode():
        assert_same(on_cpu(wrap(module, devices)(x)), expected)
    module.layer(x.to(devices[0])).sum().backward()
    assert module.layer.weight.grad is not None


def test_scatter_and_gather_record_a_graph_only_for_what_requires_grad(devices):
    inputs = {"learned": lopsided(6, 2).requires_grad_(), "fixed": lopsided(6, 2), "counts": torch.arange(6)}
    shares = abreast.scatter(inputs, devices)
    whole = abreast.gather(shares, "cpu")
    for tensors in (*shares, whole):
        assert [tensor.grad_fn is not None for tensor in tensors.values()] == [True, False, False]
    assert_same(whole, inputs)
    with torch.no_grad():
        assert abreast.scatter(inputs, devices)[0]["learned"].grad_fn is None
        assert abreast.gather(shares, "cpu")["learned"].grad_fn is None


def test_mixed_and_integer_inputs(wrap, devices):
    module = Function(lambda self, x, scale, counts: (self.net(x * scale), scale + counts, counts * 2), net=mlp())
    inputs = lopsided(6, 4).requires_grad_(), lopsided(6, 1), torch.arange(6)[:, None]
    assert_like_plain(wrap, module, devices, *inputs)


def test_gather_of_parts_of_which_only_one_requires_grad(devices):
    parts = [torch.ones(2, device=device, requires_grad=device is devices[-1]) for device in devices]
    abreast.gather(parts, devices[0]).sum().backward()
    assert [part.grad is not None for part in parts] == [False] * (len(devices) - 1) + [True]


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("dim", [0, -1])
def test_scatter_and_gather_pass_gradcheck(devices, check, dtype, dim):
    def scattered(x):
        return [share.sin().cpu() for share in abreast.scatter(x, devices, dim)]

    def gathered(*parts):
        return abreast.gather(list(map(torch.Tensor.to, parts, devices)), devices[-1], dim).sin().cpu()

    assert check(scattered, torch.randn(3, 3, dtype=dtype, requires_grad=True))
    assert check(gathered, [torch.randn(2, 2, dtype=dtype, requires_grad=True) for _ in devices])


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
@pytest.mark.filterwarnings("ignore:Was asked to gather")
def test_a_whole_call_passes_gradcheck(wrap, devices, check):
    def call(x, weight, scale):
        module = Function(lambda self, x, scale: ((y := (x @ self.weight * scale).sin()), y.sum()))
        module.register_buffer("weight", weight.to(devices[0]))
        return on_cpu(wrap(module, devices)(x, scale))

    assert check(call, [torch.randn(shape, requires_grad=True) for shape in ((3, 2), (2, 2), ())])


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("forwards", [1, 2])
def test_spectral_norm_with_batch_norm_trains(wrap, devices, normalize, forwards):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(normalize(nn.Linear(4, 5)), nn.BatchNorm1d(5), nn.Tanh(), normalize(nn.Linear(5, 1)))

    module, plain = build().to(devices[0]), build()
    calls = wrap(module, devices), lambda x: by_shares(plain, devices, x)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (module, plain)]
    for _ in range(3):
        batches = [lopsided(12, 4) for _ in range(forwards)]
        for call, optimizer in zip(calls, optimizers, strict=True):
            optimizer.zero_grad()
            loss_of([call(batch).cpu() for batch in batches]).backward()
            optimizer.step()
        assert_same(on_cpu(state_of(module)[:3]), state_of(plain)[:3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_holds_in_every_replica_with_its_dtype(wrap, devices, dtype):
    kind, seen = devices[0].type, []

    def forward(self, x):
        seen.append((torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)))
        return self.layer(x)

    module, x = Function(forward, layer=nn.Linear(4, 3)).float().to(devices[0]), lopsided(6, 4).float()
    with torch.autocast(kind, dtype):
        expected = copy.deepcopy(module)(x.to(devices[0]))
        output = wrap(module, devices)(x)
    assert seen == [(True, dtype)] * (1 + len(devices))
    assert_same(on_cpu(output), on_cpu(expected))
    assert output.dtype == dtype
    output.sum().backward()
    assert {parameter.grad.dtype for parameter in module.parameters()} == {torch.float32}

    seen.clear()
    wrap(module, devices)(x)
    assert [is_on for is_on, _ in seen] == [False] * len(devices)


def test_a_replicas_parameters_are_not_leaves_and_gradients_flow_to_the_original(devices):
    module = nn.Linear(1, 1, bias=False).to(devices[0])
    replicas = abreast.replicate(module, devices)
    assert [replica.weight.device for replica in replicas] == devices
    assert not any(replica.weight.is_leaf for replica in replicas)
    sum((replica.weight * (rank + 1)).sum().cpu() for rank, replica in enumerate(replicas)).backward()
    assert module.weight.grad.item() == sum(range(len(devices) + 1))
    assert module.weight.grad.device == devices[0]


def test_zero_grad_on_a_replica_warns_that_it_has_no_effect(wrap, devices):
    module = Function(lambda self, x: self.zero_grad() or self.net(x), net=mlp()).to(devices[0])
    module.net(lopsided(6, 4).to(devices[0])).sum().backward()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wrap(module, devices)(lopsided(6, 4))
    assert ["zero_grad() from a module" in str(warning.message) for warning in caught] == [True] * len(devices)
    assert "has no effect" in str(caught[0].message)
    assert all(parameter.grad is not None for parameter in module.parameters())


@pytest.mark.parametrize("frozen", [False, True])
def test_editing_a_parameter_between_forward_and_backward_raises(wrap, devices, frozen):
    module = mlp().to(devices[0])
    module[2].weight.requires_grad_(not frozen)
    output = wrap(module, devices)(lopsided(6, 4))
    with torch.no_grad():
        module[2].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_an_unused_parameter_keeps_no_gradient_and_its_hook_is_not_called(wrap, devices):
    def forward(self, x):
        return self.used(x) + (self.rare(x) if x[0, 0] else 0)

    module = Function(forward, used=nn.Linear(1, 2), rare=nn.Linear(1, 2), unused=nn.Linear(1, 2)).to(devices[0])
    seen = {}
    for name, parameter in module.named_parameters():
        parameter.register_hook(lambda gradient, name=name: seen.setdefault(name, []).append(gradient.tolist()))
    wrap(module, devices)(torch.tensor([[0.0]] * (len(devices) - 1) + [[3.0]])).sum().backward()
    assert module.unused.weight.grad is None
    assert seen == {
        "used.weight": [[[3], [3]]],
        "used.bias": [[len(devices)] * 2],
        "rare.weight": [[[3], [3]]],
        "rare.bias": [[1, 1]],
    }


def test_a_loss_on_one_output_leaves_the_others_head_without_a_gradient(wrap, devices):
    module = Function(lambda self, x: (self.a(x), self.b(x)), a=mlp(), b=mlp()).to(devices[0])
    wrap(module, devices)(lopsided(6, 4))[0].sum().backward()
    assert [parameter.grad is None for parameter in module.parameters()] == [False] * 4 + [True] * 4


def test_frozen_parameters(wrap, devices):
    module = mlp()
    module[0].requires_grad_(False)
    assert_like_plain(wrap, module, devices, lopsided(6, 4))
    assert_like_plain(wrap, mlp().requires_grad_(False), devices, lopsided(6, 4))


def test_sparse_gradients_stay_sparse(wrap, devices):
    module = nn.Sequential(nn.Embedding(9, 4, sparse=True), mlp())
    assert_like_plain(wrap, module, devices, torch.tensor([1, 2, 2, 7, 1, 0]))
    assert module[0].weight.grad.is_sparse


def test_a_gradient_that_is_sparse_in_one_replica_and_dense_in_another(wrap, devices):
    def forward(self, words):
        return torch.stack([self.table.weight[word] if word else self.table(word) for word in words])

    module = Function(forward, table=nn.Embedding(5, 2, sparse=True))
    assert_like_plain(wrap, module, devices, torch.tensor([0, 0, 0, 1, 2, 3]))


def test_a_sparse_buffer(wrap, devices):
    module = Function(lambda self, x: (self.links @ self.net(x).T).T, net=mlp())
    module.register_buffer("links", torch.eye(3).to_sparse())
    assert_like_plain(wrap, module, devices, lopsided(6, 4))


def test_complex_parameters_inputs_and_buffers(wrap, devices):
    module = Function(lambda self, x: self.layer(x * self.phase), layer=nn.Linear(4, 3, dtype=torch.complex128))
    module.register_buffer("phase", torch.randn(4, dtype=torch.complex128))
    x = torch.randn(6, 4, dtype=torch.complex128, requires_grad=True)
    assert_like_plain(wrap, module, devices, x)


def test_a_buffer_that_requires_grad(wrap, devices):
    scale, x = torch.ones(4, device=devices[0], requires_grad=True), lopsided(6, 4)
    module = Function(lambda self, x: x * self.scale)
    module.register_buffer("scale", scale)
    wrap(module, devices)(x).sum().backward()
    assert_same(scale.grad.cpu(), x.sum(0))


def test_channels_last_is_kept_in_weights_outputs_and_gradients(wrap, devices):
    def forward(self, x):
        assert all(t.is_contiguous(memory_format=torch.channels_last) for t in (x, self.conv.weight))
        return self.conv(x)

    module = Function(forward, conv=nn.Conv2d(3, 4, 2)).to(memory_format=torch.channels_last)
    x = lopsided(6, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    assert_like_plain(wrap, module, devices, x)
    for tensor in (wrap(module, devices)(x), module.conv.weight.grad):
        assert tensor.is_contiguous(memory_format=torch.channels_last)


def test_a_gradient_penalty_on_inputs_and_on_weights(wrap, devices):
    plain, x = mlp(), lopsided(6, 4).requires_grad_()
    module = copy.deepcopy(plain).to(devices[0])
    for call, model in ((wrap(module, devices), module), (plain, plain)):
        slopes = torch.autograd.grad(loss_of(call(x).cpu()), [x, model[0].weight], create_graph=True)
        loss_of(on_cpu(slopes)).backward()
    assert_same(on_cpu(state_of(module)[:3]), state_of(plain)[:3])


def test_a_replica_may_edit_its_input_in_place(wrap, devices):
    module = Function(lambda self, x: self.net(x.clone().relu_() if x.is_leaf else x.relu_()), net=mlp())
    assert_like_plain(wrap, module, devices, lopsided(6, 4).requires_grad_())


def test_an_edit_of_a_weight_in_forward_counts_once(wrap, devices):
    def forward(self, x):
        with torch.no_grad():
            self.layer.weight.add_(0.25)
        return self.layer(x)

    assert_like_plain(wrap, Function(forward, layer=nn.Linear(4, 3)), devices, lopsided(6, 4).requires_grad_())


@pytest.mark.parametrize("default", [torch.float32, torch.float64])
def test_either_default_dtype(wrap, devices, default):
    torch.set_default_dtype(default)
    module = Function(lambda self, x: self.net(x) + torch.ones(3, device=x.device), net=mlp())
    assert_like_plain(wrap, module, devices, lopsided(6, 4))
