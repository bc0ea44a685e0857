"""`parallelize` on GPUs, and as much of its code for them as a CPU can run."""

import os
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import abreast
from abreast._batch.arguments import ARGS, Arguments, Batch
from abreast._batch.tree import Key, map_tensors
from abreast._replica.arguments import OwnArguments
from abreast._replica.untracked import WholeBatchLayers
from abreast._torch.devices import resolve
from abreast._torch.private import PACK_PADDED
from abreast._torch.storage import DeviceContents, HostContents, as_bytes, contents_of
from abreast._transport.distributed.transport import DistributedTransport
from abreast._workers.local_launcher import LocalLauncher, swapped_gpus
from tests.support import IGNORE, Function, Twins, lopsided, mlp
from tests.zoo import ZOO


def needing(gpus, devices):
    lacking = pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPU(s)")
    return pytest.param(devices, marks=[pytest.mark.gpu, lacking], id=str(devices))


ON_GPUS = pytest.mark.parametrize("gpus", [needing(1, [0, 0]), needing(1, [0, 0, 0]), needing(2, [1, 0])])


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


@ON_GPUS
@pytest.mark.parametrize(
    "name", ["residual_net", "segmentation_with_ignored_pixels", "critic_with_a_gradient_penalty", "mixture_of_experts"]
)
def test_the_zoo(gpus, name):
    build, batch, loss = ZOO[name]
    twins = Twins.built_by(lambda: build().to(gpus[0]), gpus)
    for rows in (7, 2, 8):
        arguments = map_tensors(lambda tensor: tensor.to(gpus[0]), batch(rows))
        twins.compare(
            lambda model, arguments=arguments: loss(model, *map_tensors(torch.clone, arguments))[1].backward()
        )


@ON_GPUS
def test_a_flattened_rnn_with_lengths_on_the_cpu_and_a_loss_inside(gpus):
    def forward(self, x, lengths, labels):
        self.rnn.flatten_parameters()
        state = self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))[1][0]
        return F.cross_entropy(state[-1], labels), lengths * 2

    twins = Twins.built_by(lambda: Function(forward, rnn=nn.LSTM(4, 3, 2)).to(gpus[0]), gpus)
    labels = torch.tensor([IGNORE] * 3 + [0, 1, 2, 1], device=gpus[0])
    for _ in range(2):
        twins.step(lopsided(6, 7, 4).to(gpus[0]), torch.tensor([6, 2, 3, 5, 1, 1, 4]), labels)


@ON_GPUS
def test_grad_scaler_with_a_skipped_step(gpus):
    twins, x = Twins(net().to(gpus[0], torch.float32), gpus), lopsided(16, 4).to(gpus[0], torch.float32)

    def train(model):
        scaler, optimizer = torch.GradScaler(init_scale=2.0**30), torch.optim.SGD(model.parameters(), 0.01)
        for scale in (2.0**30, 4.0):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update(4.0 if scale > 4 else None)
        return loss

    twins.compare(train, rtol=1e-2, atol=1e-2)


@ON_GPUS
def test_running_out_of_memory_keeps_the_workers(gpus):
    def forward(self, x):
        greedy = abreast.rowwise(lambda own: own + (own.new_empty(1 << 40).sum() if own.isinf().any() else 0))
        return self.net(greedy(x))

    twins, x = Twins(Function(forward, net=net()).to(gpus[0]), gpus), lopsided(6, 4).to(gpus[0])
    twins.step(x)
    pids = twins.status.worker_pids
    with pytest.raises(torch.OutOfMemoryError, match=f"replica {len(gpus) - 1}"):
        twins.model(torch.cat([x[:5], x[5:] * torch.inf]))
    twins.step(x)
    assert twins.status.worker_pids == pids


@ON_GPUS
def test_dropout_differs_between_replicas_and_calls_and_repeats_with_the_seed(gpus):
    model = abreast.parallelize(nn.Sequential(nn.PReLU(), nn.Dropout()).to(gpus[0]), gpus)
    x = torch.ones(len(gpus), 99, device=gpus[0])
    runs = [(torch.manual_seed(1), torch.cat([model(x), model(x)]))[1] for _ in range(2)]
    assert runs[0].equal(runs[1])
    assert len(runs[0].unique(dim=0)) == 2 * len(gpus)


@ON_GPUS
def test_a_slow_side_stream_is_waited_for(gpus):
    twins = Twins(mlp().to(gpus[0]), gpus)
    with torch.cuda.stream(torch.cuda.Stream(gpus[0])):
        torch.cuda.synchronize(gpus[0])
        for _ in range(3):
            x = lopsided(6, 4).to(gpus[0])
            torch.cuda._sleep(100_000_000)
            twins.step(x * 2)


