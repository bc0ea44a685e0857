"""A steady step has DDP's traffic, as the simulator counts it. The models have all of their layers, but are narrow."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from benchmarks import reference_models
from tests import simulator
from tests.support import Function, Twins, lopsided, mlp

pytestmark = pytest.mark.simulated

MIB = 1 << 20


def resnet():
    return reference_models.resnet50(width=40, classes=10), reference_models.images(6, 40, classes=10)


def bert():
    return reference_models.bert_base(192, heads=4, words=9000, dropout=0.0), reference_models.sequences(6, 5, 9000)


def loss_of_batch(model, batch):
    return model(*batch) if len(batch) == 3 else F.cross_entropy(model(batch[0]), batch[1].to(0))


class Step(NamedTuple):
    """The counts of a step's two passes, in the caller and in the last worker."""

    forward: simulator.Counts
    backward: simulator.Counts
    workers_forward: simulator.Counts
    workers_backward: simulator.Counts


def counted_step(model, loss):
    worker = abreast.status(model).worker_pids[-1]
    with simulator.counting(worker) as workers_forward, simulator.counting() as forward:
        value = loss(model)
    with simulator.counting(worker) as workers_backward, simulator.counting() as backward:
        value.backward()
    return Step(forward, backward, workers_forward, workers_backward)


def steady_step(twins, loss, **tolerance):
    """Train with a fused optimizer, which changes no version, and return the counts of the third step."""
    optimizers, steps = {model: torch.optim.SGD(model.parameters(), 1e-5, fused=True) for model in twins}, []

    def train(model):
        model.zero_grad()
        steps.append(counted_step(model, loss)) if model is twins.model else loss(model).backward()
        optimizers[model].step()

    for _ in range(3):
        twins.compare(train, **tolerance)
    return steps[-1]


def named(counts, name):
    return [it for it in counts.transfers if it.name == name]


def products(entries):
    return [it for it in entries if it.kind == "kernel" and ("conv" in it.name or it.name.endswith("mm"))]


def overlapping(counts):
    """Return the part of a pass's products and convolutions that can run beside a transfer."""
    return sum(it.overlapped > 0 for it in products(counts.entries)) / len(products(counts.entries))


def products_after(counts, entry):
    return len(products(counts.entries[next(at for at, it in enumerate(counts.entries) if it is entry) :]))


@pytest.mark.parametrize("reference", [resnet, bert])
@pytest.mark.sampled(1)
def test_the_counts_of_a_steady_step(reference):
    model, batch = reference()
    twins, batch = Twins(model.to(0), [0, 1, 2]), [it.to(0) for it in batch]
    step = steady_step(twins, lambda model: loss_of_batch(model, batch))
    size = sum(it.nbytes for it in model.parameters())
    norms = sum(isinstance(it, nn.BatchNorm2d) for it in model.modules())
    assert (size > 48 * MIB, norms) == (True, 53 if reference is resnet else 0)

    assert len(waits := step.forward.host_waits + step.backward.host_waits) <= 2, waits
    for counts in step:
        assert (counts.reseeds, counts.communicators) == ([], [])
        assert {it.device for it in counts.entries} == {0}
        # Only flags cross to the host, one for each buffer, and nothing comes back.
        assert sum(it.bytes for it in counts.transfers if "host" in it.name) < 4096

    # One collective for each BatchNorm, with SyncBatchNorm's kernels, and one for the loss inside BERT.
    assert len(named(step.forward, "allgather")) + len(named(step.forward, "allreduce")) == (norms or 1)
    assert len(named(step.backward, "allreduce")) == (norms or 1)
    kernels = [it.name for it in step.forward.kernels + step.backward.kernels]
    for name in ("stats", "gather_stats_with_counts", "elemt", "backward_reduce", "backward_elemt"):
        assert kernels.count(f"batch_norm_{name}") == norms

    # The parameters go down once.
    chunks = named(step.forward, "broadcast")
    assert 2 <= len(chunks) <= 10  # One is of the buffers.
    assert size <= sum(it.bytes for it in chunks) <= 1.01 * size
    assert named(step.backward, "broadcast") == []

    # The gradients come up once, and the first bucket leaves while the pass is still running.
    for counts in step.backward, step.workers_backward:
        buckets = named(counts, "reduce")
        assert 2 <= len(buckets) <= size // (16 * MIB) + 1
        assert 0.98 * size <= sum(it.bytes for it in buckets) <= 1.01 * size  # BERT's unused positions stay behind.
        assert overlapping(counts) > 0
        assert products_after(counts, buckets[0]) > 10


def wide(layers=24, width=512):
    """Each layer has 2 MiB."""
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def test_the_models_gpu_holds_no_second_copy_of_the_trainable_parameters():
    model, x, before = wide(), lopsided(4, 512).to(0), torch.accelerator.memory_allocated(0)
    size = sum(it.nbytes for it in model.to(0).parameters())
    abreast.parallelize(model, [0, 1])(x).sum().backward()  # The probe of a new link takes memory for a moment.
    model.zero_grad()
    with simulator.counting() as counts:
        for _ in range(2):
            loss = model(x).sum()
    assert len(abreast.status(model).last_shares) == 2
    assert counts.peak_bytes - before < 1.25 * size  # One chunk is packed at a time.
    loss.backward()
    before += size // 64  # The digests, which tell whether a parameter has changed.
    assert torch.accelerator.memory_allocated(0) - before < 2.01 * size
    model.zero_grad()
    assert torch.accelerator.memory_allocated(0) - before < 1.01 * size


