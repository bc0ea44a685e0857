"""Architectures from transformers are split exactly, and their work is really divided."""

import pytest
import torch
from torch import nn

import abreast
from abreast._engine import Engine
from tests.sharding.architectures import ARCHITECTURES, build
from tests.support import Function, Twins, lopsided, mlp

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

IN_FLOAT32 = ("XLNet", "Mamba", "Mixtral", "Qwen2Moe", "Switch")
"""Parts of these compute in float32 whatever their dtype, or have no kernel for float64."""
WITHOUT_GATHERS = ["BertForMaskedLM", "GPT2LMHeadModel", "LlamaForCausalLM", "ResNetForImageClassification"]


@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.sampled(10)
def test_the_loss_and_gradients_are_the_plain_ones_and_nine_tenths_are_divided(name, backend):
    torch.set_default_dtype(torch.float32 if name.startswith(IN_FLOAT32) else torch.float64)
    model, batch = build(name)
    twins = Twins(model)
    if backend is not None:
        torch.compiler.reset()
        twins.model.compile(backend=backend)
    if backend is not None and name.startswith("Llava"):  # Compiled, its unused last vision layer gets zero gradients.
        twins.plain.compile(backend=backend)

    def train(model, arguments):
        torch.manual_seed(1)
        model(**arguments).loss.backward()

    twins.compare(lambda model, arguments=batch(7): train(model, arguments))  # noqa: B008
    # When it is compiled, Mamba scans with `vmap`, which is given whole tensors.
    assert twins.status.last_split_fraction >= (0.8 if backend and name.startswith("Mamba") else 0.9)


@pytest.mark.parametrize("name", WITHOUT_GATHERS)
def test_a_training_step_gathers_no_activation(name):
    model, batch = build(name)
    abreast.parallelize(model.train(), 2)
    for _ in range(2):
        model(**batch(8)).loss.backward()
    assert Engine.of(model).last_report.gathered == {}


def counted_by_the_profiler(call):
    with torch.profiler.profile(with_flops=True) as profiler:
        call()
    return sum(event.flops for event in profiler.key_averages())


def partly_repeated():
    def forward(self, x):
        return self.net(x @ (self.square @ self.square))

    return Function(forward, square=nn.Parameter(torch.randn(4, 4)), net=mlp()), lambda rows: {"x": lopsided(rows, 4)}


@pytest.mark.parametrize("name", [*WITHOUT_GATHERS, "CLIPModel", "a model that repeats a part"])
@pytest.mark.sampled(2)
@pytest.mark.only_on("shared", "gloo")
def test_the_fraction_is_what_torchs_profiler_sees_replica_0_being_spared(name):
    """With two replicas, replica 0 does half of the work that is divided, and all of the rest."""
    model, batch = build(name) if name in ARCHITECTURES else partly_repeated()
    twins, arguments = Twins(model), batch(4)
    twins.model(**arguments)
    share, whole = (counted_by_the_profiler(lambda model=model: model(**arguments)) for model in twins)
    assert twins.status.last_split_fraction == pytest.approx(2 * (1 - share / whole), abs=0.02)


@pytest.mark.parametrize(
    "name", [it for it in ARCHITECTURES if it.startswith(("T5", "Bart", "Whisper", "Mamba", "Detr"))]
)
@pytest.mark.sampled(1)
def test_a_profiler_that_records_shapes_changes_nothing(name):
    model, batch = build(name)
    engine, arguments, reports = Engine.of(abreast.parallelize(model, 2)), batch(6), []
    for records_shapes in (False, False, True):
        with torch.profiler.profile(record_shapes=records_shapes):
            model(**arguments).loss.backward()
        reports.append(engine.last_report)
    assert reports[1] == reports[2]
