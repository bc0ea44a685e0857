"""This part bounds what many replicas could gain, on a machine that need not have a core for each.

A step cannot be shorter than the processor time of its busiest process. That leaves out waiting, and the contest for
memory bandwidth, so it gives an upper bound and not a measured speed-up. Every process computes on one thread, so no
OpenMP thread spins, and is scheduled as a batch job, which keeps gloo's threads from spinning. What abreast's own
processes spin is counted. The caller's loss and optimizer would run on all cores, so each replica's process is charged
an equal part of their time. All contestants have abreast's allocator settings.
"""

import time
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from statistics import median

from ..contestants import Contestant, start_all
from ..measures import Memory, Ratio, Rounds, memory_of, take_turns
from ..tables import print_table, summary

WORKLOADS = ["text", "resnet20-128", "wide-mlp", "transformer-64"]
OURS, DDP, PLAIN = "abreast, one thread each", "DDP, crowded", "plain, one thread"


def busiest_process(contestant: Contestant, replicas: int) -> float:
    """Take a step, and return the processor time of the busiest core, if each replica had one."""
    before = contestant.processor_times()
    contestant.time(1)
    time.sleep(0.02)  # The workers tidy up after they have replied.
    caller, *others = (seconds - before.get(pid, 0.0) for pid, seconds in contestant.processor_times().items())
    spread = contestant.last_answer.seconds_for_all_cores
    return max([caller - spread, *others]) + spread / replicas


def measure(workload: str, counts: list[int], rounds: int) -> tuple[Rounds, dict[str, Memory]]:
    sizes = {PLAIN: (PLAIN, 1)} | {f"{name} {count}": (name, count) for count in counts for name in (OURS, DDP)}
    with ExitStack() as stack:
        contestants = {key: Contestant(name, workload, count) for key, (name, count) in sizes.items()}
        start_all(contestants.values(), stack)
        turns = {key: partial(busiest_process, it, sizes[key][1]) for key, it in contestants.items()}
        return take_turns(turns, rounds, workload), {key: memory_of(it, steps=1) for key, it in contestants.items()}


def print_bounds(count: int, results: dict[str, Rounds]) -> None:
    ours, ddp = f"{OURS} {count}", f"{DDP} {count}"
    rows, ratios = [], []
    for workload, times in results.items():
        ratios.append([Ratio.of(times[peer], times[it]) for it, peer in ((ours, PLAIN), (ours, ddp), (ddp, PLAIN))])
        rows.append([workload, *(f"{median(times[it]) * 1e3:.0f}" for it in (PLAIN, ours)), *map(str, ratios[-1])])
    rows += summary([None, None, *([it.median for it in column] for column in zip(*ratios, strict=True))])
    header = ["workload", "one core, ms", "abreast, ms", "against one core", "against DDP", "DDP against one core"]
    print_table(f"{count} replicas: the speed that the busiest process allows, an upper bound", header, rows)


def print_memory(count: int, results: dict[str, dict[str, Memory]]) -> None:
    rows, ratios = [], []
    for workload, sizes in results.items():
        plain, ours, ddp = sizes[PLAIN], sizes[f"{OURS} {count}"], sizes[f"{DDP} {count}"]
        ratios.append([ours.peak / plain.peak, ours.between_steps / plain.between_steps, ours.peak / ddp.peak])
        peaks = [f"{it.peak / 1e6:.0f}" for it in (plain, ours, ddp)]
        rows.append([workload, *peaks, *(f"{ratio:.2f}" for ratio in ratios[-1])])
    rows += summary([None, None, None, *map(list, zip(*ratios, strict=True))], worst=max)
    header = ["workload", "plain", "abreast", "DDP", "against plain", "the same between steps", "against DDP"]
    note = "DDP's ranks are forked, so they share an import of torch that under torchrun each would pay for"
    print_table(f"{count} replicas: the peak of total PSS in MB. {note}", header, rows)


def many_replicas(options: Namespace) -> None:
    rounds = max(3, options.rounds // 4)
    results = {it: measure(it, options.replicas, rounds) for it in options.workloads or WORKLOADS}
    for count in options.replicas:
        print_bounds(count, {workload: times for workload, (times, _) in results.items()})
        print_memory(count, {workload: sizes for workload, (_, sizes) in results.items()})