def test_frozen_parameters_stay_in_the_workers_for_one_further_wait():
    model, x = nn.Sequential(wide(2).requires_grad_(False), nn.Linear(512, 3)).to(0), lopsided(6, 512).to(0)
    twins = Twins(model, [0, 1])
    step = steady_step(twins, lambda model: model(x).sin().sum())
    assert len(step.forward.host_waits + step.backward.host_waits) <= 3
    assert sum(it.bytes for it in step.forward.transfers + step.backward.transfers) < MIB / 8
    for it in twins:
        it[0][1].weight.data.neg_()
    twins.step(x)


REDUCTIONS = {
    "a masked mean": lambda y, labels: (y * (labels > 0)[:, None]).sum() / (labels > 0).sum(),
    "a weighted loss": lambda y, labels: F.cross_entropy(y, labels, y.new_ones(3).cumsum(0), ignore_index=1),
    "statistics": lambda y, labels: ((y - y.mean(0)) / y.std(0)).sin().sum() + y.amax(0).sum() + y.norm(),
    "a softmax over the rows": lambda y, labels: (y.softmax(0) * y).sum() + y.logsumexp(0).sum(),
    "in-batch negatives": lambda y, labels: F.cross_entropy(y @ y.T, labels),
}


@pytest.mark.parametrize("reduction", REDUCTIONS.values(), ids=REDUCTIONS)
def test_a_reduction_whose_value_python_does_not_ask_for_makes_no_host_wait_in_the_forward_pass(reduction):
    def forward(self, x, labels):
        return sum(reduction(self.net(x * scale), labels) for scale in (1, 2, 3))

    twins, x, labels = Twins(Function(forward, net=mlp()).to(0), [0, 1, 2]), lopsided(7, 4).to(0), torch.arange(7) % 3
    step = steady_step(twins, lambda model, labels=labels.to(0): model(x, labels))  # noqa: B008
    collectives = [it for it in step.forward.transfers if it.name.startswith(("all", "recv"))]
    assert len(collectives) >= 3
    assert len(step.forward.host_waits) <= 2, step.forward.host_waits
    assert len(step.backward.host_waits) <= 1 + len(collectives), step.backward.host_waits


def test_a_batch_on_the_host_goes_straight_to_each_replicas_gpu():
    def forward(self, x):
        return self.net(x.to(self.net.weight.device))

    twins, x = Twins(Function(forward, net=nn.Linear(4096, 1)).to(0), [0, 1, 2]), lopsided(30, 4096)
    step = steady_step(twins, lambda model: model(x).sin().sum())
    for counts in step.forward, step.workers_forward:
        assert [it.bytes for it in counts.transfers if it.bytes > x.nbytes / 10] == [x.nbytes / 3]
        assert [it.bytes for it in named(counts, "host-to-device")] == [x.nbytes / 3]


WRITES = {
    "nothing": lambda model: None,
    "a write through .data": lambda model: model[1].weight.data[7, 3].add_(1e-9),
    "an exchange of two neighbours": lambda model: model[0].bias.data[:2].copy_(model[0].bias.data[:2].flip(0)),
    "two changed signs": lambda model: model[0].bias.data[:2].neg_(),
    "a fused optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.1, fused=True).step(),
}


@pytest.mark.parametrize("write", WRITES)
def test_evaluation_broadcasts_the_parameters_only_after(write):
    twins, x = Twins(wide(2, 64).to(0), [0, 1]), lopsided(6, 64).to(0)
    twins.compare(lambda model: model(x).sin().sum().backward())
    for model in twins:
        WRITES[write](model)
    for is_due in (write != "nothing", False):
        with simulator.counting() as counts, torch.no_grad():
            twins.compare(lambda model: model(x), rtol=1e-13, atol=1e-13)
        assert bool(named(counts, "broadcast")) == is_due


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("is_used", [False, True])
def test_a_write_through_data_before_the_backward_pass_raises_if_the_weight_was_used(is_used, is_frozen):
    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        return self.net(x) - target

    def train(model):
        model.zero_grad()
        loss = model(x).square().sum()
        (model.net[2] if is_used else model.teacher[2]).weight.data.mul_(0.5)
        loss.backward()

    model, x = Function(forward, net=mlp(), teacher=mlp()).to(0), lopsided(6, 4).to(0)
    for part in (model.net, model.teacher):
        part[2].requires_grad_(not is_frozen)
    twins = Twins(model, [0, 1])
    if is_used:
        with pytest.raises(RuntimeError, match="modified in place before the backward pass"):
            train(model)
        assert all(it.grad is None for it in model.parameters())
        twins.plain.load_state_dict(model.state_dict())
    else:
        twins.compare(train)
    twins.step(x)
