"""20,000 steps with changing batch sizes, dropped graphs and a killed worker now and then."""

import json
import os
import random
import signal
import sys
import time
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import abreast

from ..processes import family_of, total_pss

STEPS, SAMPLE_EVERY = 20_000, 2_500
KILL_AT = range(1_000, STEPS, 4_000)
"""Far enough from every sample for the new workers to have reached their size."""


def holdings() -> tuple[int, int]:
    family = family_of(os.getpid())
    return total_pss(family), sum(it.num_fds() for it in family)


def main() -> None:
    torch.manual_seed(0)
    warnings.simplefilter("error", abreast.NotSplitWarning)
    model = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 10))
    abreast.parallelize(model, int(sys.argv[1]))
    optimizer = torch.optim.Adam(model.parameters())
    chance, samples, notices = random.Random(0), [], []
    for step in range(1, STEPS + 1):
        rows = chance.randint(2, 512)
        x, labels = torch.randn(rows, 64), torch.randint(10, (rows,))
        if chance.random() < 0.2:
            model(x)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        if step in KILL_AT:
            os.kill(chance.choice(abreast.status(model).worker_pids), signal.SIGKILL)
        start = time.perf_counter()
        try:
            loss.backward()
        except abreast.WorkerError:
            notices.append(time.perf_counter() - start)
            F.cross_entropy(model(x), labels).backward()
        optimizer.step()
        if step % SAMPLE_EVERY == 0:
            samples.append((step, *holdings()))
    print(json.dumps({"samples": samples, "notices": notices}))


if __name__ == "__main__":
    main()
