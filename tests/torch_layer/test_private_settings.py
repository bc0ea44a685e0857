"""One test for each private name of torch's that tells a setting."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from abreast._torch import private_settings


def test_default_device():
    with torch.device("cuda"), torch.overrides.BaseTorchFunctionMode():
        assert private_settings.default_device() == torch.device("cuda")
    assert private_settings.default_device() is None


def test_attention_order():
    before = private_settings.attention_order()
    with sdpa_kernel([SDPBackend.MATH], set_priority=True):
        assert private_settings.attention_order()[0] == int(SDPBackend.MATH)
    private_settings.set_attention_order(before)
    assert private_settings.attention_order() == before


def test_the_choice_of_an_attention_kernel_can_be_asked_for():
    query = torch.ones(1, 1, 1, 8)
    with sdpa_kernel(SDPBackend.MATH):
        assert torch._fused_sdp_choice(query, query, query) == int(SDPBackend.MATH)


@pytest.mark.parametrize("reentrant", [True, False])
def test_may_be_checkpointed(reentrant):
    seen = []

    def layer(x):
        seen.append(private_settings.may_be_checkpointed())
        return x.sin()

    x = torch.ones(1, requires_grad=True)
    checkpoint(layer, x, use_reentrant=reentrant).backward()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            layer(x)
    assert seen == [True, True, False, False, False]
