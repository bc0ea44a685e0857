import pytest
import torch

from tests import simulator


@pytest.fixture
def groups():
    """Return a function that connects ranks in this one process, rank `r` on `sim:r`. They are aborted afterwards."""
    made = []

    def connect(size, devices=None):
        store, options = torch.distributed.HashStore(), torch.distributed.ProcessGroupNCCL.Options()
        made.extend(ranks := [torch.distributed.ProcessGroupNCCL(store, rank, size, options) for rank in range(size)])
        for group, index in zip(ranks, devices or range(size), strict=True):
            group.eager_connect_single_device(torch.device("sim", index))
        return ranks

    yield connect
    for group in made:
        group.abort()
    assert simulator.in_flight() == 0
