"""Each replica computes on its own GPU, in order with the user's stream. `devices=None` uses the GPUs that pay off."""

import pytest
import torch
from torch import nn

import abreast
from abreast._choice import costs
from abreast._engine import Engine
from abreast._torch import devices
from benchmarks import reference_models
from tests import launchers
from tests.gpus.support import normalized_mlp
from tests.support import Function, Twins, lopsided, mlp


@pytest.mark.sampled(1)
def test_a_replica_stays_on_its_gpu_which_goes_by_the_models_index(gpus):
    def forward(self, x):
        used = [index for index in range(devices.gpus.device_count()) if devices.gpus.memory_reserved(index)]
        return self.net(x), [(x.device.index, str(devices.gpus.get_device_properties(x.device).uuid), used)] * len(x)

    model = abreast.parallelize(Function(forward, net=mlp()).to(gpus[0]), gpus, verify=False)
    for _ in range(2):
        output, places = model(lopsided(len(gpus), 4).to(gpus[0]))
        output.sum().backward()
    names = [str(devices.gpus.get_device_properties(index).uuid) for index in gpus]
    assert [place[:2] for place in places] == [(gpus[0], name) for name in names]
    assert [place[2] for place in places[1:]] == [[gpus[0]]] * (len(gpus) - 1)


@pytest.mark.mainly_on_all_gpus
def test_a_slow_side_stream_is_waited_for(gpus):
    twins = Twins(normalized_mlp().to(gpus[0]), gpus)
    for stream in (torch.Stream(gpus[0]), torch.Stream(gpus[0]), torch.accelerator.current_stream(gpus[0])):
        stream.wait_stream(torch.accelerator.current_stream(gpus[0]))
        with torch.accelerator.device_index(gpus[0]), stream:
            for _ in range(3):
                x = lopsided(6, 4).to(gpus[0])
                devices.gpus._sleep(100_000_000)
                twins.step(x * 2)
        torch.accelerator.current_stream(gpus[0]).wait_stream(stream)


def test_running_out_of_memory_keeps_the_workers(gpus):
    def forward(self, x):
        greedy = abreast.rowwise(lambda own: own + (own.new_empty(1 << 40).sum() if own.isinf().any() else 0))
        return self.net(greedy(x))

    twins, x = Twins(Function(forward, net=normalized_mlp()).to(gpus[0]), gpus), lopsided(6, 4).to(gpus[0])
    twins.step(x)
    pids = twins.status.worker_pids
    with pytest.raises(torch.OutOfMemoryError, match=f"replica {len(gpus) - 1}"):
        twins.model(torch.cat([x[:5], x[5:] * torch.inf]))
    twins.step(x)
    assert twins.status.worker_pids == pids


@pytest.mark.not_simulated
@pytest.mark.parametrize("gpus", [launchers.on_gpus([0, 1])])
def test_over_nccl_a_step_makes_no_wait_that_torch_warns_of(gpus):
    model, x = abreast.parallelize(mlp().to(0), gpus, verify=False), lopsided(6, 4).to(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    try:
        for mode in ("default", "default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            model(x).sum().backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert abreast.status(model).split_calls == 3


@pytest.mark.parametrize("gpus", [launchers.on_gpus([0, 1])])
def test_by_default_a_small_call_is_plain_and_a_large_one_gets_every_gpu(gpus, monkeypatch):
    monkeypatch.setattr(costs, "GPU_SPEED", 1e-4)
    count, twins = devices.gpus.device_count(), Twins(normalized_mlp().to(gpus[0]), None)
    twins.step(lopsided(4, 4).to(gpus[0]), split=False)
    assert (twins.status.worker_pids, len(twins.status.devices)) == ((), count)
    assert "all GPUs would reach" in twins.status.last_reason
    for rows in (500 * count, 500 * count, 4, 500 * count + 1):
        twins.step(lopsided(rows, 4).to(gpus[0]), split=rows > 4)
    assert len(twins.status.last_shares) == count


@pytest.mark.simulated
@pytest.mark.parametrize(("name", "few", "many"), [("bert", 2, 256), ("resnet", 8, 512)])
def test_by_default_the_choice_is_one_gpu_or_all_whatever_the_padded_length(name, few, many):
    def choice(rows, length):
        shape, dtype = ((rows, length), torch.long) if name == "bert" else ((rows, 3, 224, 224), torch.float32)
        return Engine.of(model).choice_for((torch.empty(shape, dtype=dtype, device="meta"),), {}).replicas

    torch.set_default_dtype(torch.float32)
    with torch.device("meta"):
        model = reference_models.bert_base(words=9) if name == "bert" else reference_models.resnet50()
    abreast.parallelize(model.to_empty(device=0))
    assert [{choice(rows, length) for length in (8, 100, 512)} for rows in (few, many)] == [{1}, {4}]


def with_a_branch_on_a_side_stream(self, x):
    y, main, side = self.wide(x), torch.accelerator.current_stream(x.device), torch.Stream(x.device)
    side.wait_stream(main)
    with side:
        aside = self.left(y[:, :4].detach())
    y.record_stream(side)
    ahead = self.right(y)
    main.wait_stream(side)
    aside.record_stream(main)
    return aside + ahead


@pytest.mark.parametrize("gpus", [launchers.on_gpus([1, 0])])
@pytest.mark.slow
def test_a_bucket_may_hold_gradients_from_two_streams(gpus):
    sizes = {"wide": (1500, 1500), "left": (4, 3), "right": (1500, 3)}
    model = Function(with_a_branch_on_a_side_stream, **{name: nn.Linear(*it) for name, it in sizes.items()})
    twins, x = Twins(model.to(gpus[0]), gpus), lopsided(7, 1500).to(gpus[0])

    def train(model):
        devices.gpus.synchronize(gpus[0])
        model.zero_grad()
        model(x).sum().backward()

    for _ in range(3):
        twins.compare(train)
    devices.gpus.synchronize(gpus[0])


@pytest.mark.parametrize("gpus", [launchers.on_gpus([0, 0]), launchers.on_gpus([1, 0])])
def test_two_streams_may_read_one_argument(gpus):
    def forward(self, x):
        main, side = torch.accelerator.current_stream(x.device), torch.Stream(x.device)
        side.wait_stream(main)
        with side:
            aside = self.left(x)
        ahead = self.right(x)
        main.wait_stream(side)
        aside.record_stream(main)
        return aside + ahead

    twins, x = Twins(Function(forward, left=mlp(), right=mlp()).to(gpus[0]), gpus), lopsided(7, 4).to(gpus[0])
    with torch.no_grad():
        for _ in range(2):
            twins.compare(lambda model: model(x))


@pytest.mark.parametrize("gpus", [launchers.on_gpus([0])])
def test_a_model_that_is_moved_away_from_its_devices_says_so(gpus):
    twins, home = Twins(mlp(), 2), torch.device(devices.GPU, gpus[0])
    for model in twins:
        model.to(home)
    twins.step_whole(f"self.0.weight is on {home}, but the model was on cpu", lopsided(7, 4).to(home))
