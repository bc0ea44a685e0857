import gc

import psutil
import pytest
import torch
from hypothesis import settings

from tests import support

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def spare_crews():
    crews = support.SpareCrews()
    yield crews
    crews.close()


@pytest.fixture(autouse=True)
def workers(request, spare_crews, monkeypatch):
    """Lends the test workers that have imported torch already, and checks that it leaves no others behind."""
    if not request.node.get_closest_marker("own_workers"):
        monkeypatch.setattr("abreast._caller.engine.Crew", spare_crews.lend)
    yield
    spare_crews.take_back()

    def strays():
        return [child for child in psutil.Process().children() if child.pid not in spare_crews.pids()]

    if strays():
        gc.collect()
    assert not strays()


@pytest.fixture(params=[2, 3])
def replicas(request):
    return request.param
