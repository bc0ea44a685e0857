"""One process of one contestant. It takes a first step, says so, then times as many steps as each request asks."""

import argparse
import dataclasses
import os
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .contestants import REQUEST_BYTES
from .loopback_ray import loopback_ray
from .workloads import WORKLOADS, Workload, adam

KINDS = ["abreast", "distributed", "distributed-in-turn", "ray", "drop-in", "data-parallel", "plain", "ddp"]


def distributed_launcher(devices: list[int | str], overlaps: bool) -> object:
    from abreast._transport.distributed.transport import DistributedTransport
    from abreast._workers.local_launcher import LocalLauncher

    transport = type("Transport", (DistributedTransport,), {"overlaps": overlaps})
    return dataclasses.replace(LocalLauncher.of(list(map(torch.device, devices))), transport=transport)


def parallelize(model: nn.Module, options: argparse.Namespace, stack: ExitStack) -> Callable[[], None]:
    """Returns a check that no call has run whole."""
    import abreast

    warnings.simplefilter("error", abreast.NotSplitWarning)
    devices = options.gpus or options.replicas
    if options.kind == "ray":
        devices = abreast.RayCluster(devices, address=stack.enter_context(loopback_ray(-(-devices // 2))).address)
    elif options.kind.startswith("distributed"):
        launcher = distributed_launcher(options.gpus or ["cpu"] * options.replicas, options.kind == "distributed")
        stack.enter_context(mock.patch("abreast._api.launcher_for", return_value=launcher))
    stack.callback(abreast.release, abreast.parallelize(model, devices))

    def check() -> None:
        if (status := abreast.status(model)).whole_calls:
            sys.exit(f"A call ran whole: {status.last_reason}")

    return check


class StepInPhases:
    """This training step notes the processor time of the loss and the optimizer, which can use all cores."""

    def __init__(self, workload: Workload, model: nn.Module, inputs: Tensor, labels: Tensor) -> None:
        self._workload, self._model, self._inputs, self._labels = workload, model, inputs, labels
        self._optimizer = adam(model)
        self.seconds_for_all_cores = 0.0

    def __call__(self) -> None:
        self._optimizer.zero_grad()
        output = self._model(self._inputs)
        start, leaf = time.thread_time(), output.detach().requires_grad_()
        self._workload.loss(lambda _: leaf, self._inputs, self._labels).backward()
        loss_seconds = time.thread_time() - start
        output.backward(leaf.grad)
        start = time.thread_time()
        self._optimizer.step()
        self.seconds_for_all_cores = loss_seconds + time.thread_time() - start


def fork_ranks(count: int) -> None:
    """Return in `count` processes, each with its `RANK`. They share only what has been imported."""
    import torch._dynamo  # noqa: F401  Each rank's optimizer would import it, which takes seconds.

    for rank in range(1, count):
        if not os.fork():
            os.environ["RANK"] = str(rank)
            return


def prepare(options: argparse.Namespace, stack: ExitStack) -> tuple[Callable[[], None], Callable[[], None]]:
    """Returns a step, and a check to make after each turn."""
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if options.gpus:
        torch.cuda.set_device(options.gpus[rank])
    workload, device = WORKLOADS[options.workload], "cuda" if options.gpus else "cpu"
    model = workload.model().train(not options.inference).to(device)
    shares = [rows[len(rows) * rank // ranks : len(rows) * (rank + 1) // ranks] for rows in workload.batch()]
    inputs, labels = (share.to(device) if isinstance(share, torch.Tensor) else share for share in shares)

    def check() -> None:
        pass

    if options.allocator:
        from abreast._system.allocator import keep_freed_memory

        if not keep_freed_memory():
            sys.exit("The allocator cannot be tuned here. It needs glibc, and no MALLOC_* variable set.")
    if options.kind == "drop-in":
        import abreast

        model = abreast.DataParallel(model, options.gpus or ["cpu"] * options.replicas)
    elif options.kind == "data-parallel":
        model = nn.DataParallel(model, options.gpus)
    elif options.kind == "ddp":
        backend = "nccl" if len(set(options.gpus)) == ranks else "gloo"  # NCCL takes no GPU twice.
        dist.init_process_group(backend, options.rendezvous, rank=rank, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        if not options.inference:  # There, ranks that never talk are the best that DDP's users can do.
            warnings.filterwarnings("ignore", ".*broadcast_buffers")
            model = nn.parallel.DistributedDataParallel(
                model, gradient_as_bucket_view=True, static_graph=True, broadcast_buffers=False
            )
    elif options.kind != "plain":
        check = parallelize(model, options, stack)

    if options.compiled:
        warnings.filterwarnings("error", "A compiled part")
        model = torch.compile(model)
    if options.crowded and options.kind == "abreast":
        return StepInPhases(workload, model, inputs, labels), check
    return workload.step(model, inputs, labels, options.inference), check


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--replicas", type=int, required=True)
    parser.add_argument("--fork", action="store_true", help="fork the other ranks of DDP")
    parser.add_argument("--crowded", action="store_true", help="the processes may outnumber the cores")
    parser.add_argument("--gpus", type=int, nargs="*", default=[])
    parser.add_argument("--allocator", action="store_true")
    parser.add_argument("--inference", action="store_true")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--cold", action="store_true", help="leave the first step to be timed too")
    parser.add_argument("--rendezvous", default="env://")
    options = parser.parse_args()

    if options.crowded:
        # gloo's polling thread spins while another holds its lock, so a thread that wakes must not preempt that one.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if options.fork:
        fork_ranks(options.replicas)

    def now() -> float:
        if options.gpus:
            torch.cuda.synchronize()
        return time.perf_counter()

    with ExitStack() as stack:
        step, check = prepare(options, stack)
        if not options.cold:
            step()
        os.write(1, b"0 0\n")
        while steps := int(os.read(0, REQUEST_BYTES) or 0):
            if steps > 2:  # Not timed: it refills the caches, which matters only if steps are short.
                step()
            if dist.is_initialized():
                dist.barrier()
            start = now()
            for _ in range(steps):
                step()
            seconds = (now() - start) / steps
            check()
            os.write(1, f"{seconds} {getattr(step, 'seconds_for_all_cores', 0)}\n".encode())
    os._exit(0)  # Unloading torch would add a second for every process.


if __name__ == "__main__":
    main()
