"""Where a model's replicas run."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch

from .._system.cores import usable_cores
from .._system.memory import require_memory
from .._transport.distributed.groups import open_nccl
from .._transport.distributed.transport import LOOPBACK, OpenGroup
from .monitor import Worker
from .process import WorkerProcess

_WORKER_BYTES = 120_000_000
"""The least that a worker takes, for its import of torch."""


class Launcher(Protocol):
    @property
    def devices(self) -> tuple[torch.device, ...]:
        """One for each replica."""

    @property
    def home(self) -> torch.device:
        """Where the model is, in the caller."""

    @property
    def is_remote(self) -> bool:
        """Whether all replicas are in workers. Otherwise replica 0 is in the caller."""

    @property
    def shares_memory(self) -> bool:
        """Whether the link is shared memory, and not the collective one."""

    @property
    def faster(self) -> OpenGroup | None:
        """The back end to prefer to gloo."""

    def host(self) -> str:
        """The address at which the workers reach the caller."""

    def threads(self, replicas: int) -> tuple[int, int]:
        """For the caller and for each worker, while so many replicas run."""

    def start(self, enlist: Callable[[Worker], None]) -> None:
        """Start the workers, and hand over each as soon as it has to be stopped again."""


@dataclass(frozen=True)
class LocalLauncher:
    """The caller, and a process on this machine for each further device."""

    devices: tuple[torch.device, ...]
    shares_memory: bool
    faster: OpenGroup | None = None
    is_remote = False

    @classmethod
    def of(cls, devices: Sequence[torch.device]) -> "LocalLauncher":
        are_distinct_gpus = len(set(devices)) == len(devices) > 1  # NCCL refuses a GPU that is listed twice.
        return cls(tuple(devices), devices[0].type == "cpu", open_nccl if are_distinct_gpus else None)

    @property
    def home(self) -> torch.device:
        return self.devices[0]

    @cached_property
    def _cores(self) -> int:
        return usable_cores()

    def host(self) -> str:
        return LOOPBACK

    def threads(self, replicas: int) -> tuple[int, int]:
        each = max(1, min(self._cores, torch.get_num_threads()) // replicas)
        return each, each

    def start(self, enlist: Callable[[Worker], None]) -> None:
        workers = len(self.devices) - 1
        require_memory(workers * _WORKER_BYTES, f"for {workers} workers", "Use fewer replicas.")
        for rank, device in enumerate(self.devices[1:], 1):
            variables = {"OMP_NUM_THREADS": str(self.threads(len(self.devices))[1])}
            if device != self.home:
                variables["CUDA_VISIBLE_DEVICES"] = swapped_gpus(self.home.index, device.index)
            enlist(WorkerProcess(rank, variables, None if self.shares_memory else self.home))


def swapped_gpus(home: int, own: int) -> str:
    """The visible GPUs, in an order that gives a worker's own the number of the caller's.

    So `self.device`, or any other way of naming the model's GPU, means each replica's own. The others stay visible,
    which NCCL needs to find the fast paths between them.
    """
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else list(map(str, range(torch.cuda.device_count())))
    names[home], names[own] = names[own], names[home]
    return ",".join(names)
