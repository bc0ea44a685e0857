"""On Ray, replicas with a GPU each use NCCL among themselves, and gloo with the caller."""

import os
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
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
