from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support import Function, Twins, lopsided, loss_of, mlp


@contextmanager
def switched(set_to, on, off):
    set_to(on)
    try:
        yield
    finally:
        set_to(off)


SETTINGS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "autocast to float16": lambda: torch.autocast("cpu", torch.float16),
    "default dtype": lambda: switched(torch.set_default_dtype, torch.float32, torch.float64),
    "matmul precision": lambda: switched(torch.set_float32_matmul_precision, "medium", "highest"),
    "deterministic": lambda: switched(torch.use_deterministic_algorithms, True, False),
    "sdpa_kernel": lambda: sdpa_kernel(SDPBackend.MATH),
    "anomaly mode": lambda: switched(torch.set_anomaly_enabled, True, False),
}


def report(self, x):
    """Each row says which settings its replica ran under."""
    seen = [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and 1 + (torch.get_autocast_dtype("cpu") == torch.float16),
        torch.get_default_dtype() == torch.float32,
        torch.backends.mkldnn.matmul.fp32_precision == "bf16",
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.flash_sdp_enabled(),
        torch.is_anomaly_enabled(),
    ]
    return torch.tensor(list(map(int, seen))).expand(len(x), -1)


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_holds_in_every_replica_and_ends_with_its_block(setting):
    twins, x = Twins(Function(report)), lopsided(6, 4)
    with SETTINGS[setting]():
        inside = twins.compare(lambda model: model(x))
    assert not twins.compare(lambda model: model(x)).equal(inside)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_batch_norm_trains_its_estimates_without_gradients_and_learns_afterwards(mode):
    twins = Twins(nn.Sequential(mlp(), nn.BatchNorm1d(3)))
    with mode():
        x = lopsided(6, 4)
        assert twins.compare(lambda model: model(x)).is_inference() == (mode is torch.inference_mode)
    twins.step(lopsided(6, 4))


def test_autocast_gives_low_precision_outputs_and_full_precision_gradients(replicas):
    torch.set_default_dtype(torch.float32)
    twins = Twins(nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.Flatten(), nn.Linear(24, 3)), replicas)
    x = lopsided(32, 4, 5)

    def results(model, dtype):
        model.zero_grad()
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            output = model(x)
        assert output.dtype == dtype
        loss_of(output.float()).backward()
        return torch.cat([output.float().flatten(), *(parameter.grad.flatten() for parameter in model.parameters())])

    exact = results(twins.plain, torch.float32)
    ours, plain = (results(model, torch.bfloat16) for model in twins)
    assert 0 < (ours - exact).norm() < 2 * (plain - exact).norm()
    assert twins.status.split_calls == 1
    assert {parameter.grad.dtype for parameter in twins.model.parameters()} == {torch.float32}


def test_a_model_in_half_precision_is_split():
    twins = Twins(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)).bfloat16())
    x = lopsided(32, 4).bfloat16()
    twins.compare(lambda model: model(x), rtol=2**-6, atol=2**-6)  # Four units in the last place.
