"""The simulated devices compute what the CPU does, and have CUDA's storage, generators, autocast and kernels."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests import simulator
from tests.support import assert_same, lopsided, loss_of

pytestmark = pytest.mark.simulated


def test_devices_refuse_to_mix_except_with_a_number_on_the_host():
    x = torch.ones(2, device="sim:0")
    for other in ("sim:1", "cpu"):
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(2, device=other)
    assert (x + torch.tensor(2.0)).tolist() == [3, 3]


def test_a_module_keeps_its_parameters_when_it_moves():
    layer = nn.Linear(2, 2)
    weight, values = layer.weight, layer.weight.tolist()
    for device in ("sim:1", "sim:2", "cpu"):
        assert layer.to(device).weight is weight
        assert (weight.device, (weight * 1).tolist()) == (torch.device(device), values)


def test_a_sparse_tensor_moves_adds_and_multiplies():
    dense = torch.tensor([[0.0, 1], [2, 0]], device="sim:1")
    sparse = dense.to_sparse().to("sim:2")
    assert ((sparse + sparse).coalesce() @ dense.to("sim:2")).tolist() == [[4, 0], [0, 4]]


def test_storage_is_real_and_starts_poisoned():
    flat = torch.empty(8, device="sim:1")
    part = torch.empty(0, device="sim:1").set_(flat.untyped_storage()[16:32]).fill_(1)
    assert (part.data_ptr(), part._version) == (flat.data_ptr() + 16, 2)
    assert flat.resize_(99).nan_to_num(7).tolist() == [7, 7, 1, 1] + [7] * 95


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.MaxPool2d(2)), (2, 5, 5)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0), (3, 4)),
        (lambda: nn.LSTM(4, 3, 2), (3, 4)),
        (lambda: nn.GRU(4, 3, 2), (3, 4)),
    ],
)
def test_training_gives_the_cpus_numbers(build, shape):
    def train(model, x):
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-3, fused=True)
        loss_of(model(x)).backward()
        optimizer.step()
        return [it.detach().cpu() for it in (*model.state_dict().values(), *(it.grad for it in model.parameters()))]

    model, x = build(), lopsided(5, *shape)
    assert_same(train(copy.deepcopy(model).to("sim:2"), x.to("sim:2")), train(model, x))


def test_the_kernels_of_sync_batch_norm_give_the_whole_batchs_numbers():
    norm, x, dy = nn.BatchNorm1d(3), lopsided(7, 3, 2).requires_grad_(), lopsided(7, 3, 2)
    weight, bias, running_mean, running_var = (it.to("sim") for it in [*norm.state_dict().values()][:4])
    (y := norm(x)).backward(dy)
    own, dy, counts = x.detach().to("sim"), dy.to("sim"), torch.tensor([4.0, 10.0], device="sim")
    means, inverses = map(
        torch.stack, zip(*(torch.batch_norm_stats(it, 1e-5) for it in own.split([2, 5])), strict=True)
    )

    def gather(counts, *running):
        return torch.batch_norm_gather_stats_with_counts(own, means, inverses, *running, 0.1, 1e-5, counts)

    stats = gather(counts, running_mean, running_var)
    *sums, dweight, dbias = torch.batch_norm_backward_reduce(dy, own, *stats, weight, True, True, True)
    dx = torch.batch_norm_backward_elemt(dy, own, *stats, weight, *sums, counts.int())
    found = [torch.batch_norm_elemt(own, weight, bias, *stats, 1e-5), dx, dweight, dbias, running_var]
    assert_same([it.cpu() for it in found], [y.detach(), x.grad, norm.weight.grad, norm.bias.grad, norm.running_var])
    assert gather(counts - 4, None, None)[0].isnan().all()
    with pytest.raises(RuntimeError, match="counts to have type"):
        gather(counts.float(), None, None)
    with pytest.raises(NotImplementedError, match="CPU"):
        torch.batch_norm_stats(x, 1e-5)


def test_a_generator_is_a_seed_and_an_offset_and_only_swapping_its_state_is_no_reseed():
    def draw():
        return torch.dropout(torch.ones(99, device="sim:1"), 0.5, True).tolist()

    generator, on_host = torch.sim.default_generators[1], torch.get_rng_state()
    other, own = generator.clone_state(), generator.graphsafe_get_state()
    with simulator.counting() as counts:
        first = draw()
        assert (draw() != first, generator.get_offset()) == (True, 8)
        generator.graphsafe_set_state(other)
        assert draw() == first
        generator.graphsafe_set_state(own)
        assert (generator.get_offset(), other.get_offset()) == (8, 4)
        generator.set_offset(0)
        assert draw() == first
    assert [it.name for it in counts.reseeds] == ["set_offset"]
    assert torch.get_rng_state().equal(on_host)


def test_autocast_and_the_grad_scaler():
    layer, scaler = nn.Linear(4, 3).to("sim", torch.float32), torch.GradScaler("sim", init_scale=2.0**40)
    with torch.autocast("sim", torch.float16), torch.device("sim"):
        y = layer(torch.ones(2, 4, dtype=torch.float32))
        assert [it.dtype for it in (y, y.softmax(1), y.exp())] == [torch.float16, torch.float32, torch.float32]
        scaler.scale(y.sum()).backward()
    scaler.step(torch.optim.SGD(layer.parameters(), 0.1))
    scaler.update()
    assert (scaler.get_scale(), layer.weight.isfinite().all().item()) == (2.0**39, True)


def test_memory_is_counted_and_one_allocation_can_be_made_to_fail():
    before = torch.sim.memory_allocated(3)
    with simulator.counting() as counts, simulator.fail_allocation(2) as failure:
        x = torch.ones(1024, device="sim:3")
        assert not failure.has_struck
        with pytest.raises(torch.OutOfMemoryError):
            x + 1
        assert (failure.has_struck, (x + 1).shape) == (True, x.shape)
    assert (len(counts.on(3).allocations), counts.peak_bytes) == (2, before + 2 * x.nbytes)
    assert torch.sim.memory_allocated(3) == before + x.nbytes


def test_a_child_process_is_simulated_too_and_sees_the_devices_that_it_is_given():
    third = torch.sim.get_device_properties(2).uuid
    source = "import torch; print(torch.sim.device_count(), torch.sim.get_device_properties(1).uuid)"
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": f"3,GPU-{third}"}
    assert subprocess.check_output([sys.executable, "-c", source], env=variables, text=True) == f"2 {third}\n"
