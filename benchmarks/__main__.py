"""Runs the benchmarks and prints their tables as Markdown."""

import argparse
import os
import platform
from importlib.metadata import version
from pathlib import Path

from .parts import overhead, replicas, resources, speed
from .processes import processor

PARTS = {
    "training": speed.training,
    "replicas": replicas.many_replicas,
    "automatic": speed.automatic,
    "inference": speed.inference,
    "pretrained": speed.pretrained,
    "generate": speed.generation,
    "compiled": speed.compiled,
    "transports": speed.transports,
    "parking": speed.parking,
    "drop-in": speed.drop_in,
    "outside-kernels": overhead.outside_kernels,
    "fixed-cost": overhead.fixed_cost,
    "tracking": overhead.tracking,
    "ballast": overhead.ballast,
    "caller": overhead.callers_cost,
    "worker": resources.further_worker,
    "launch": resources.launch,
    "first-step": resources.first_steps,
    "memory": resources.memory_use,
    "checkpointing": resources.checkpointing,
    "scaling": resources.scaling,
    "soak": resources.soak,
}
WORKLOADS = [*speed.USUAL, *replicas.WORKLOADS, *speed.SMALL, *speed.FOR_GPUS, *overhead.NARROW, "tiny"]


def main() -> None:
    available = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--cores", type=int, default=min(2, len(available)), help="cores for every contestant (default: 2)"
    )
    parser.add_argument("--rounds", type=int, default=21, help="turns that each contestant gets (default: 21)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="in place of each part's own")
    parser.add_argument(
        "--replicas", type=int, nargs="+", default=[8, 16], help="for the parts replicas and worker (default: 8 16)"
    )
    parser.add_argument("--gpus", type=int, nargs="+", help="compare training on these GPUs instead, such as 0 1")
    parser.add_argument("--baseline", type=Path, help="compare speed and memory with this checkout instead")
    parser.add_argument("--plot", type=Path, help="save a plot of the part training to this file")
    options = parser.parse_args()
    if options.baseline and not (options.baseline / "src" / "abreast").is_dir():
        parser.error("--baseline needs a checkout of abreast, such as one from `git worktree add`")
    fewest = 1 if {*options.parts} <= {"replicas", "worker"} else 2
    if not fewest <= options.cores <= len(available):
        parser.error(f"--cores must be at least {fewest}, and at most the {len(available)} that this process may use")
    if not all(2 <= count <= 64 for count in options.replicas):
        parser.error("--replicas must be from 2 to 64, so that each has a row")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2, to give a spread")
    if options.gpus and len(options.gpus) < 2:
        parser.error("--gpus needs two or more. One may be listed twice.")
    os.sched_setaffinity(0, available if options.gpus else available[: options.cores])

    print(f"{options.cores} cores of {processor()}, torch {version('torch')}, Python {platform.python_version()}")
    if options.gpus:
        speed.on_gpus(options)
    elif options.baseline:
        resources.against_another_version(options)
    else:
        for part in options.parts:
            PARTS[part](options)


if __name__ == "__main__":
    main()
