"""Large outputs stay on the replicas' GPUs, so the model's GPU does not fill up."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast._transport.distributed.transport import DistributedTransport
from tests.gpus.support import counting_everywhere
from tests.support import Function, Twins, lopsided

WORDS = 4096


def language_model():
    return nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, WORDS)).to(0)


def train(model, tokens):
    model.zero_grad()
    logits = model(tokens)
    (loss := F.cross_entropy(logits.view(-1, WORDS), tokens.view(-1))).backward()
    return loss


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(DistributedTransport, "staying_bytes", 1 << 20)


@pytest.mark.parametrize("gpus", [pytest.param([0, 1, 2], marks=pytest.mark.simulated)])
def test_the_models_gpu_holds_no_more_activations_than_another(gpus):
    twins, tokens = Twins(language_model(), gpus), torch.randint(8, (12, 64)).to(0)
    twins.compare(lambda model: train(model, tokens))
    plains = sum(2 * it.nbytes for it in twins.plain.parameters())
    with counting_everywhere(twins) as counts:
        train(twins.model, tokens)
    own, *others = (it.peak_bytes - held for it, held in zip(counts, (plains, 0, 0), strict=True))
    assert tokens.numel() * WORDS * 8 / 3 < own <= 1.2 * min(others)


@pytest.mark.simulated
def test_with_devices_none_the_replicas_follow_a_model_that_a_trainer_moves(monkeypatch):
    monkeypatch.setattr("abreast._choice.costs.LEAST_GPU_GAIN", 0)
    twins, tokens = Twins(language_model().cpu(), None), torch.randint(8, (12, 4)).to(0)
    for model in twins:
        model.to(0)
    twins.compare(lambda model: train(model, tokens))
    assert twins.status.devices[0] == tokens.device


@pytest.mark.mainly_on_all_gpus
def test_a_large_head_outside_the_model_gets_a_warning(gpus):
    def step():
        (model(lopsided(6, 4).to(gpus[0])) @ model.head.weight.T).sum().backward()

    model = Function(lambda self, x: self.body(x), body=nn.Linear(4, 4), head=nn.Linear(4, 64))
    abreast.parallelize(model.to(gpus[0]), gpus)
    with pytest.warns(abreast.NotSplitWarning, match="head.weight keeps being used"):
        [step() for _ in range(3)]
