"""This program measures how much memory a training step adds to each replica's process, with checkpoints or without."""

import json
import os
import re
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import abreast

from ..workloads import mlp

KINDS = {"none": None, "not reentrant": False, "reentrant": True}


class Blocks(nn.Module):
    def __init__(self, reentrant: bool | None) -> None:
        super().__init__()
        self.first, self.blocks = nn.Linear(8, 128), nn.ModuleList(mlp(*[128] * 9) for _ in range(8))
        self.reentrant = reentrant

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x.square().mean()


def resident(pid: int, field: str) -> int:
    (size,) = re.findall(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(size) << 10


def main() -> None:
    model = abreast.parallelize(Blocks(KINDS[sys.argv[1]]), 2)
    model(torch.randn(8, 8)).backward()
    pids = os.getpid(), *abreast.status(model).worker_pids
    before = [resident(pid, "VmRSS") for pid in pids]
    for _ in range(2):
        model(torch.randn(16384, 8)).backward()
    assert not abreast.status(model).whole_calls
    print(json.dumps([resident(pid, "VmHWM") - size for pid, size in zip(pids, before, strict=True)]))


if __name__ == "__main__":
    main()
