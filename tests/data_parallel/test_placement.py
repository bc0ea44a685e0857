"""Every tensor of a call is on the right device, and gets there on the right stream."""

import pytest
import torch
from torch import nn

import abreast
from abreast._data_parallel import transfers
from tests import simulator
from tests.data_parallel.support import assert_like_plain
from tests.support import Function, lopsided, mlp


def test_each_replica_has_its_share_its_state_and_its_current_device(wrap, devices):
    seen = {}

    def forward(self, x):
        current = torch.empty(1, device=x.device.type)
        seen[int(x[0])] = {tensor.device for tensor in (x, current, *self.parameters(), *self.buffers())}

    wrap(Function(forward, norm=nn.BatchNorm1d(2)).to(devices[0]), devices)(torch.arange(len(devices)))
    assert seen == {rank: {device} for rank, device in enumerate(devices)}


@pytest.mark.parametrize("source", ["host", "first", "last"])
@pytest.mark.parametrize("target", [None, "host", "last"])
def test_outputs_arrive_on_output_device_and_gradients_on_their_sources(wrap, devices, source, target):
    places = {None: None, "host": torch.device("cpu"), "first": devices[0], "last": devices[-1]}
    module, x = mlp().to(devices[0]), lopsided(6, 4).to(places[source]).requires_grad_()
    output = wrap(module, devices, output_device=places[target])(x)
    assert output.device == (places[target] or devices[0])
    output.sum().backward()
    assert x.grad.device == x.device
    assert {parameter.grad.device for parameter in module.parameters()} == {devices[0]}


def test_a_reversed_device_order(wrap, devices):
    assert_like_plain(wrap, mlp(), devices[::-1], lopsided(6, 4).requires_grad_())


def test_devices_by_index_and_minus_one_for_the_host(wrap, devices):
    names = ["cpu:0" if device.index is None else device.index for device in devices]
    assert wrap(mlp().to(devices[0]), names, output_device=-1)(lopsided(6, 4)).is_cpu
    wrapper = abreast.DataParallel(mlp(), devices)
    assert wrapper.device_ids == [device if device.index is None else device.index for device in devices]
    assert (wrapper.output_device, wrapper.src_device_obj) == (wrapper.device_ids[0], devices[0])


@pytest.mark.simulated
def test_by_default_every_gpu_is_used():
    module = Function(lambda self, x: torch.full_like(x, x.device.index))
    assert abreast.DataParallel(module)(torch.ones(4)).tolist() == [0, 1, 2, 3]
    assert abreast.data_parallel(module, torch.ones(4)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("count", [1, None])
def test_a_module_on_the_wrong_device_names_the_culprit(wrap, devices, count):
    parallel = wrap(module := mlp().to(devices[0]), devices[:count])
    module[2].register_buffer("scale", torch.ones(1, device="meta" if devices[0].type == "cpu" else "cpu"))
    message = f"module must have its parameters and buffers on device {devices[0]} .* 2.scale is on (meta|cpu)"
    with pytest.raises(RuntimeError, match=message):
        parallel(lopsided(6, 4))


def test_replicas_run_on_the_callers_streams(wrap, devices):
    def current(device):
        return None if device.type == "cpu" else torch.accelerator.current_stream(device).stream_id

    seen = []
    with torch.device("cpu") if devices[-1].type == "cpu" else torch.Stream(devices[-1]):
        wrap(Function(lambda self, x: seen.append(current(x.device))), devices)(torch.ones(6))
        assert seen == list(map(current, devices))


@pytest.mark.simulated
def test_copies_from_the_host_run_on_a_side_stream_that_is_waited_for():
    """The simulator objects if a share is read without that wait, or is freed without `record_stream`."""
    with torch.Stream("sim:2") as own, simulator.counting() as counts:
        doubled = [share * 2 for share in abreast.scatter(torch.arange(4), [1, 2])]
    assert [(it.name, it.device) for it in counts.transfers] == [("host-to-device", 1), ("host-to-device", 2)]
    assert [it.stream for it in counts.kernels] == [1, own.stream_id]
    assert not {it.stream for it in counts.transfers} & {1, 2, own.stream_id}
    assert counts.host_waits == []
    own.synchronize()
    assert [share.tolist() for share in doubled] == [[0, 2], [4, 6]]


@pytest.mark.simulated
def test_copies_to_the_host_are_waited_for(wrap):
    parallel = wrap(mlp().to(0), [0, 1], output_device="cpu")
    with simulator.counting() as counts:
        parallel(lopsided(6, 4).requires_grad_()).sum().backward()
    for entries in (counts.transfers, counts.host_waits):
        assert sorted(it.device for it in entries if it.name == "device-to-host") == [0, 0, 1, 1]


@pytest.mark.simulated
def test_many_parameters_travel_as_one_in_each_direction():
    module = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20))).to(0)
    inputs = [torch.ones(1, 4, device=index) for index in range(3)]
    with simulator.counting() as counts:
        outputs = abreast.parallel_apply(abreast.replicate(module, range(3)), inputs)
        torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
    assert [(it.device, it.line) for it in counts.transfers] == [(0, "sim:1"), (0, "sim:2"), (1, "sim:0"), (2, "sim:0")]


class StrictNccl:
    """This stand-in does what `torch.cuda.nccl` does, and refuses what that refuses."""

    def __init__(self):
        self.calls = []

    def _check(self, name, tensors):
        self.calls.append(name)
        assert len({tensor.device for tensor in tensors}) == len(tensors)
        assert len({(tensor.dtype, tensor.numel()) for tensor in tensors}) == 1
        assert all(tensor.is_contiguous() and not tensor.is_complex() and not tensor.is_cpu for tensor in tensors)

    @torch.no_grad()
    def broadcast(self, inputs):
        self._check("broadcast", inputs)
        for tensor in inputs[1:]:
            tensor.copy_(inputs[0])

    @torch.no_grad()
    def reduce(self, inputs, output, root):
        self._check("reduce", inputs)
        self._check("reduce", [*inputs[:root], output, *inputs[root + 1 :]])
        assert output.device == inputs[root].device
        output.copy_(sum(tensor.cpu() for tensor in inputs))


@pytest.mark.simulated
@pytest.mark.parametrize(("indices", "used"), [([2, 0, 1], {"broadcast", "reduce"}), ([0, 1, 1], set())])
def test_nccl_gets_only_what_it_can_take(wrap, monkeypatch, indices, used):
    monkeypatch.setattr(transfers, "nccl", nccl := StrictNccl())
    monkeypatch.setattr(transfers, "_has_nccl", lambda device: device.type == "sim")
    devices = [torch.device("sim", index) for index in indices]
    module = Function(lambda self, x: self.net(x) * self.phase, net=mlp(), phase=nn.Parameter(torch.randn(3) * 1j))
    assert_like_plain(wrap, module, devices, lopsided(6, 4))
    assert set(nccl.calls) == used

    x = torch.ones(2, device=devices[0], requires_grad=True)
    abreast.comm.reduce_add(abreast.comm.broadcast(x, devices), devices[1]).sum().backward()
    assert x.grad.tolist() == [3, 3]
