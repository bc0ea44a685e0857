"""`Status` is what `abreast.status` returns."""

from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Status:
    """A report of how a parallelized model is set up, and how its calls have run so far."""

    devices: tuple[torch.device, ...]
    """One for each replica, or with `devices=None`, for each that is on offer. Replica 0 runs in the calling process,
    except on a cluster."""
    worker_pids: tuple[int, ...] = ()
    """The other replicas' processes. Empty between the loss of a worker and the next split call, and with
    `devices=None` before the first."""
    split_calls: int = 0
    whole_calls: int = 0
    """The number of calls that ran whole, including those for which the plain model was chosen."""
    last_shares: tuple[int, ...] = ()
    """The rows that each replica got in the last call. One number if it ran whole, and none if it had no rows."""
    last_reason: str | None = None
    """Why the last call ran whole, or why most of the recent work has bypassed the model. Otherwise `None`."""
    last_split_fraction: float = field(default=0.0, compare=False)
    """The part of the last call's arithmetic that was divided among the replicas. It is 0 for a call that ran whole,
    and 1 with `verify=False`, under which nothing is counted. While most of the work bypasses the model, that
    counts as undivided."""
    bypassed_fraction: float = field(default=0.0, compare=False)
    """An estimate of the part of the recent work that was done by calling the model's children without the model."""
    last_threads: int = field(default=0, compare=False)
    """The number of threads that each replica had in the last call, or the plain model if it ran whole."""
    last_choice: str | None = field(default=None, compare=False)
    """With `devices=None`, how many replicas were chosen for the last call, and why. Otherwise `None`."""