@pytest.mark.parametrize("gpus", [needing(2, [0, 1])])
def test_over_nccl_a_worker_stays_on_its_gpu_and_a_step_makes_torch_wait_for_none(gpus):
    def forward(self, x):
        used = sum(torch.cuda.memory_reserved(index) > 0 for index in range(torch.cuda.device_count()))
        return self.net(x), [(str(torch.cuda.get_device_properties(x.device).uuid), used)] * len(x)

    model, x = abreast.parallelize(Function(forward, net=mlp()).cuda(), gpus, verify=False), lopsided(6, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    try:
        for mode in ("default", "default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            output, places = model(x)
            output.sum().backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert places[-1] == (str(torch.cuda.get_device_properties(1).uuid), 1)


# Without a GPU


@pytest.mark.parametrize("weight", [None, torch.ones(3, device="meta")])
def test_a_mean_loss_reads_no_number_but_in_its_one_exchange(weight):
    """A tensor on the meta device has no numbers, so whatever would wait for a GPU raises."""
    scores, labels = torch.ones(5, 3, device="meta", requires_grad=True), torch.ones(5, device="meta").long()
    exchanges = []
    with WholeBatchLayers(SimpleNamespace(all_reduce=lambda _, own: exchanges.append(own) or own)):
        F.cross_entropy(scores, labels, None if weight is None else weight.to(scores)).backward()
    assert (len(exchanges), scores.grad.shape) == (1, (5, 3))


@pytest.mark.simulated
def test_what_torch_wants_on_the_host_returns_there_after_the_link_has_put_a_whole_share_on_a_gpu():
    x, lengths = lopsided(3, 4, 2), torch.tensor([1, 3, 2, 2])
    pack = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    layout = (((ARGS, Key(0)), 0),)
    share = (
        Batch.along(layout, Arguments((pack,), {"memory": [pack._replace(data=x[0])]}, {}))
        .scatter_untracked((2, 2))
        .shares[1]
    )
    own = OwnArguments(share._replace(leaves=map_tensors(lambda tensor: tensor.to("sim:0"), share.leaves)))
    for it in (own.args[0], *own.kwargs["memory"]):
        assert (it.data.device.type, it.batch_sizes.device.type) == ("sim", "cpu")

    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return [tensor.device.type for tensor in args[:2]] if func is PACK_PADDED else func(*args)

    x, lengths = x.to("sim:0"), lengths.to("sim:0")
    with Recording(), WholeBatchLayers(None):
        assert PACK_PADDED(x, lengths, False) == ["sim", "cpu"]


@given(st.lists(st.tuples(st.binary(max_size=9), st.booleans()), min_size=1, max_size=5))
def test_buffers_are_watched_on_a_gpu_as_on_the_host(buffers):
    for kind in (HostContents, DeviceContents):
        storages = {
            2 * at: torch.tensor([*it], dtype=torch.uint8).untyped_storage() for at, (it, _) in enumerate(buffers)
        }
        saved = kind(storages)
        for storage, (_, is_edited) in zip(storages.values(), buffers, strict=True):
            as_bytes(storage)[-1:] += is_edited
        edits = {
            2 * at: contents_of(storages[2 * at]) for at, (it, is_edited) in enumerate(buffers) if it and is_edited
        }
        assert saved.changed() == edits
        saved.restore(edits)
        assert [*map(contents_of, storages.values())] == [contents for contents, _ in buffers]
        saved.write(edits)
        assert ({index: contents_of(storages[index]) for index in edits}, saved.changed()) == (edits, {})


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        (None, [2, 0, 1, 3]),
        (2, [2, 0]),
        ([0, "cuda:2", 2], [2, 0, 2]),
        (5, "finds 4 GPUs"),
        ([2, 4], "a GPU index, but torch finds 4"),
        ([0, 1], "model is on cuda:2"),
        ([2, "cpu"], "mixes the CPU with GPUs"),
    ],
)
def test_the_models_gpu_comes_first_and_only_distinct_ones_get_nccl(monkeypatch, devices, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            resolve(devices, torch.device("cuda:2"))
        return
    launcher = LocalLauncher.of(resolve(devices, torch.device("cuda:2")))
    assert [device.index for device in launcher.devices] == expected
    assert launcher.transport is DistributedTransport
    assert (launcher.fast_backend is not None) == (len(set(expected)) == len(expected))


def pretend_to_have(monkeypatch, name, listed, counted=3, hip=None):
    """Three GPUs, which CUDA found before the variable was set to `listed`."""
    found = [SimpleNamespace(name=name, uuid=uuid) for uuid in "abc"]
    module = SimpleNamespace(
        init=lambda: None,
        device_count=lambda: counted,
        default_generators=found,
        get_device_properties=found.__getitem__,
    )
    monkeypatch.setattr("abreast._workers.local_launcher.gpus", module)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", listed)


@pytest.mark.parametrize(("listed", "counted"), [("4,5,7", 3), ("4", 3), ("7,5,4", 3), ("0,1,2,3", 4), ("", 3)])
def test_a_worker_sees_its_gpu_under_the_callers_number_whatever_the_variable_says_by_now(monkeypatch, listed, counted):
    pretend_to_have(monkeypatch, "NVIDIA H100", listed, counted)
    assert swapped_gpus(models=0, own=2) == "GPU-c,GPU-b,GPU-a"


@pytest.mark.parametrize(
    ("name", "hip", "listed", "expected"),
    [
        ("NVIDIA A100 MIG 1g.5gb", None, "MIG-x,MIG-y,MIG-z", "MIG-z,MIG-y,MIG-x"),
        ("AMD Instinct MI300X", "7.0", "4,5,7", "7,5,4"),
        ("AMD Instinct MI300X", "7.0", "", "2,1,0"),
    ],
)
def test_mig_instances_and_amd_gpus_keep_the_variables_names(monkeypatch, name, hip, listed, expected):
    pretend_to_have(monkeypatch, name, listed, hip=hip)
    assert swapped_gpus(models=0, own=2) == expected


def test_a_gpu_that_can_no_longer_be_named_gives_an_error_with_the_way_out(monkeypatch):
    pretend_to_have(monkeypatch, "AMD Instinct MI300X", "4", hip="7.0")
    with pytest.raises(RuntimeError, match=r"GPU 2 cannot be named.*before torch first uses a GPU"):
        swapped_gpus(models=0, own=2)
