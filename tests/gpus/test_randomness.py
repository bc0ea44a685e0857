"""On GPUs, draws come from the generator of the model's device, and only dropout's from each replica's own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._torch import devices
from tests.gpus.support import counting_everywhere
from tests.replica.test_rng import DRAWS, MORE_DRAWS, seed_all
from tests.support import Function, Twins, assert_same, lopsided, loss_of, mlp

pytestmark = pytest.mark.mainly_on_all_gpus

EXACT = {name: draw for name, draw in (DRAWS | MORE_DRAWS).items() if name != "noise from numpy"}
MASKING = {
    "dropout": nn.Dropout,
    "rowwise dropout": lambda: abreast.rowwise(nn.Dropout()),
    "attention": lambda: Function(lambda self, x: F.scaled_dot_product_attention(x, x, x.cumsum(1), dropout_p=0.5)),
    "an LSTM": lambda: Function(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(8, 8, 2, batch_first=True, dropout=0.5)),
}


def masking(name, gpus, **options):
    """Return twins whose model draws masks, and a batch of equal rows, one for each replica."""
    model = nn.Sequential(nn.PReLU(), MASKING[name]()).to(gpus[0])
    return Twins(model, gpus, **options), torch.ones(len(gpus), 8, 8, device=gpus[0])


@pytest.mark.parametrize("draw", EXACT)
def test_draws_are_the_plain_models_and_the_generators_end_as_they_would(gpus, draw):
    twins = Twins(Function(lambda self, x: EXACT[draw](self.net(x)), net=mlp()).to(gpus[0]), gpus)
    x = lopsided(7, 4).to(gpus[0])

    def train(model):
        seed_all(1)
        outputs = [model(x) for _ in range(2)]
        for output in outputs:
            loss_of(output).backward()
        return outputs, torch.rand(3), torch.rand(3, device=gpus[0])

    twins.compare(train)


def test_a_generator_of_the_models_own_on_the_gpu(gpus):
    def build():
        own = torch.Generator(torch.device(devices.GPU, gpus[0])).manual_seed(1)
        return Function(lambda self, x: self.net(torch.normal(x, 1, generator=self.own)), net=mlp(), own=own)

    twins = Twins.built_by(lambda: build().to(gpus[0]), gpus)
    for rows in (7, 2, 7):
        twins.step(lopsided(rows, 4).to(gpus[0]))
        assert_same(*(model.own.get_state() for model in twins))


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("name", MASKING)
def test_masks_differ_between_replicas_and_calls_and_repeat_with_the_seed(gpus, name, verify):
    twins, x = masking(name, gpus, verify=verify)
    runs = [(torch.manual_seed(seed), torch.cat([twins.model(x), twins.model(x)]))[1] for seed in (1, 1, 2)]
    assert runs[0].equal(runs[1])
    assert len(torch.cat(runs).unique(dim=0)) == 4 * len(gpus)
    assert (twins.status.split_calls, twins.status.whole_calls) == (6, 0)


def test_restoring_the_generators_resumes_a_run(gpus):
    twins, x = masking("dropout", gpus)
    twins.model(x)
    with torch.random.fork_rng([gpus[0]], device_type=devices.GPU):
        expected = [twins.model(x) for _ in range(2)]
    assert_same([twins.model(x) for _ in range(2)], expected)
    assert twins.status.split_calls == 5


@pytest.mark.simulated
@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("name", MASKING)
def test_every_replica_draws_masks_and_the_users_generator_is_never_reseeded(gpus, name, verify):
    twins, x = masking(name, gpus, verify=verify)
    for _ in range(2):
        twins.model(x).sum().backward()
    with counting_everywhere(twins) as counts:
        for _ in range(2):
            twins.model(x).sum().backward()
            torch.rand(3, device=gpus[0])
    assert counts[0].reseeds == []
    assert all(any("bernoulli" in kernel.name for kernel in it.kernels) for it in counts)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_the_gradient_belongs_to_the_mask_that_was_drawn(gpus, reentrant):
    def forward(self, x):
        return F.dropout(x) if reentrant is None else checkpoint(F.dropout, x, use_reentrant=reentrant)

    model = abreast.parallelize(Function(forward, unused=nn.PReLU()).to(gpus[0]), gpus)
    first, second = (torch.ones(6, 64, device=gpus[0], requires_grad=True) for _ in range(2))
    outputs = model(first), model(second)
    (outputs[0].sum() + outputs[1].sum()).backward()
    assert_same((first.grad, second.grad), tuple(output.detach() for output in outputs))
    assert abreast.status(model).split_calls == 2


@pytest.mark.simulated
@pytest.mark.parametrize("draw", EXACT)
def test_only_the_models_gpu_draws_since_another_kind_would_draw_other_numbers(draw):
    twins, x = Twins(Function(lambda self, x: EXACT[draw](self.net(x)), net=mlp()).to(0), [0, 1]), lopsided(7, 4).to(0)
    twins.model(x)
    with counting_everywhere(twins) as (_, worker):
        twins.model(x)
    operators = [getattr(torch.ops.aten, it.name.partition(".")[0], None) for it in worker.kernels]
    overloads = [getattr(it, name) for it in filter(None, operators) for name in it.overloads()]
    assert overloads
    assert not [it for it in overloads if torch.Tag.nondeterministic_seeded in it.tags]


@pytest.mark.parametrize("name", ["dropout", "attention"])
def test_the_rehearsal_of_a_compiled_graph_leaves_the_generators_alone(gpus, name, monkeypatch):
    monkeypatch.setattr("abreast._system.other_threads.OtherThreads.have_run", lambda _: True)
    torch.compiler.reset()
    twins, x = masking(name, gpus)
    twins.model[0].register_forward_hook(lambda _, __, h: h + torch.rand_like(h))
    compiled = torch.compile(twins.model, backend="eager")
    first, second = ((torch.manual_seed(1), compiled(x), torch.rand(3, device=gpus[0]))[1:] for _ in range(2))
    assert_same(first, second)
    assert twins.status.split_calls == 2
