"""This program measures what a process's first worker costs, and what each further one does."""

import json
import os
import sys
import time
import warnings

import numpy as np
from torch import nn

import abreast

from ..processes import family_of, processor_times, total_pss
from ..workloads import WORKLOADS

TINY = WORKLOADS["tiny"]


def totals() -> np.ndarray:
    """Return the time, and the processor time and the bytes of this process with all its descendants."""
    now, family = time.perf_counter(), family_of(os.getpid())
    return np.array([now, sum(processor_times(family).values()), total_pss(family)])


def cost(model: nn.Module, replicas: int) -> np.ndarray:
    """Return what it adds to the totals to parallelize the model and take a step."""
    step, before = TINY.step(model, *TINY.batch()), totals()
    before[0] = time.perf_counter()
    abreast.parallelize(model, replicas)
    step()
    added = totals() - before
    assert len(abreast.status(model).last_shares) == replicas
    return added


def main() -> None:
    warnings.simplefilter("error", abreast.NotSplitWarning)
    most, rounds = map(int, sys.argv[1:])
    first = cost(kept := TINY.model(), 2)  # While this model lives, so does whatever all workers need once.
    further = []
    for _ in range(rounds):
        costs = []
        for replicas in (2, most):
            costs.append(cost(model := TINY.model(), replicas))
            abreast.release(model)
        further.append((costs[1] - costs[0]) / (most - 2))
    abreast.release(kept)
    name = f"each further one, from 2 to {most} replicas"
    print(json.dumps({"the process's first": first.tolist(), name: np.median(further, 0).tolist()}))


if __name__ == "__main__":
    main()
