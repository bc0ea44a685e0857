"""The measurements. Speeds on a shared machine drift, so each compares contestants round by round."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from .contestants import PATIENCE, Contestant

TURN_SECONDS = 0.3

Rounds = dict[str, list[float]]
"""Each contestant's figure in each round."""


class Ratio(NamedTuple):
    median: float
    low: float
    high: float
    """The quartiles."""

    @classmethod
    def of(cls, numerators: list[float], denominators: list[float]) -> "Ratio":
        ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        return cls(median, low, high)

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f}-{self.high:.2f})"


def in_turns(names: list[str], round_number: int) -> list[str]:
    """A different one goes first in each round."""
    start = round_number % len(names)
    return names[start:] + names[:start]


def step_times(
    names: list[str], workload: str, cores: int, rounds: int, inference: bool = False, gpus: Sequence[int] = ()
) -> Rounds:
    times: Rounds = {name: [] for name in names}
    label = f"{workload}, {'inference' if inference else 'training'}"
    with ExitStack() as stack:
        contestants = {name: Contestant(name, workload, cores, inference, gpus) for name in names}
        with ThreadPoolExecutor(cores) as starters:
            list(starters.map(stack.enter_context, contestants.values()))
        warm_up = [contestant.time(2) for contestant in contestants.values()]
        steps = max(1, round(TURN_SECONDS / statistics.median(warm_up)))
        for round_number in tqdm(range(rounds), label, leave=False, disable=None):
            for name in in_turns(names, round_number):
                time.sleep(0.02)  # Until the last contestant's threads have stopped spinning.
                times[name].append(contestants[name].time(steps))
    return times


def launch_times(names: list[str], workload: str, cores: int, rounds: int) -> Rounds:
    """Seconds from starting the processes to the end of their first step."""
    times: Rounds = {name: [] for name in names}
    for round_number in tqdm(range(rounds), "launch", leave=False, disable=None):
        for name in in_turns(names, round_number):
            start = time.perf_counter()
            with Contestant(name, workload, cores):
                times[name].append(time.perf_counter() - start)
    return times


class Memory(NamedTuple):
    peak: int
    between_steps: int


def memory(name: str, workload: str, cores: int) -> Memory:
    """Bytes over 20 steps. Each contestant runs alone, or it would share the pages of torch's libraries."""
    with Contestant(name, workload, cores) as contestant:
        return Memory(peak_memory(contestant, 20), contestant.memory())


def peak_memory(contestant: Contestant, steps: int) -> int:
    contestant.ask(steps)
    samples = []
    while not contestant.has_answered(within=0.01):
        samples.append(contestant.memory())
    contestant.answer()
    return max([contestant.memory(), *samples])


class FirstStep(NamedTuple):
    """The first step against later ones."""

    time: float
    peak_memory: float


def first_step(name: str, workload: str, cores: int) -> FirstStep:
    """Sampling the memory slows a step down, so it has a run of its own."""
    figures = []
    for measure in (Contestant.time, peak_memory):
        with Contestant(name, workload, cores, is_cold=True) as contestant:
            contestant.wait_until_idle()
            first, *later = (measure(contestant, 1) for _ in range(8))
        figures.append(first / statistics.median(later))
    return FirstStep(*figures)


def report_of(module: str, *arguments: str) -> Any:
    """What one of this package's programs prints as JSON."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    output = subprocess.run(
        command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True, timeout=PATIENCE
    )
    return json.loads(output.stdout)
