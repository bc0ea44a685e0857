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
from .._model.copying import private_copy
from .._options import Options
from .._system.allocator import keep_freed_memory
from .._torch.devices import resolve
from .._torch.phases import recorded
from .._torch.rng import preserved
from .._workers.local_launcher import LocalLauncher
from . import plotting
from .tables import Report
from .timings import ACCOUNTS, Timing, spans_of

_LEAST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 5, 200, 3.0
_WORTH_IT = 1.02
"""A smaller gain is within the noise, and not worth more processes."""


@dataclass(frozen=True, repr=False)
class Profile(Report):
    """This is what `profile` has measured. It prints as a table, in a terminal and in a notebook."""

    model: str
    timings: tuple[Timing, ...]
    """The plain model's, then those of more and more replicas."""
    reason: str | None = None
    """Why such a call would run whole and the way out, or `None` if it was split."""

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
            ]
            for timing in self.timings
        ]
        return [["replicas", "step", "speed-up", "memory", *ACCOUNTS], *rows]


def profile(model: nn.Module, /, *args: Any, **kwargs: Any) -> Profile:
    """Time `model(*args, **kwargs)` and its backward pass, plain and with 2, 4, 8, ... replicas on this machine.

    Under `torch.no_grad()` it times the call alone. It works on copies, and leaves the model, the arguments and the
    random generators as they are. For a parallelized model, it uses its `in_dims`, `out_dims` and `verify`.
    """
    model_device, name, parallelized = device_of(model, "profile"), type(model).__name__, Engine.of(model)
    devices = resolve(None, model_device)
    devices *= 2 if len(devices) == 1 else 1
    counts = sorted({*(2**power for power in range(1, len(devices).bit_length())), len(devices)})
    keep_freed_memory()  # For the plain model too, so that the speed-up is that of the split alone.
    step = _stepper(args, kwargs, model_device)
    try:
        with preserved(model_device):
            step(plain := private_copy(model))
    except CannotSplit as obstacle:
        raise TypeError(f"profile() works on a copy of {name}, but {obstacle}") from None

    progress = tqdm(desc=f"Timing {name}", total=1 + len(counts), unit="set-up", leave=False)
    with preserved(model_device), progress, warnings.catch_warnings():
        warnings.simplefilter("ignore", NotSplitWarning)
        plain_seconds, plain_memory, timings, reason = [step(plain)], _memory(model_device, ()), [], None
        for count in counts:
            progress.update()
            progress.set_postfix_str(f"{count} replicas")
            twin, options = private_copy(model), parallelized.options if parallelized else Options()
            with Engine(twin, LocalLauncher.of(devices[:count]), options) as engine:
                step(twin)
                if (reason := engine.status().last_reason) is not None or len(engine.status().last_shares) < count:
                    break
                timings.append(_time(step, plain, twin, engine, plain_seconds))
    return Profile(name, (Timing(1, median(plain_seconds), 1.0, plain_memory), *timings), reason)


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
    step: Callable[[nn.Module], float], plain: nn.Module, twin: nn.Module, engine: Engine, plain_seconds: list[float]
) -> Timing:
    """Time the plain model and its parallelized twin in turns, since a machine's speed drifts."""
    rounds: list[tuple[float, float]] = []
    typical = []
    while len(rounds) < _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and sum(map(sum, rounds)) < _ENOUGH_SECONDS):
        theirs = step(plain)
        with recorded() as lanes:
            ours, stop = step(twin), time.perf_counter()
        rounds.append((theirs, ours))
        typical.append((ours, spans_of(lanes, stop - ours, stop)))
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
        return torch.cuda.memory_reserved(model_device)
    processes = map(psutil.Process, (os.getpid(), *workers))
    if psutil.LINUX:
        return sum(process.memory_full_info().pss for process in processes)
    return sum(process.memory_info().rss for process in processes)
