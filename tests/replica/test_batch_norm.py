import pytest
import torch
from torch import nn

from tests.support import Function, Twins, assert_split_like_plain, lopsided


@pytest.mark.parametrize(
    "options",
    [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": None}, {"eps": 0.1, "momentum": 0.5}],
)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.BatchNorm1d, (3,)), (nn.BatchNorm1d, (3, 5)), (nn.BatchNorm2d, (3, 4, 2)), (nn.BatchNorm3d, (1, 2, 3, 2))],
)
@pytest.mark.parametrize("verify", [True, False])
def test_statistics_and_running_estimates_are_the_whole_batchs(layer, shape, options, verify, replicas):
    model = layer(shape[0], **options)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    twins = Twins(model, replicas, verify=verify)
    for rows in (7, 3, 8):
        twins.step(lopsided(rows, *shape).requires_grad_())
    for model in twins:
        model.eval()
    twins.step(lopsided(7, *shape).requires_grad_())


def test_channels_last():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)
    assert_split_like_plain(model, lopsided(7, 3, 5, 5).contiguous(memory_format=torch.channels_last))


@pytest.mark.parametrize(("mean", "rtol"), [(3.5, 1e-5), (1000, 1e-4)])
@pytest.mark.parametrize("shape", [(4096, 16), (64, 16, 50)])
def test_a_large_mean_does_not_drown_the_variance_in_float32(shape, mean, rtol):
    twins = Twins(nn.BatchNorm1d(16, momentum=1.0).float())
    x = (torch.randn(shape) + mean).float()
    twins.model(x)
    assert twins.status.split_calls == 1
    exact = x.double().var([0, *range(2, x.ndim)]).float()
    torch.testing.assert_close(twins.model.running_var, exact, rtol=rtol, atol=0)


def test_a_layer_used_twice_on_rows_that_a_share_may_lack():
    model = Function(lambda self, x, keep: (self.norm(x), self.norm(x[keep].square())), norm=nn.BatchNorm1d(3))
    twins = Twins(model)
    for keep in ([1, 0, 1, 1, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0, 0, 0]):
        twins.step(lopsided(8, 3).requires_grad_(), torch.tensor(keep).bool())


def test_very_many_channels():
    assert_split_like_plain(nn.BatchNorm1d(20_000), lopsided(8, 20_000).requires_grad_())


def test_a_deep_net_in_float32_is_as_precise_as_the_plain_one():
    torch.set_default_dtype(torch.float32)
    model = nn.Sequential(*(layer for _ in range(40) for layer in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU())))
    twins, x = Twins(model), lopsided(512, 16)
    exact = twins.plain.double()(x.double())
    plain_error = (twins.plain.float()(x) - exact).norm()
    assert (twins.model(x) - exact).norm() < 3 * plain_error
    assert twins.status.split_calls == 1


@pytest.mark.parametrize("verify", [True, False])
def test_torchs_bare_function(verify):
    model = Function(lambda self, x: torch.batch_norm(self.net(x), None, None, None, None, True, 0.1, 1e-5, False))
    model.net = nn.Linear(4, 3)
    Twins(model, verify=verify).step(lopsided(7, 4))
