"""The estimate of a call's work is near what torch counts, and gives the benchmark's workloads their known choices."""

import psutil
import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from abreast._choice import chooser, costs
from abreast._options import Method, Options
from benchmarks import reference_models, workloads
from tests.support import Function

pytestmark = pytest.mark.only_on("shared")


def replicas(model, cores, *args, method="forward", **kwargs):
    methods = {method: Method(model, method, Options())}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(psutil, "cpu_count", lambda logical=True: cores)
        patch.setattr(torch, "get_num_threads", lambda: cores)
        made = chooser.Chooser([torch.device("cpu")] * cores, methods, chooser.Inside())
        return made.verdict(model, method, args, kwargs).choice.replicas


def work_of(model, *args, **kwargs):
    found, estimate = [], chooser.estimate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chooser, "estimate", lambda *given: found.append(estimate(*given)) or found[-1])
        replicas(model, 2, *args, **kwargs)
    return found[0]


def gpt2():
    config = transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def decoder():
    return nn.Sequential(nn.ConvTranspose2d(3, 8, 4, 2, 1), nn.Upsample(scale_factor=2), nn.Conv2d(8, 8, 3, 1, 1, 1, 2))


@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (lambda: workloads.mlp(8, 32, 3), lambda: torch.randn(6, 5, 8)),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(121, 7)), lambda: torch.randn(6, 11, 11)),
        (lambda: nn.Sequential(nn.LazyLinear(7), nn.LazyLinear(3)), lambda: torch.randn(6, 5)),
        (lambda: reference_models.resnet50(4, 10), lambda: torch.randn(2, 3, 64, 64)),
        (decoder, lambda: torch.randn(2, 3, 8, 8)),
        (workloads.TextClassifier, lambda: torch.randint(99, (2, 64))),
        (workloads.GruLoop, lambda: torch.randn(4, 9, 64)),
        (workloads.Transformer, lambda: torch.randint(99, (2, 64))),
        (gpt2, lambda: torch.randint(99, (4, 16))),
        (
            lambda: Function(lambda self, images: self.net(torch.stack(images)), net=nn.Conv2d(3, 4, 3, 2, 1)),
            lambda: [torch.randn(3, 8, 8) for _ in range(6)],
        ),
    ],
    ids=["mlp", "flat", "lazy", "resnet", "decoder", "text", "cell", "transformer", "gpt2", "a list"],
)
def test_the_operations_are_within_a_tenth_of_torchs_count(build, batch, monkeypatch):
    for name, seconds in {"PRODUCT_OPERATION": 4 / torch.float64.itemsize, "ELEMENT": 0, "DROPOUT_ELEMENT": 0}.items():
        monkeypatch.setattr(costs, name, seconds)
    model, x = build(), batch()
    operations = sum(kernel.on_rows * count for kernel, count in work_of(model, x).kernels.items())
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(x)
    assert operations == pytest.approx(counter.get_total_flops(), rel=0.1)


@pytest.mark.parametrize(
    ("name", "training", "inference"),
    [
        ("policy-256", (1, 1), (1, 1)),
        ("small-cnn", (1, 1), (1, 1)),
        ("mlp", (1, 4), (1, 4)),
        ("resnet20", (1, 8), (1, 8)),
        ("lstm", (2, 16), (1, 8)),
        ("transformer", (2, 16), (1, 8)),
        ("gru-loop", (1, 16), (1, 16)),
    ],
)
def test_the_workloads_choices_on_2_and_16_cores(name, training, inference):
    torch.set_default_dtype(torch.float32)
    model, (x, _) = workloads.WORKLOADS[name].model(), workloads.WORKLOADS[name].batch()
    assert (replicas(model, 2, x), replicas(model, 16, x)) == training
    with torch.no_grad():
        assert (replicas(model.eval(), 2, x), replicas(model, 16, x)) == inference


def test_batch_norm_meets_in_each_pass_that_takes_the_batchs_statistics():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(6, 4)
    assert work_of(model, x).meetings == 2
    assert work_of(model.requires_grad_(False), x).meetings == 1
    assert work_of(model.eval(), x).meetings == 0


def test_generate_makes_a_pass_for_each_new_token_and_none_backward():
    model, tokens = gpt2().eval(), torch.randint(99, (4, 6))
    calls = sum(work_of(model, tokens).kernels.values())
    for options, passes in [({"max_new_tokens": 5}, 5), ({"max_length": 9}, 3), ({}, 20)]:
        work = work_of(model, tokens, method="generate", **options)
        assert (sum(work.kernels.values()), work.gradient_bytes) == (passes * calls, 0)
        assert not any(kernel.has_backward for kernel in work.kernels)


def test_dropout_that_is_defined_after_a_wide_head_is_no_reason_to_split():
    torch.set_default_dtype(torch.float32)
    model = Function(None, head=nn.Linear(64, 8000), dropout=nn.Dropout())
    assert replicas(model, 2, torch.zeros(64, 16, 64)) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_odd_layers_get_a_choice():
    class Bare(nn.Conv2d):
        def __init__(self):
            nn.Module.__init__(self)

    model = Function(None, bare=Bare(), scripted=torch.jit.script(nn.Linear(4, 4)), pool=nn.AdaptiveAvgPool2d(1))
    model.bare.parent = model
    model.register_module("missing", None)
    assert [replicas(model, 2, x) for x in (torch.zeros(6), torch.zeros(6, 0), list("abcdef"), 3)] == [1] * 4
