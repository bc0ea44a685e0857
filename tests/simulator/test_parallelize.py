"""`parallelize` takes its path for GPUs on the simulator, and a test can see into its workers."""

import pytest
import torch
from torch import nn

from tests import simulator
from tests.support import Twins, lopsided, mlp

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("build", [mlp, lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), mlp())])
def test_a_model_trains_and_distinct_gpus_use_nccl(gpus, build):
    twins, x = Twins(build().to(gpus[0]), gpus), lopsided(9, 4).to(gpus[0])
    twins.step(x)
    with simulator.counting(twins.status.worker_pids[-1]) as counts:
        twins.step(x)
    assert {it.device for it in counts.kernels} == {gpus[0]}
    assert any("reduce" in it.name for it in counts.transfers) == (len(set(gpus)) > 1)


def test_an_allocation_can_be_made_to_fail_in_a_worker():
    twins, x = Twins(mlp().to(0), [0, 0]), lopsided(9, 4).to(0)
    twins.step(x)
    with simulator.fail_allocation(2, twins.status.worker_pids[0]) as failure:
        with pytest.raises(torch.OutOfMemoryError, match="replica 1"):
            twins.model(x)
        assert failure.has_struck
