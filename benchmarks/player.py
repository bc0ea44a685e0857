"""One process of one contestant. It takes a first step, says so, then times as many steps as each input line asks."""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F

from .workloads import WORKLOADS


def prepare(options: argparse.Namespace) -> tuple[Callable[[], None], Callable[[], None]]:
    """Returns a step, and a check to make after each turn."""
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    workload = WORKLOADS[options.workload]
    model = workload.model().train(not options.inference)
    inputs, labels = workload.batch()

    def check() -> None:
        pass

    if options.allocator:
        from abreast._machine.allocator import keep_freed_memory

        if not keep_freed_memory():
            sys.exit("The allocator cannot be tuned here. It needs glibc, and no MALLOC_* variable set.")
    if options.kind == "abreast":
        import abreast

        warnings.simplefilter("error", abreast.NotSplitWarning)
        abreast.parallelize(model, options.threads)

        def check() -> None:
            if (status := abreast.status(model)).whole_calls:
                sys.exit(f"A call ran whole: {status.last_reason}")

    elif options.kind == "drop-in":
        import abreast

        model = abreast.DataParallel(model, ["cpu"] * options.threads)
    elif options.kind == "ddp":
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", options.rendezvous, rank=rank, world_size=ranks)
        inputs, labels = inputs.tensor_split(ranks)[rank], labels.tensor_split(ranks)[rank]
        if not options.inference:  # There, ranks that never talk are the best that DDP's users can do.
            warnings.filterwarnings("ignore", ".*broadcast_buffers")
            model = torch.nn.parallel.DistributedDataParallel(
                model, gradient_as_bucket_view=True, static_graph=True, broadcast_buffers=False
            )

    if options.inference:
        return torch.inference_mode()(lambda: model(inputs)), check
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)

    def train() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten()).backward()
        optimizer.step()

    return train, check


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("kind", choices=["abreast", "drop-in", "plain", "ddp"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--allocator", action="store_true")
    parser.add_argument("--inference", action="store_true")
    parser.add_argument("--rendezvous", default="env://")
    options = parser.parse_args()

    step, check = prepare(options)
    step()
    print("0", flush=True)
    for line in sys.stdin:
        step()  # Not timed: it refills the caches after the other contestants' turns.
        if dist.is_initialized():
            dist.barrier()
        start = time.perf_counter()
        for _ in range(int(line)):
            step()
        seconds = (time.perf_counter() - start) / int(line)
        check()
        print(seconds, flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()
    os._exit(0)  # Unloading torch would add a second for every process.


if __name__ == "__main__":
    main()
