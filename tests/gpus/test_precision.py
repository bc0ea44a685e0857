"""Mixed and half precision are split on GPUs, and the settings that govern precision hold in every replica."""

import pytest
import torch
from torch import nn
from torch.backends import cuda, cudnn

import abreast
from abreast._torch.devices import GPU
from abreast._torch.settings import Settings
from benchmarks.gpu_report.checks import Attention
from tests.gpus.kernels import half_only_softsign
from tests.gpus.support import assert_as_precise_as_plain, normalized_mlp
from tests.support import Function, Twins, lopsided
from tests.torch_layer.test_settings import FOR_GPUS, attribute

pytestmark = pytest.mark.mainly_on_all_gpus


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_comes_and_goes(gpus, dtype, verify):
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.Flatten(), nn.LayerNorm(24), nn.Linear(24, 3))
    twins, x = (
        Twins(model.to(gpus[0], torch.float32), gpus, verify=verify),
        lopsided(33, 4, 5).to(gpus[0], torch.float32),
    )
    for _ in range(2):
        assert_as_precise_as_plain(twins, x, lambda: torch.autocast(GPU, dtype))
    for model in twins:
        model.zero_grad()
        model[1].reset_running_stats()
    assert twins.compare(lambda model: model(x)).dtype == torch.float32


def test_autocast_keeps_its_dtypes_where_rows_meet(gpus):
    def forward(self, x, labels):
        y = self.layer(x)
        return (
            y.mean(0),
            y.sum(0),
            y.softmax(0),
            y.T @ y,
            y.norm(),
            y[0] * y[-1],
            nn.functional.cross_entropy(y, labels),
        )

    twins = Twins(Function(forward, layer=nn.Linear(4, 3)).to(gpus[0], torch.float32), gpus)
    x, labels = lopsided(7, 4).to(gpus[0], torch.float32), torch.randint(3, (7,), device=gpus[0])
    with torch.autocast(GPU, torch.float16):
        twins.compare(lambda model: model(x, labels), rtol=2**-8, atol=2**-8)  # Four units in the last place.


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_with_a_skipped_step(gpus, fused):
    twins = Twins(normalized_mlp().to(gpus[0], torch.float32), gpus)
    x = lopsided(16, 4).to(gpus[0], torch.float32)

    def train(model):
        scaler = torch.GradScaler(GPU, init_scale=2.0**30, backoff_factor=2.0**-28)
        optimizer, moved = torch.optim.SGD(model.parameters(), 0.1, fused=fused), []
        for _ in range(3):
            optimizer.zero_grad()
            before = model[0].weight.clone()
            with torch.autocast(GPU, torch.float16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            moved.append(not model[0].weight.equal(before))
        assert (moved, scaler.get_scale()) == ([False, True, True], 4)
        return loss

    twins.compare(train, rtol=2**-8, atol=2**-8)


LARGE = 1 << 15

USES = {
    "on a share": lambda y: half_only_softsign(y),
    "promised to be rowwise": lambda y: abreast.rowwise(half_only_softsign)(y),
    "on one row": lambda y: half_only_softsign(y[-1]) + y,
    "on one large row": lambda y: half_only_softsign(y[-1].repeat(LARGE))[:3] + y,
    "on rows that shares lack": lambda y: abreast.rowwise(half_only_softsign)(y[-2:]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.filterwarnings("ignore:.* is not divided")  # The kernel has no sharding rule.
def test_a_kernel_that_exists_only_on_a_gpu_and_in_half_precision(gpus, use):
    model = Function(lambda self, x: USES[use](self.layer(x)), layer=nn.Linear(4, 3)).to(gpus[0], torch.float16)
    twins, x = Twins(model, gpus), lopsided(7, 4).to(gpus[0], torch.float16)
    for other in (x.float(), x.cpu(), x.to("meta")):
        with pytest.raises(RuntimeError):
            half_only_softsign(other)

    def train(model):
        model.zero_grad()
        (output := model(x)).sum().backward()
        return output

    for _ in range(2):
        twins.compare(train, rtol=2**-8, atol=2**-8)


SETTINGS = FOR_GPUS | {
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    "TF32 by its new name": attribute(cuda.matmul, "fp32_precision", "tf32"),
    "no TF32 in cuDNN": attribute(cudnn, "allow_tf32", False),
    "no TF32 in convolutions": attribute(cudnn.conv, "fp32_precision", "ieee"),
    "deterministic cuDNN": attribute(cudnn, "deterministic", True),
    "no efficient attention": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp, False),
}


def setting_of_each_row(self, x, name):
    return x, [repr(SETTINGS[name][0]())] * len(x)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_reaches_every_replica_and_is_taken_back(gpus, name):
    model = Function(setting_of_each_row, weight=nn.Parameter(torch.ones(1))).to(gpus[0])
    twins, x = Twins(model, gpus, verify=False), lopsided(7, 4).to(gpus[0])
    _, set_to, value = SETTINGS[name]
    usual = Settings.capture(GPU, GPU)
    _, before = twins.compare(lambda model: model(x, name))
    try:
        set_to(value)
        assert twins.compare(lambda model: model(x, name))[1] == [repr(value)] * 7 != before
    finally:
        usual.adopt_process_wide()
    assert twins.compare(lambda model: model(x, name))[1] == before


@pytest.mark.parametrize("head", [8, 5])
def test_attention_whose_result_has_gaps_stays_split(gpus, head):
    twins = Twins(Attention(2 * head, 6 * head).to(gpus[0], torch.float16), gpus)
    for _ in range(2):
        assert_as_precise_as_plain(twins, lopsided(9, 4, 2 * head).to(gpus[0], torch.float16))
        assert abreast._engine.Engine.of(twins.model).last_report.gathered == {}
