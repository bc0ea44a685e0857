"""NCCL is used only after it has passed a test in every replica. Otherwise gloo takes over, with a warning."""

import pytest
import torch

import abreast
from abreast._transport.distributed import process_groups
from tests import simulator
from tests.simulator.nccl import ProcessGroupNCCL
from tests.support import Twins, lopsided, mlp, wait_until

pytestmark = [pytest.mark.simulated, pytest.mark.own_workers]


def garbling(self, tensors, peer, tag, send=ProcessGroupNCCL.send):
    return send(self, [tensors[0] + 1], peer, tag)


def refusing(self, device):
    raise torch.distributed.DistBackendError("unhandled system error")


def hanging(self, tensors, options, allreduce=ProcessGroupNCCL.allreduce):
    """This rank's communicator connects to nobody."""
    self._store = torch.distributed.HashStore()
    self._communicators["lost"] = self._communicators.pop(next(iter(self._communicators)))
    return allreduce(self, tensors, options)


def test_all_connections_are_made_before_the_first_pass():
    twins = Twins(mlp().to(0), [0, 1, 2, 3])
    with simulator.counting() as counts:
        for rows in (8, 2, 3):
            twins.step(lopsided(rows, 4).to(0))
    assert len(counts.communicators) == 1
    abreast.release(twins.model)


@pytest.mark.parametrize(
    ("method", "fault", "complaint"),
    [
        ("send", garbling, "send to replica 1 gave wrong numbers"),
        pytest.param("eager_connect_single_device", refusing, "unhandled system error", marks=pytest.mark.slow),
        pytest.param("allreduce", hanging, "took more", marks=pytest.mark.slow),
    ],
)
def test_one_that_fails_gives_way_to_gloo_with_a_warning(monkeypatch, method, fault, complaint):
    monkeypatch.setattr(ProcessGroupNCCL, method, fault)
    if fault is not garbling:
        monkeypatch.setattr(process_groups, "_PROBE_SECONDS", 3.0)
    twins, x = Twins(mlp().to(0), [0, 1]), lopsided(6, 4).to(0)
    with pytest.warns(RuntimeWarning, match=f"NCCL failed a test transfer.*{complaint}"):
        twins.step(x)
    with simulator.counting() as counts:
        twins.step(x)
    assert {it.name for it in counts.transfers} == {"host-to-device", "device-to-host"}
    wait_until(lambda: not any(map(simulator.in_flight, (None, *twins.status.worker_pids))))
    abreast.release(twins.model)
