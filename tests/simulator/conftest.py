from concurrent.futures import ThreadPoolExecutor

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
        places = [torch.device("sim", index) for index in devices or range(size)]
        with ThreadPoolExecutor(size) as threads:  # Each rank blocks until all have come.
            list(threads.map(torch.distributed.ProcessGroupNCCL.eager_connect_single_device, ranks, places))
        return ranks

    yield connect
    for group in made:
        group.abort()
    assert simulator.in_flight() == 0
