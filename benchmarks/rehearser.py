"""Times the rehearsals of a 1,000-step run, and its steps.

A rehearsal takes five rows whatever the batch, so only every 50th step is a full one. The others are forward passes
on a few rows, which count alike in deciding when to rehearse.
"""

import json
import statistics
import sys
import time
import warnings

import torch

import abreast
from abreast._caller.engine import Engine

from .workloads import WORKLOADS

STEPS, FEW_ROWS = 1000, 3


def main() -> None:
    name, changing, cores = sys.argv[1:]
    torch.manual_seed(0)
    warnings.simplefilter("error", abreast.NotSplitWarning)
    model, (inputs, labels) = WORKLOADS[name].model(), WORKLOADS[name].batch()
    abreast.parallelize(model, int(cores))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    time.sleep(5)  # Until the workers have imported torch, which is part of the launch.

    rehearsals, steps = [], []

    def timed(*args: object, rehearse=Engine._rehearse) -> object:
        start = time.perf_counter()
        try:
            return rehearse(*args)
        finally:
            rehearsals.append(time.perf_counter() - start)

    Engine._rehearse = timed
    for step in range(STEPS):
        is_full = step % 50 == 49
        x, y = (inputs, labels) if is_full else (inputs[: FEW_ROWS * int(cores)], labels[: FEW_ROWS * int(cores)])
        if changing == "an attribute":
            model.temperature = 1 - step / STEPS
        elif changing == "the length":
            length = int(torch.randint(x.shape[1] // 2, x.shape[1] + 1, ()))
            x, y = x[:, :length], y[:, :length] if y.ndim > 1 else y
        start, rehearsed = time.perf_counter(), sum(rehearsals)
        loss = WORKLOADS[name].loss(model, x, y)
        if is_full:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            steps.append(time.perf_counter() - start - (sum(rehearsals) - rehearsed))
    print(json.dumps([len(rehearsals), sum(rehearsals), statistics.median(steps)]))


if __name__ == "__main__":
    main()
