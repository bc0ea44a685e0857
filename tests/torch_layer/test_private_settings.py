"""One test for each private name of torch's that tells a setting."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from abreast._torch.modes import default_device, is_transformed, volatile_settings
from abreast._torch.settings import attention_order, set_attention_order
from tests.torch_layer.support import switched


def test_default_device():
    with torch.device("cuda"), torch.overrides.BaseTorchFunctionMode():
        assert default_device() == torch.device("cuda")
    assert default_device() is None


def test_attention_order():
    before = attention_order()
    with sdpa_kernel([SDPBackend.MATH], set_priority=True):
        assert attention_order()[0] == int(SDPBackend.MATH)
    set_attention_order(before)
    assert attention_order() == before


def test_the_choice_of_an_attention_kernel_can_be_asked_for():
    query = torch.ones(1, 1, 1, 8)
    with sdpa_kernel(SDPBackend.MATH):
        assert torch._fused_sdp_choice(query, query, query) == int(SDPBackend.MATH)


VOLATILE = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "default dtype": lambda: switched(torch.set_default_dtype, torch.float32, torch.float64),
    "deterministic": lambda: switched(torch.use_deterministic_algorithms, True, False),
    "matmul precision": lambda: switched(torch.set_float32_matmul_precision, "medium", "highest"),
    "saved-tensor hooks": torch.autograd.graph.save_on_cpu,
    "dispatch mode": TorchDispatchMode,
    "forward-mode AD": torch.autograd.forward_ad.dual_level,
}


@pytest.mark.parametrize("setting", VOLATILE)
def test_volatile_settings(setting):
    with VOLATILE[setting]():
        inside = volatile_settings("cpu")
    assert inside != volatile_settings("cpu")


def test_is_transformed():
    seen = []
    torch.vmap(lambda row: seen.append(is_transformed()) or row)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        seen.append(is_transformed())
    assert [*seen, is_transformed()] == [True, True, False]
