"""NCCL is used only after it has passed a test in every replica. Otherwise gloo takes over, with a warning."""

import collections
import os

import pytest
import torch

import abreast
from abreast._transport.distributed import process_groups
from tests import simulator
from tests.simulator import communicator
from tests.simulator.nccl import WITHOUT_PEER_ACCESS, ProcessGroupNCCL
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


@pytest.mark.slow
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


def stale(usual=communicator._bytes_of):
    """A link that delivers, for each size, what it was first given in each of the probe's kinds of transfer."""
    calls, earlier = collections.Counter(), {}

    def bytes_of(tensor):
        calls[len(data := usual(tensor))] += 1
        return earlier.setdefault((len(data), calls[len(data)] % 5), data)

    return bytes_of


def garbled_beyond(least, most, usual=communicator._bytes_of):
    return lambda tensor: bytes(len(data)) if least <= len(data := usual(tensor)) < most else data


@pytest.mark.parametrize(
    "link",
    [stale(), garbled_beyond(1 << 20, 1 << 30), garbled_beyond(1, 64)],
    ids=["stale", "wrong when large", "wrong when small"],
)
@pytest.mark.sampled(1)
def test_a_link_that_delivers_wrong_data_gives_way_to_gloo(monkeypatch, link):
    monkeypatch.setattr(communicator, "_bytes_of", link)
    twins = Twins(mlp().to(0), [0, 1])
    with pytest.warns(RuntimeWarning, match="gave wrong numbers"):
        twins.step(lopsided(6, 4).to(0))
    abreast.release(twins.model)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.slow
def test_gpus_without_peer_access_still_use_nccl(monkeypatch):
    monkeypatch.setenv(WITHOUT_PEER_ACCESS, "1")
    twins = Twins(mlp().to(0), [0, 1])
    twins.step(lopsided(6, 4).to(0))
    abreast.release(twins.model)
    assert "NCCL_CUMEM_HOST_ENABLE" not in os.environ
