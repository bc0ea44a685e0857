"""Models that are lazy, compiled, moved or from transformers are split on GPUs as they are on the CPU."""

from operator import methodcaller

import pytest
import torch
from torch import nn

from tests import launchers
from tests.gpus.support import normalized_mlp
from tests.integrations.test_libraries import gpt2, text
from tests.nested import map_tensors
from tests.support import Function, Twins, lopsided, loss_of

pytestmark = pytest.mark.mainly_on_all_gpus


def test_lazy_modules_start_as_the_plain_ones(gpus):
    def lazy():
        return nn.Sequential(nn.LazyConv1d(3, 2), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(2)).to(gpus[0])

    def train(model):
        torch.manual_seed(1)
        loss_of(output := model(x)).backward()
        return output, torch.rand(1, device=gpus[0])

    twins, x = Twins.built_by(lazy, gpus), lopsided(7, 2, 5).to(gpus[0])
    twins.compare(train)
    twins.step(x)


def test_a_model_may_visit_the_host_between_calls(gpus):
    twins, x = Twins(normalized_mlp().to(gpus[0]), gpus), lopsided(7, 4).to(gpus[0])
    for _ in range(2):
        twins.step(x)
        for model in twins:
            model.cpu().to(gpus[0])
    twins.step(x)


@pytest.mark.parametrize("gpus", [launchers.on_gpus([1, 0])])
@pytest.mark.slow
def test_a_compiled_model_that_picks_a_place_in_each_row(gpus):
    """The masks of transformers' models are made in this way."""

    def forward(self, x, labels):
        return self.net(x)[torch.arange(len(x), device=x.device), labels]

    twins = Twins(Function(forward, net=normalized_mlp()).to(gpus[0]), gpus)
    twins.model.compile(backend="aot_eager", fullgraph=True)
    for _ in range(2):
        twins.step(lopsided(7, 4).to(gpus[0]), torch.randint(3, (7,), device=gpus[0]))


def test_a_language_model_trains_and_generates(gpus):
    twins = Twins(gpt2(layers=2).eval().to(gpus[0]), gpus)
    prompts = map_tensors(lambda tensor: tensor.to(gpus[0]), text(7))
    del prompts["labels"]
    for _ in range(2):
        twins.step(**prompts, output_hidden_states=True)
    for options in ({}, {"num_beams": 2}, {"do_sample": True}):
        generate = methodcaller("generate", **prompts, max_new_tokens=3, pad_token_id=0, **options)
        twins.compare(lambda model, generate=generate: (torch.manual_seed(1), generate(model))[1])
