"""These stages time one workload's contestants within a deadline. One that fails or hangs does not stop the others."""

import math
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from ..contestants import Contestant, ContestantError, NoAnswerError
from ..measures import TURN_SECONDS, Ratio, Rounds, take_turns
from .budget import Slot
from .machine import Machine
from .rows import Row, cause_in

_PART_FOR_TURNS = 0.4
"""So much of a slot's length is kept for the turns, however long the processes take to start."""
_SECONDS_FOR_ENDING = 2
_LEAST_SECONDS_FOR_A_TURN = 10


class Racer:
    """A racer is a contestant that turns its own failure into a row, and sits out the remaining rounds."""

    def __init__(self, name: str, workload: str, cores: int, log: Path, **options: Any) -> None:
        self._log, self._file, self._stack = log, log.open("wb"), ExitStack()
        self._stack.enter_context(self._file)
        self.contestant = Contestant(name, workload, cores, log=self._file, **options)
        self.failure: str | None = None
        self._steps = 2

    def start(self, deadline: float) -> None:
        self._attempt(lambda: self._stack.enter_context(self.contestant), "its first step", deadline)

    def turn(self, patience: float, deadline: float) -> float:
        """Return the seconds of a step, or NaN. A turn that `deadline` ends before `patience` does is no failure."""
        if self.failure or (now := time.monotonic()) >= deadline:
            return math.nan
        seconds = self._attempt(lambda: self.contestant.time(self._steps), "a turn", now + patience, deadline)
        if seconds is None:
            return math.nan
        self._steps = max(1, round(TURN_SECONDS / seconds))
        return seconds

    def _attempt(self, action: Callable[[], Any], what: str, due: float, deadline: float = math.inf) -> Any:
        self.contestant.deadline, seconds = min(due, deadline), due - time.monotonic()
        try:
            return action()
        except NoAnswerError:
            if due <= deadline:
                self.failure = f"it hangs or is slow: {what} took over {seconds:.0f} s ({self._log.name})"
        except ContestantError:
            self.failure = cause_in(self._log)
        self.end(0)
        return None

    def end(self, seconds: float = _SECONDS_FOR_ENDING) -> None:
        self.contestant.deadline = time.monotonic() + seconds
        self._stack.close()


def race(racers: dict[str, Racer], rounds: int, label: str, slot: Slot) -> Rounds:
    """Start the racers together, and give them turns until the slot ends. A turn that was not finished is NaN."""
    for_turns = _PART_FOR_TURNS * (slot.end - slot.start)
    patience = max(_LEAST_SECONDS_FOR_A_TURN, for_turns)
    try:
        with ThreadPoolExecutor(len(racers)) as threads:
            list(threads.map(lambda racer: racer.start(slot.limit - for_turns), racers.values()))
        deadline = min(slot.limit, max(slot.end, time.monotonic() + for_turns)) - _SECONDS_FOR_ENDING
        turns = {name: partial(racer.turn, patience, deadline) for name, racer in racers.items()}
        for warm_up in turns.values():
            warm_up()
        return take_turns(turns, rounds, label, deadline)
    finally:
        with ThreadPoolExecutor(len(racers)) as threads:
            list(threads.map(Racer.end, racers.values()))


def speed(times: list[float], against: list[float]) -> str:
    """Return the speed of one contestant against another, over the rounds that both have finished."""
    pairs = [(other, own) for other, own in zip(against, times, strict=True) if not math.isnan(other + own)]
    if len(pairs) < 2:
        return f"{pairs[0][0] / pairs[0][1]:.2f}" if pairs else ""
    return str(Ratio.of(*map(list, zip(*pairs, strict=True))))


def rows_of(stage: str, subject: str, racers: dict[str, Racer], times: Rounds, rounds: int, note: str) -> list[Row]:
    """Return a row for each racer. `note` goes into that of each but the plain model."""
    times = {name: [math.nan] * len(it) if racers[name].failure else it for name, it in times.items()}
    rows = []
    for name, racer in racers.items():
        finished, answer = [it for it in times[name] if not math.isnan(it)], racer.contestant.last_answer
        if not finished:
            result = racer.failure or "not timed: the time ran out after its first step"
            rows.append(Row(stage, subject, result, bool(racer.failure), name))
            continue
        notes = [f"{rounds} rounds" if len(finished) == rounds else f"cut short to {len(finished)} of {rounds} rounds"]
        if answer.replicas:
            notes.append(f"{answer.replicas} replicas" if answer.replicas > 1 else "it chose the plain model")
        if note and name != "plain":
            notes.append(note)
        rows.append(
            Row(
                stage,
                subject,
                "; ".join(notes),
                contestant=name,
                milliseconds=f"{median(finished) * 1e3:.2f}",
                against_plain="" if name == "plain" else speed(times[name], times["plain"]),
                abreast_against_it="" if name == "abreast" else speed(times["abreast"], times[name]),
                megabytes=f"{answer.gpu_bytes / 1e6:.1f}" if answer.gpu_bytes else "",
            )
        )
    return rows


def _log(logs: Path, *words: str) -> Path:
    return logs / f"{re.sub(r'[^a-z0-9]+', '-', ' '.join(words).lower())}.log"


def on_gpus(
    workload: str, gpus: list[int], rows_each: int, machine: Machine, rounds: int, logs: Path, slot: Slot
) -> list[Row]:
    """Compare training on the GPUs. A single GPU is used twice, and the plain model gets the whole batch on one."""
    gpus = gpus * 2 if len(gpus) == 1 else gpus
    peers = ["DDP", *["DDP + SyncBatchNorm"] * ("resnet" in workload), "DataParallel"]
    left_out, batch = peers if machine.is_simulated else [], rows_each * len(gpus)
    racers = {
        name: Racer(name, workload, machine.cores, _log(logs, "gpus", workload, name), gpus=gpus, rows=batch)
        for name in ("abreast", "plain", "drop-in", *peers)
        if name not in left_out
    }
    stage, subject = f"GPUs {gpus}", f"{workload}, {batch} rows"
    note = "replicas share a GPU, so this shows overhead and is no speed-up" * (len(set(gpus)) < len(gpus))
    rows = rows_of(stage, subject, racers, race(racers, rounds, workload, slot), rounds, note)
    return rows + [Row(stage, subject, "not run: it needs real GPUs", contestant=name) for name in left_out]


def on_cores(workload: str, cores: int, rounds: int, logs: Path, slot: Slot) -> list[Row]:
    """Compare training on the cores."""
    entries = {name: (name, cores) for name in ("abreast", "devices=None", "plain", "DDP")} | {"one core": ("plain", 1)}
    racers = {
        it: Racer(name, workload, count, _log(logs, "cores", workload, it)) for it, (name, count) in entries.items()
    }
    return rows_of(f"{cores} cores", workload, racers, race(racers, rounds, workload, slot), rounds, note="")
