"""Tells whether a busy machine has distorted a profile's timings."""

import os
import time
from collections.abc import Sequence
from statistics import quantiles
from typing import NamedTuple

import psutil

_MOST_FOREIGN_LOAD = 0.1
_WIDEST_SPREAD = 0.25
_TICK = 0.01
"""The kernel counts each core's and each process's time in such steps."""


class CoreTimes(NamedTuple):
    """How long the cores that this process may use have been busy, up to one moment."""

    clock: float
    cores: int
    foreign: float
    """The seconds that went to other processes, or that a virtual machine's host took."""

    @classmethod
    def now(cls, workers: Sequence[int]) -> "CoreTimes":
        times = psutil.cpu_times(percpu=True)
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
        own = [it for index, it in enumerate(times) if index in allowed] or times
        busy = sum(it.user + it.nice + it.system + getattr(it, "steal", 0) for it in own)
        ours = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in (os.getpid(), *workers))
        return cls(time.perf_counter(), len(own), busy - ours)


def distortion_of(before: CoreTimes, after: CoreTimes, speed_ups: Sequence[float]) -> str | None:
    """Say what has disturbed the rounds between two moments, or return `None` if nothing has."""
    available, taken = (after.clock - before.clock) * after.cores, after.foreign - before.foreign
    if taken > _MOST_FOREIGN_LOAD * available + 2 * _TICK * after.cores:
        return f"other processes took {min(taken / available, 1):.0%} of the cores' time"
    low, middle, high = quantiles(speed_ups, method="inclusive")
    if high - low > _WIDEST_SPREAD * middle:
        return f"the middle half of the rounds' speed-ups ranges from {low:.2f}x to {high:.2f}x"
    return None
