"""What a step on Ray costs the caller, in processor time and traffic, for more and more replicas.

Unlike a step's duration, neither depends on whether each replica has a core of its own.
"""

import json
import time
import warnings
from unittest import mock

import torch
from torch import nn

import abreast
from abreast._transport.distributed.backends import GlooGroup

from ..loopback_ray import loopback_ray
from ..workloads import mlp

REPLICAS, STEPS, ROWS_EACH = (2, 4, 8), 100, 16
MODELS = {
    "tiny": lambda: mlp(64, 64, 10),
    "tiny, 10 BatchNorms": lambda: nn.Sequential(*(nn.BatchNorm1d(64) for _ in range(10)), nn.Linear(64, 10)),
    "4 MB of parameters": lambda: mlp(64, 1000, 1000, 10),
    "1 MB of outputs a replica": lambda: mlp(64, 1, 15_625),
}


def measure(model: nn.Module, replicas: int) -> dict[str, float]:
    x, optimizer = torch.randn(ROWS_EACH * replicas, 64), torch.optim.SGD(model.parameters(), 1e-6)
    moved, spent = [], []

    def counting(name: str) -> object:
        transfer = getattr(GlooGroup, name)

        def counted(group: GlooGroup, tensors: list[tuple[torch.Tensor, int]]) -> None:
            moved.extend(tensor.nbytes for tensor, _ in tensors)
            transfer(group, tensors)

        return mock.patch.object(GlooGroup, name, counted)

    with counting("send"), counting("receive"):
        for _ in range(STEPS):
            moved.clear()
            start = time.process_time()
            optimizer.zero_grad()
            (output := model(x)).backward(output.detach())
            optimizer.step()
            spent.append(time.process_time() - start)
    formula = 2 * sum(parameter.nbytes for parameter in model.parameters()) + x.nbytes + 2 * output.nbytes
    return {"seconds": sorted(spent)[STEPS // 2], "bytes": sum(moved), "formula": formula}


def main() -> None:
    warnings.simplefilter("error", abreast.NotSplitWarning)
    torch.set_num_threads(1)
    results: dict[str, list[dict[str, float]]] = {name: [] for name in MODELS}
    with loopback_ray(cpus_per_node=max(REPLICAS)) as cluster:
        for replicas in REPLICAS:
            model = nn.Sequential(mlp(64, 10))
            abreast.parallelize(model, abreast.RayCluster(replicas, address=cluster.address))
            for name, build in MODELS.items():
                model[0] = build()
                results[name].append(measure(model, replicas))
            abreast.release(model)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
