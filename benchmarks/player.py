"""One process of one contestant. It takes a first step, says so, then times as many steps as each request asks."""

import argparse
import dataclasses
import faulthandler
import json
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .contestants import REQUEST_BYTES, Answer
from .loopback_ray import loopback_ray
from .workloads import WORKLOADS, Workload, adam

KINDS = ["abreast", "automatic", "distributed", "ray", "drop-in", "data-parallel", "plain", "ddp"]


def gpu_type() -> tuple[str, Any]:
    """Return the device type of GPUs and its module. Only a run on GPUs calls it, since it imports abreast."""
    from abreast._torch.devices import GPU, gpus

    return GPU, gpus


def distributed_launcher(replicas: int) -> object:
    from abreast._transport.distributed.transport import DistributedTransport
    from abreast._workers.local_launcher import LocalLauncher

    return dataclasses.replace(LocalLauncher.of([torch.device("cpu")] * replicas), transport=DistributedTransport)


def parallelize(model: nn.Module, options: argparse.Namespace, stack: ExitStack) -> Callable[[], int]:
    """Return a check that no call has run whole unless abreast chose so. It returns the last call's replicas."""
    import abreast

    warnings.simplefilter("error", abreast.NotSplitWarning)
    devices = None if options.kind == "automatic" else options.gpus or options.replicas
    if options.kind == "ray":
        devices = abreast.RayCluster(devices, address=stack.enter_context(loopback_ray(-(-devices // 2))).address)
    elif options.kind == "distributed":
        launcher = distributed_launcher(options.replicas)
        stack.enter_context(mock.patch("abreast._api.launcher_for", return_value=launcher))
    stack.callback(abreast.release, abreast.parallelize(model, devices))

    def check() -> int:
        if (status := abreast.status(model)).whole_calls and devices is not None:
            raise RuntimeError(f"A call ran whole: {status.last_reason}")
        return len(status.last_shares)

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


def prepare(options: argparse.Namespace, stack: ExitStack) -> tuple[Callable[[], object], Callable[[], int]]:
    """Returns a step, and a check to make after each turn."""
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    workload, device = WORKLOADS[options.workload], "cpu"
    if options.gpus:
        device, gpus = gpu_type()
        gpus.set_device(options.gpus[rank])
    model = workload.model().train(not options.inference).to(device)
    batch = workload.batch(rows=options.rows) if options.rows else workload.batch()
    shares = [rows[len(rows) * rank // ranks : len(rows) * (rank + 1) // ranks] for rows in batch]
    inputs, labels = (share.to(device) if isinstance(share, torch.Tensor) else share for share in shares)

    def check() -> int:
        return 0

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
        if options.sync_batch_norm:
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        if not options.inference:  # There, ranks that never talk are the best that DDP's users can do.
            warnings.filterwarnings("ignore", ".*broadcast_buffers")
            model = nn.parallel.DistributedDataParallel(
                model, gradient_as_bucket_view=True, static_graph=True, broadcast_buffers=False
            )
    elif options.kind != "plain":
        check = parallelize(model, options, stack)

    if options.backend:
        model = torch.compile(model, backend=options.backend)
    if options.crowded and options.kind == "abreast":
        return StepInPhases(workload, model, inputs, labels), check
    return workload.step(model, inputs, labels, options.inference), check


def play(options: argparse.Namespace, stack: ExitStack, answers: int) -> None:
    """Answer each request on stdin with a line on the descriptor `answers`, until stdin is closed."""
    gpus = gpu_type()[1] if options.gpus else None

    def now() -> float:
        if gpus:
            gpus.synchronize()
        return time.perf_counter()

    def say(answer: Answer) -> None:
        os.write(answers, f"{json.dumps(answer)}\n".encode())

    step, check = prepare(options, stack)
    if not options.cold:
        step()
    say(Answer())
    while steps := int(os.read(0, REQUEST_BYTES) or 0):
        if steps > 2:  # Not timed: it refills the caches, which matters only if steps are short.
            step()
        if dist.is_initialized():
            dist.barrier()
        if gpus:
            gpus.reset_peak_memory_stats()
        start = now()
        for _ in range(steps):
            step()
        seconds = (now() - start) / steps
        peak = gpus.max_memory_allocated() if gpus else 0
        say(Answer(seconds, getattr(step, "seconds_for_all_cores", 0), peak, check()))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--replicas", type=int, required=True)
    parser.add_argument("--fork", action="store_true", help="fork the other ranks of DDP")
    parser.add_argument("--crowded", action="store_true", help="the processes may outnumber the cores")
    parser.add_argument("--gpus", type=int, nargs="*", default=[])
    parser.add_argument("--rows", type=int, default=0, help="in place of the workload's own number")
    parser.add_argument("--sync-batch-norm", action="store_true")
    parser.add_argument("--allocator", action="store_true")
    parser.add_argument("--inference", action="store_true")
    parser.add_argument("--backend", help="compile the model with this")
    parser.add_argument("--cold", action="store_true", help="leave the first step to be timed too")
    parser.add_argument("--rendezvous", default="env://")
    options = parser.parse_args()

    answers = os.dup(1)
    os.dup2(2, 1)  # NCCL and gloo print their messages to stdout.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    if options.crowded:
        # gloo's polling thread spins while another holds its lock, so a thread that wakes must not preempt that one.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if options.fork:
        fork_ranks(options.replicas)

    with ExitStack() as stack:
        try:
            play(options, stack, answers)
        except Exception:
            traceback.print_exc()  # Before the clean-up, which can hang or make the other ranks fail.
            sys.exit(1)
    os._exit(0)  # Unloading torch would add a second for every process.


if __name__ == "__main__":
    main()
