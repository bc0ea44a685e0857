"""`profile` measures whether splitting speeds a model up on this machine, and with how many replicas."""

import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from tqdm import tqdm

from .._api import device_of
from .._batch.tree import flatten, map_tensors
from .._engine import Engine
from .._errors import CannotSplit, NotSplitWarning
from .._options import Options
from .._torch.devices import gpus, resolve
from .._torch.phases import recorded
from .._torch.rng import Rewind
from .._workers.local_launcher import LocalLauncher
from . import plotting
from .copying import private_copy
from .noise import CoreTimes, distortion_of
from .tables import Report
from .timings import ACCOUNTS, Timing, spans_of

_LEAST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 5, 200, 3.0
_WORTH_IT = 1.02
"""A smaller gain is within the noise, and not worth more processes."""


@dataclass(frozen=True, repr=False)
class Profile(Report):
    """What `profile` has measured. It prints as a table, in a terminal and in a notebook."""

    model: str
    timings: tuple[Timing, ...]
    """The plain model's, then those of more and more replicas."""
    reason: str | None = None
    """Why such a call would run whole and the way out, or `None` if it was split."""
    chosen: int | None = None
    """The number of replicas that `devices=None` gives such a call."""
    choice: str | None = None
    """Why it does."""
    distortion: str | None = None
    """Why the timings are not to be trusted, or `None` if the machine was quiet."""

    @property
    def best(self) -> int:
        """The number of replicas to pass to `parallelize`. It is 1 if the plain model is as fast as any."""
        return self._best().replicas

    def _best(self) -> Timing:
        fastest = max(timing.speed_up for timing in self.timings)
        return next(timing for timing in self.timings if timing.speed_up * _WORTH_IT >= fastest)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the speed-ups, and one step of the fastest split. Returns the figure, and saves it to `path`."""
        shown = max(self.timings[1:] or self.timings, key=lambda timing: timing.speed_up)
        figure = plotting.draw(self._headline().partition(": ")[0].rstrip("."), self.timings, shown)
        if path is not None:
            figure.savefig(path)
        return figure

    def _headline(self) -> str:
        if self.reason is not None:
            return f"{self.model} would run whole: {self.reason}"
        if (best := self._best()).replicas == 1:
            return f"The plain {self.model} is fastest here: splitting this batch gains nothing."
        return (
            f"{self.model} is fastest with {best.replicas} replicas, at {best.speed_up:.2f}x the plain model's speed."
        )

    def _table(self) -> list[list[str]]:
        rows = [
            [
                "plain" if timing.replicas == 1 else str(timing.replicas),
                *(f"{timing.seconds * 1e3:,.1f} ms", f"{timing.speed_up:.2f}x", f"{timing.memory / 1e6:,.0f} MB"),
                *(f"{part:.0%}" if timing.replicas > 1 else "" for part in timing.where.values()),
                "<- devices=None" if timing.replicas == self.chosen else "",
            ]
            for timing in self.timings
        ]
        return [["replicas", "step", "speed-up", "memory", *ACCOUNTS, ""], *rows]

    def _notes(self) -> list[str]:
        notes = [f"With devices=None, {self.choice}."] if self.choice else []
        if self.distortion is not None:
            notes.append(f"These timings may be distorted: {self.distortion}. Profile again on a quiet machine.")
        return notes


def profile(model: nn.Module, /, *args: Any, **kwargs: Any) -> Profile:
    """Time `model(*args, **kwargs)` and its backward pass, plain and with 2, 4, 8, ... replicas on this machine.

    Under `torch.no_grad()` it times the call alone. It works on copies, and leaves the model, the arguments and the
    random generators as they are. For a parallelized model, it uses its `in_dims`, `out_dims` and `verify`.
    """
    model_device, name, parallelized = device_of(model, "profile"), type(model).__name__, Engine.of(model)
    devices = resolve(None, model_device)
    options = parallelized.options if parallelized else Options()
    step = _stepper(args, kwargs, model_device)
    try:
        with Rewind(model_device):
            step(plain := private_copy(model))
    except CannotSplit as obstacle:
        raise TypeError(f"profile() works on a copy of {name}, but {obstacle}") from None

    with Engine(private_copy(model), LocalLauncher.of(devices), options, chooses=True) as engine:
        choice = engine.choice_for(args, kwargs)
    devices *= 2 if len(devices) == 1 else 1
    powers = [2**power for power in range(1, len(devices).bit_length())]
    counts, distortions = sorted({*powers, len(devices), choice.replicas} - {1}), list[str]()
    progress = tqdm(desc=f"Timing {name}", total=1 + len(counts), unit="set-up", leave=False)
    with Rewind(model_device), progress, warnings.catch_warnings():
        warnings.simplefilter("ignore", NotSplitWarning)
        plain_seconds, plain_memory, timings, reason = [step(plain)], _memory(model_device, ()), [], None
        for count in counts:
            progress.update()
            progress.set_postfix_str(f"{count} replicas")
            twin = private_copy(model)
            with Engine(twin, LocalLauncher.of(devices[:count]), options) as engine:
                step(twin)
                if (reason := engine.status().last_reason) is not None or len(engine.status().last_shares) < count:
                    break
                timings.append(_time(step, plain, twin, engine, plain_seconds, distortions))
    timings.insert(0, Timing(1, median(plain_seconds), 1.0, plain_memory))
    return Profile(name, tuple(timings), reason, *choice, next(iter(distortions), None))


def _stepper(args: tuple[Any, ...], kwargs: dict[str, Any], model_device: torch.device) -> Callable[[nn.Module], float]:
    def now() -> float:
        if model_device.type != "cpu":
            torch.accelerator.synchronize(model_device)
        return time.perf_counter()

    def step(model: nn.Module) -> float:
        """Take one step, and return its seconds."""
        own_args, own_kwargs = map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad).clone(), (args, kwargs))
        model.zero_grad()
        start = now()
        leaves, _ = flatten(model(*own_args, **own_kwargs))
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        # A model that returns a loss is trained through that alone.
        if roots := [output for output in outputs if not output.ndim] or outputs:
            torch.autograd.backward(roots, [root.detach() if root.ndim else torch.ones_like(root) for root in roots])
        return now() - start

    return step


def _time(
    step: Callable[[nn.Module], float],
    plain: nn.Module,
    twin: nn.Module,
    engine: Engine,
    plain_seconds: list[float],
    distortions: list[str],
) -> Timing:
    """Time the plain model and its parallelized twin in turns, since a machine's speed drifts."""
    rounds: list[tuple[float, float]] = []
    typical, pids = [], engine.status().worker_pids
    before = CoreTimes.now(pids)
    while len(rounds) < _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and sum(map(sum, rounds)) < _ENOUGH_SECONDS):
        theirs = step(plain)
        with recorded() as lanes:
            ours, stop = step(twin), time.perf_counter()
        rounds.append((theirs, ours))
        typical.append((ours, spans_of(lanes, stop - ours, stop)))
    if distortion := distortion_of(before, CoreTimes.now(pids), [theirs / ours for theirs, ours in rounds]):
        distortions.append(distortion)
    plain_seconds += [theirs for theirs, _ in rounds]
    seconds, spans = sorted(typical)[len(typical) // 2]

    status = engine.status()
    plain.zero_grad()
    spare = sum(tensor.nbytes for tensor in plain.parameters())
    memory = _memory(status.devices[0], status.worker_pids) - spare
    return Timing(len(status.devices), seconds, median(theirs / ours for theirs, ours in rounds), memory, spans)


def _memory(model_device: torch.device, workers: tuple[int, ...]) -> int:
    """Return the bytes in use, with a shared page counted once. The heap still holds most of the last step's."""
    if model_device.type != "cpu":
        return int(gpus.memory_reserved(model_device))
    processes = map(psutil.Process, (os.getpid(), *workers))
    if psutil.LINUX:
        return sum(process.memory_full_info().pss for process in processes)
    return sum(process.memory_info().rss for process in processes)
