"""These parts measure start-up and memory, and how the costs grow with the job and over a long run."""

import os
from argparse import Namespace
from pathlib import Path
from statistics import median
from unittest import mock

from ..contestants import ENTRIES, Entry
from ..measures import Ratio, first_step, launch_times, memory, memory_of, report_of, started, times_of
from ..tables import print_table, summary
from .speed import USUAL, compare


def further_worker(options: Namespace, checkout: Path | None = None) -> None:
    most = max(3, *options.replicas)
    report = report_of("further_worker", most, max(2, options.rounds // 7), checkout=checkout)
    rows = [
        [name, f"{seconds:.2f}", f"{processor:.2f}", f"{size / 1e6:.0f}"]
        for name, (seconds, processor, size) in report.items()
    ]
    title = "Workers: from parallelize() to the end of a tiny model's first step, with all descendants counted"
    print_table(title + " (the baseline)" * bool(checkout), ["worker", "seconds", "processor seconds", "PSS, MB"], rows)


def launch(options: Namespace) -> None:
    names = ["abreast", "DDP by torchrun", "DDP by exec", "plain"]
    times = launch_times(names, "mlp", options.cores, max(2, options.rounds // 3))
    rows = [[name, f"{median(it):.2f}", str(Ratio.of(times["abreast"], it))] for name, it in times.items()]
    header = ["contestant", "s", "abreast's time against it"]
    print_table("From launch to the end of the MLP's first step", header, rows)


def first_steps(options: Namespace) -> None:
    names = ["abreast", "plain + allocator"]
    results = {
        it: [ratio for name in names for ratio in first_step(name, it, options.cores)]
        for it in options.workloads or USUAL
    }
    rows = [[it, *(f"{ratio:.2f}" for ratio in ratios)] for it, ratios in results.items()]
    rows += summary([*map(list, zip(*results.values(), strict=True))], worst=max)
    header = ["workload", *(f"{name}: {what}" for name in names for what in ("time", "peak memory"))]
    print_table("The first step against a steady one, once the workers are up", header, rows)


def memory_use(options: Namespace) -> None:
    results = {name: memory(name, "mlp-25m", options.cores) for name in ("abreast", "DDP by exec", "plain")}
    ours = results["abreast"].peak
    rows = [[name, *(f"{size / 1e6:.0f}" for size in it), f"{ours / it.peak:.2f}"] for name, it in results.items()]
    header = ["contestant", "peak", "between steps", "abreast's peak against it"]
    print_table("Memory: total PSS in MB, 25M-parameter MLP with Adam", header, rows)


def checkpointing(options: Namespace, checkout: Path | None = None) -> None:
    def added(kind: str, **variables: str) -> list[str]:
        with mock.patch.dict(os.environ, variables):
            return [f"{size / 1e6:.0f}" for size in report_of("checkpointing", kind, checkout=checkout)]

    # With that threshold, malloc returns each freed tensor's memory at once.
    rows = [
        [kind, *added(kind, MALLOC_MMAP_THRESHOLD_="65536"), *added(kind)]
        for kind in ("none", "not reentrant", "reentrant")
    ]
    title = "Checkpointing: the MB that a step adds to each process's peak" + " (the baseline)" * bool(checkout)
    print_table(
        title, ["checkpoints", "caller, in use", "worker, in use", "caller, resident", "worker, resident"], rows
    )


def against_another_version(options: Namespace) -> None:
    names, checkout = ["abreast", "baseline"], options.baseline.resolve()
    ENTRIES["baseline"] = Entry("abreast", checkout=checkout)
    if "training" in options.parts:
        compare(f"Training, with the version in {options.baseline} as the baseline", names, options)
    if "memory" in options.parts:
        peaks = {
            it: [memory(name, it, options.cores).peak for name in names]
            for it in options.workloads or [*USUAL, "mlp-25m"]
        }
        rows = [
            [it, f"{ours / 1e6:.0f}", f"{theirs / 1e6:.0f}", f"{ours / theirs:.2f}"]
            for it, (ours, theirs) in peaks.items()
        ]
        print_table("The peak of total PSS in MB", ["workload", *names, "ratio"], rows)
    for name, part in (("worker", further_worker), ("checkpointing", checkpointing)):
        if name in options.parts:
            part(options)
            part(options, checkout)


def scaling(options: Namespace) -> None:
    rows, names = [], ["abreast", "plain + allocator"]
    for workload in ("usual", "10x-parameters", "10x-tensors", "10x-batch"):
        with started(names, workload, options.cores) as contestants:
            times = times_of(contestants, max(2, options.rounds // 3), workload)
            ours, plain = (memory_of(it).peak for it in contestants.values())
        step, slowness = f"{median(times['abreast']) * 1e3:.0f}", str(Ratio.of(*times.values()))
        rows.append([workload, step, slowness, f"{ours / 1e6:.0f}", f"{ours / plain:.2f}"])
    print_table("Ten times the job", ["job", "ms", "time against plain", "peak, MB", "memory against plain"], rows)


def soak(options: Namespace) -> None:
    report = report_of("soak", options.cores)
    rows = [[f"{step:,}", f"{size / 1e6:.0f}", str(descriptors)] for step, size, descriptors in report["samples"]]
    print_table("Soak: all processes together", ["step", "PSS, MB", "descriptors"], rows)
    notices = report["notices"]
    print(f"\n{len(notices)} workers were killed. The slowest WorkerError took {max(notices):.3f} s.")
