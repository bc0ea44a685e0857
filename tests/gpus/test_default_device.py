"""With a GPU as the default device, a model's new tensors are on each replica's own, and abreast's do not move."""

import pytest
import torch
import torch.nn.functional as F

import abreast
from abreast._torch.devices import GPU
from tests.gpus.support import normalized_mlp
from tests.support import Function, Twins, lopsided

pytestmark = pytest.mark.mainly_on_all_gpus


@pytest.fixture(params=["by index", "the current one"])
def default_device(request, gpus):
    with torch.accelerator.device_index(gpus[0]):
        torch.set_default_device(torch.device(GPU, gpus[0]) if request.param == "by index" else GPU)
        yield
        torch.set_default_device(None)


def making_tensors(self, x, labels):
    y = self.net(x) * torch.arange(3) + torch.ones(len(x), 1)
    self.seen += 1
    return y, F.cross_entropy(y, labels, torch.tensor([0.5, 1, 2]))


@pytest.mark.usefixtures("default_device")
@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.sampled(1)
def test_a_script_that_never_names_a_device_trains(gpus, verify):
    twins = Twins(Function(making_tensors, net=normalized_mlp(), seen=torch.zeros(())), gpus, verify=verify)
    for rows in (7, 7, 7, 3):
        scores, _ = twins.step(lopsided(rows, 4).requires_grad_(), torch.randint(3, (rows,)))
    assert scores.device == torch.device(GPU, gpus[0])


@pytest.mark.slow
@pytest.mark.own_workers
@pytest.mark.usefixtures("default_device")
def test_workers_start_under_it(gpus):
    model = abreast.parallelize(normalized_mlp(), gpus)
    model(lopsided(7, 4)).sum().backward()
    assert abreast.status(model).split_calls == 1
    abreast.release(model)
