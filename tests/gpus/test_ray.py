"""On Ray, replicas with a GPU each use NCCL among themselves, and gloo with the caller."""

import os
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast._workers.pool import WorkerPool
from benchmarks.gpu_report.checks import Attention
from benchmarks.loopback_ray import NODE, loopback_ray
from tests import simulator
from tests.support import Function, Twins, lopsided

pytestmark = [pytest.mark.simulated, pytest.mark.slow, pytest.mark.own_workers, pytest.mark.timeout(400)]


def dying(scores, pid):
    if pid == os.getpid():
        os.kill(pid, signal.SIGKILL)
    return scores


def forward(self, x, labels):
    scores = self.last(self.norm(self.first(x)))
    if self.fault:
        scores = abreast.rowwise(dying)(scores, self.fault)
    return F.cross_entropy(scores, labels), scores


@pytest.mark.parametrize("home", ["cpu", 3])
def test_a_model_trains_and_survives_an_exception_and_a_death(home):
    layers = {"first": nn.Linear(4, 5), "norm": nn.BatchNorm1d(5), "last": nn.Linear(5, 3)}
    x, labels = lopsided(9, 4).to(home), torch.arange(9).to(home) % 3
    with loopback_ray(cpus_per_node=0) as cluster:
        cluster.add_node(num_cpus=3, num_gpus=3, **NODE)
        devices = abreast.RayCluster(3, gpus_per_replica=1, address=cluster.address)
        twins = Twins(Function(forward, **layers, fault=None).to(home), devices)
        for rows in (9, 9, 2, 9):
            twins.step(x[:rows], labels[:rows])
        with simulator.counting(last := twins.status.worker_pids[-1]) as counts:
            twins.step(x, labels)
        assert {"broadcast", "reduce"} <= {it.name for it in counts.transfers}

        for model in twins:
            with pytest.raises(IndexError):
                model(x, labels + (torch.arange(9).to(home) == 8))
        twins.step(x, labels)

        twins.model.fault = last
        with pytest.raises(abreast.WorkerError, match="replica 2"):
            twins.model(x, labels)
        twins.model.fault = None
        twins.plain(x, labels)  # The failed call has got past BatchNorm.
        twins.step(x, labels)
        abreast.release(twins.model)


def test_a_caller_without_a_gpu_drives_autocast_and_attention_with_a_handful_of_messages(monkeypatch):
    def counted(pool, *args, send=WorkerPool.send):
        messages.append(args)
        send(pool, *args)

    def step(model):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            output = model(x)
        messages_so_far.append(len(messages))
        output.float().square().sum().backward()
        return output, torch.cat([it.grad.flatten() for it in model.parameters()])

    torch.set_default_dtype(torch.float32)
    blocks = [
        Function(
            lambda self, x: x + self.attend(self.norm(x)).softmax(2), attend=Attention(10, 30), norm=nn.LayerNorm(10)
        )
        for _ in range(20)
    ]
    x, messages, messages_so_far = lopsided(9, 4, 10), [], []
    monkeypatch.setattr(WorkerPool, "send", counted)
    with loopback_ray(cpus_per_node=0) as cluster:
        cluster.add_node(num_cpus=2, num_gpus=2, **NODE)
        twins = Twins(nn.Sequential(*blocks), abreast.RayCluster(2, gpus_per_replica=1, address=cluster.address))
        expected = step(twins.plain)
        for _ in range(3):
            messages.clear()
            with simulator.counting(twins.status.worker_pids[0]) as counts, simulator.counting() as own:
                found = step(twins.model)
            for ours, theirs in zip(found, expected, strict=True):
                assert ours.dtype == theirs.dtype
                assert (ours - theirs).norm() < 0.03 * theirs.norm()
        assert (twins.status.split_calls, twins.status.last_split_fraction, own.entries) == (3, 1, [])
        assert any("softmax" in it.name for it in counts.kernels)
        assert messages_so_far[-1] <= 7
        abreast.release(twins.model)
