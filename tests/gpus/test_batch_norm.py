"""On GPUs, BatchNorm has the whole batch's statistics from other kernels than on the CPU."""

import pytest
import torch
from torch import nn

from tests.gpus.support import assert_as_precise_as_plain
from tests.support import Function, Twins, lopsided, loss_of

pytestmark = pytest.mark.mainly_on_all_gpus

OPTIONS = [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": None}, {"eps": 0.1, "momentum": 0.5}]
HALVES = [torch.float16, torch.bfloat16]


def randomized(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


def penalty(output, x):
    (slope,) = torch.autograd.grad(loss_of(output.double()), x, create_graph=True)
    return slope.double().square().sum()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.BatchNorm1d, (3,)),
        (nn.BatchNorm2d, (3, 4, 2)),
        pytest.param(nn.BatchNorm3d, (1, 2, 3, 2), marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.sampled(6)
def test_statistics_and_running_estimates_are_the_whole_batchs(gpus, layer, shape, options, verify):
    twins = Twins(randomized(layer(shape[0], **options)).to(gpus[0]), gpus, verify=verify)
    for rows, trains in ((7, True), (7, True), (3, True), (7, False)):
        for model in twins:
            model.train(trains)
        twins.step(lopsided(rows, *shape).to(gpus[0]).requires_grad_())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("is_layer_wide", [False, True])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision(gpus, dtype, is_layer_wide, layout):
    layer = randomized(nn.BatchNorm2d(16, momentum=None)).to(gpus[0], torch.float32 if is_layer_wide else dtype)
    twins = Twins(layer, gpus)
    for rows, trains in ((11, True), (3, True), (11, False)):
        for model in twins:
            model.train(trains)
        assert_as_precise_as_plain(twins, lopsided(rows, 16, 5, 3).to(gpus[0], dtype, memory_format=layout))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_share_has_more_values_than_half_precision_can_count(gpus, dtype):
    twins = Twins(nn.BatchNorm1d(2, affine=False).to(gpus[0], dtype), gpus)
    assert_as_precise_as_plain(twins, lopsided(len(gpus) + 1, 2, 70_001).to(gpus[0], dtype))


@pytest.mark.parametrize("verify", [True, False])
def test_channels_last_is_kept(gpus, verify):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).to(gpus[0], memory_format=torch.channels_last)
    twins, x = Twins(model, gpus, verify=verify), lopsided(7, 3, 5, 5).to(gpus[0], memory_format=torch.channels_last)
    for _ in range(2):
        assert twins.step(x).is_contiguous(memory_format=torch.channels_last)
    assert model[0].weight.grad.stride() == twins.plain[0].weight.grad.stride()


def test_an_input_that_is_not_dense(gpus):
    model = Function(lambda self, x: self.norm(x.mT[..., ::2]).mT, norm=randomized(nn.BatchNorm1d(3)))
    Twins(model.to(gpus[0]), gpus).step(lopsided(7, 4, 3).to(gpus[0]).requires_grad_())


def test_any_share_may_lack_rows(gpus):
    model = Function(lambda self, x, keep: self.norm(x[keep].square()), norm=randomized(nn.BatchNorm1d(3)))
    twins = Twins(model.to(gpus[0]), gpus)
    for keep in ([1, 0, 1, 1, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1, 1, 1]):
        twins.step(lopsided(8, 3).to(gpus[0]).requires_grad_(), torch.tensor(keep, device=gpus[0]).bool())


@pytest.mark.parametrize("verify", [True, False])
def test_a_single_value_in_all_gives_the_plain_models_error(gpus, verify):
    model = Function(lambda self, x, keep: self.norm(x[keep]), norm=nn.BatchNorm1d(3))
    twins, x = Twins(model.to(gpus[0]), gpus, verify=verify), lopsided(8, 3).to(gpus[0])
    for model in twins:
        with pytest.raises(ValueError, match="more than 1 value per channel"):
            model(x, torch.arange(8, device=gpus[0]) == 5)
    assert twins.model.norm.running_var.tolist() == [1, 1, 1]


@pytest.mark.parametrize("verify", [True, False])
def test_create_graph(gpus, verify):
    twins = Twins(nn.Sequential(nn.Linear(4, 3), randomized(nn.BatchNorm1d(3))).to(gpus[0]), gpus, verify=verify)

    def train(model, x):
        penalty(model(x), x).backward()
        return x.grad

    for rows in (7, 7, 3):
        x = lopsided(rows, 4).to(gpus[0])
        twins.compare(lambda model, x=x: train(model, x.clone().requires_grad_()))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_create_graph_in_half_precision(gpus, dtype):
    twins = Twins(randomized(nn.BatchNorm1d(16)).to(gpus[0], dtype), gpus)
    assert_as_precise_as_plain(twins, lopsided(11, 16, 5).to(gpus[0], dtype), loss=penalty)
