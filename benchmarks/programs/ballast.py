"""This program times a split step of a model that carries something large, beside the same model without it."""

import json
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

import abreast

from ..measures import times_of_steps
from ..processes import family_of, total_pss
from ..workloads import WORKLOADS

MLP = WORKLOADS["mlp"]
EARLIER_CALLS = 1000


class Carrier(nn.Module):
    """The MLP with a small buffer and a small argument that it reads, and maybe a list that it appends to."""

    def __init__(self) -> None:
        super().__init__()
        self.body = MLP.model()
        self.register_buffer("table", torch.ones(10))
        self.history: list[Tensor] | None = None

    def forward(self, x: Tensor, settings: dict[str, float]) -> Tensor:
        y = self.body(x) * self.table[:10] * settings["scale"]
        if self.history is not None:
            self.history.append(y.detach().mean())
        return y


def words(count: int) -> dict[str, int]:
    return {f"word{index}": index for index in range(count)}


CASES: dict[str, Callable[[Carrier, dict], object]] = {
    "an unread NumPy array of 256 MB": lambda model, _: setattr(model, "array", np.ones(256_000_000 // 8)),
    "an unread vocabulary of a million words": lambda model, _: setattr(model, "vocabulary", words(1_000_000)),
    "a constant buffer of 512 MB": lambda model, _: setattr(model, "table", torch.ones(512_000_000 // 4)),
    "a dict argument of 10,000 entries": lambda _, settings: settings.update(words(10_000)),
    f"a list that {EARLIER_CALLS:,} calls have appended to": lambda model, _: setattr(model, "history", []),
}


def prepare(load: Callable[[Carrier, dict], object], replicas: int) -> tuple[Carrier, Callable[[], object], int]:
    """Return a parallelized model, its step, and the bytes that all processes have grown by after a few steps."""
    before = total_pss(family_of(os.getpid()))
    model, settings, (inputs, labels) = Carrier(), {"scale": 1.0}, MLP.batch()
    load(model, settings)
    call = partial(model, settings=settings)
    # A process's first optimizer sets an environment variable, for which the next model would start a new fork server.
    step = MLP._replace(loss=lambda _, x, y: MLP.loss(call, x, y)).step(model, inputs, labels)
    abreast.parallelize(model, replicas)
    with torch.no_grad():
        for _ in range(0 if model.history is None else EARLIER_CALLS):
            call(inputs[:replicas])
    for _ in range(3):
        step()
    return model, step, total_pss(family_of(os.getpid())) - before


def measure(name: str, bare_step: Callable[[], object], bare_size: int, replicas: int, rounds: int) -> dict:
    model, step, size = prepare(CASES[name], replicas)
    times = times_of_steps({"with": step, "without": bare_step}, rounds, name)
    abreast.release(model)
    return {"times": times, "bytes": size - bare_size}


def main() -> None:
    warnings.simplefilter("error", abreast.NotSplitWarning)
    replicas, rounds = map(int, sys.argv[1:])
    _, step, _ = prepare(lambda *_: None, replicas)
    *_, size = kept = prepare(lambda *_: None, replicas)  # The first has paid for what a process needs only once.
    print(json.dumps({name: measure(name, step, size, replicas, rounds) for name in CASES}))
    abreast.release(kept[0])


if __name__ == "__main__":
    main()
