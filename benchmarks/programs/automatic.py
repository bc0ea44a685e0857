"""This program times `parallelize(model)`, which chooses its own replicas, beside a plain copy and a split one.

All run in one process, since two processes differ by more than the microseconds that are to be seen.
"""

import copy
import json
import sys
import warnings

import torch

import abreast

from ..measures import times_of_steps
from ..workloads import WORKLOADS


def measure(name: str, rounds: int) -> dict[str, dict]:
    torch.manual_seed(0)
    workload, runs = WORKLOADS[name], {}
    plain, batch = workload.model(), workload.batch()
    models = {"plain": plain, "abreast": abreast.parallelize(copy.deepcopy(plain))}
    models["split"] = abreast.parallelize(copy.deepcopy(plain), torch.get_num_threads())
    for mode in ("training", "inference"):
        is_inference = mode == "inference"
        steps = {key: workload.step(it.train(not is_inference), *batch, is_inference) for key, it in models.items()}
        times = times_of_steps(steps, rounds, f"{name}, {mode}")
        runs[f"{name}, {mode}"] = {"times": times, "replicas": len(abreast.status(models["abreast"]).last_shares)}
    for model in models.values():
        abreast.release(model)
    return runs


def main() -> None:
    warnings.simplefilter("error", abreast.NotSplitWarning)
    torch.set_flush_denormal(True)  # After thousands of steps, Adam's averages would slow one model and not another.
    rounds, *names = sys.argv[1:]
    print(json.dumps({key: run for name in names for key, run in measure(name, int(rounds)).items()}))


if __name__ == "__main__":
    main()
