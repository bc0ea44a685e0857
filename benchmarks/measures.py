"""The measurements. Speeds on a shared machine drift, so each compares contestants round by round."""

import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from .contestants import PATIENCE, Contestant, start_all

TURN_SECONDS = 0.3
TURN_SECONDS_IN_PROCESS = 0.05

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


def take_turns(turns: dict[str, Callable[[], float]], rounds: int, label: str, deadline: float = math.inf) -> Rounds:
    """Call each function once in each round. A different one goes first each time.

    There are fewer rounds if another would end after `deadline`, which is a reading of `time.monotonic`.
    """
    names, figures, start = list(turns), {name: [] for name in turns}, time.monotonic()
    for round_number in tqdm(range(rounds), label, leave=False, disable=None):
        if round_number and (now := time.monotonic()) + (now - start) / round_number > deadline:
            break
        first = round_number % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(0.02)  # Until the last contestant's threads have stopped spinning.
            figures[name].append(turns[name]())
    return figures


@contextmanager
def started(
    names: list[str], workload: str, cores: int, inference: bool = False, gpus: Sequence[int] = ()
) -> Iterator[dict[str, Contestant]]:
    with ExitStack() as stack:
        contestants = {name: Contestant(name, workload, cores, inference, gpus) for name in names}
        start_all(contestants.values(), stack)
        yield contestants


def times_of(contestants: dict[str, Contestant], rounds: int, label: str, steps: int = 0) -> Rounds:
    """Each turn has so many `steps`, by default as many as fit."""
    warm_up = [contestant.time(2) for contestant in contestants.values()]
    steps = steps or max(1, round(TURN_SECONDS / statistics.median(warm_up)))
    return take_turns({name: partial(it.time, steps) for name, it in contestants.items()}, rounds, label)


def step_times(
    names: list[str], workload: str, cores: int, rounds: int, inference: bool = False, gpus: Sequence[int] = ()
) -> Rounds:
    with started(names, workload, cores, inference, gpus) as contestants:
        return times_of(contestants, rounds, f"{workload}, {'inference' if inference else 'training'}")


def times_of_steps(steps: dict[str, Callable[[], object]], rounds: int, label: str) -> Rounds:
    """Time functions of this process."""

    def turn(step: Callable[[], object], count: int) -> float:
        for _ in range(count // 4):  # Not timed: it refills the caches, which matters only if steps are short.
            step()
        start = time.perf_counter()
        for _ in range(count):
            step()
        return (time.perf_counter() - start) / count

    counts = {name: round(TURN_SECONDS_IN_PROCESS / min(turn(it, 1) for _ in range(3))) for name, it in steps.items()}
    return take_turns({name: partial(turn, it, max(1, counts[name])) for name, it in steps.items()}, rounds, label)


def launch_times(names: list[str], workload: str, cores: int, rounds: int) -> Rounds:
    """Seconds from starting the processes to the end of their first step."""

    def launch(name: str) -> float:
        start = time.perf_counter()
        with Contestant(name, workload, cores):
            return time.perf_counter() - start

    return take_turns({name: partial(launch, name) for name in names}, rounds, "launch")


class Memory(NamedTuple):
    peak: int
    between_steps: int


def memory(name: str, workload: str, cores: int) -> Memory:
    with Contestant(name, workload, cores) as contestant:
        return memory_of(contestant)


def memory_of(contestant: Contestant, steps: int = 10) -> Memory:
    return Memory(peak_memory(contestant, steps), contestant.memory())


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


def report_of(module: str, *arguments: object, checkout: Path | None = None) -> Any:
    """What one of the programs in `programs/` prints as JSON, if need be with the abreast in another checkout."""
    variables = os.environ | ({"PYTHONPATH": str(checkout / "src")} if checkout else {})
    command = [sys.executable, "-m", f"benchmarks.programs.{module}", *map(str, arguments)]
    output = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=variables, stdout=subprocess.PIPE, check=True, timeout=PATIENCE
    )
    return json.loads(output.stdout)
