"""The local launcher runs replica 0 in the caller, and starts a process on this machine for each further device."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from .._system.limits import require_memory, usable_cores
from .._torch.devices import gpus
from .._transport.distributed.transport import DistributedTransport
from .._transport.interface import Endpoint, Transport
from .._transport.shared_memory.parameters import (
    look_for_exports,
    make_private,
    move_to_shared_memory,
    share_large_buffers,
)
from .._transport.shared_memory.transport import SharedMemoryTransport
from .fork_client import ForkServerLease
from .launcher import Launcher, Worker
from .process import local_worker, start_by_exec

_IMPORT_BYTES = 120_000_000
"""A process that imports torch takes at least this much."""

_WORKER_BYTES = 12_000_000
"""A forked worker takes at least this much, once it has run a step."""


@dataclass
class LocalLauncher(Launcher):
    """The `Launcher` for CPU cores and for this machine's GPUs. The model's own device comes first."""

    devices: tuple[torch.device, ...]
    transport: type[Transport]
    _leases: list[ForkServerLease] = field(default_factory=list, init=False, repr=False, compare=False)
    """A lease keeps the fork server between two pools, so that lost workers are replaced at once."""

    def __post_init__(self) -> None:
        self.model_device, self.caller_has_rows = self.devices[0], True

    @classmethod
    def of(cls, devices: Sequence[torch.device]) -> "LocalLauncher":
        return cls(tuple(devices), SharedMemoryTransport if devices[0].type == "cpu" else DistributedTransport)

    def first(self, replicas: int) -> "LocalLauncher":
        """Return a launcher for only so many of the devices."""
        return replace(self, devices=self.devices[:replicas])

    @cached_property
    def _cores(self) -> int:
        return usable_cores()

    def endpoint(self) -> Endpoint:
        count, has_gpus = len(self.devices), self.model_device.type != "cpu"
        are_distinct = len(set(self.devices)) == count > 1  # NCCL refuses a GPU that is listed twice.
        return Endpoint(0, count - 1, True, self.model_device, has_gpus=has_gpus, tries_nccl=are_distinct)

    def threads(self, replicas: int) -> tuple[int, int]:
        each = max(1, min(self._cores, torch.get_num_threads()) // replicas)
        return each, each

    @property
    def _forks(self) -> bool:
        """Each GPU's worker needs an environment of its own, and macOS's libraries do not survive a fork."""
        return sys.platform == "linux" and self.model_device.type == "cpu"

    def adopt_parameters(self, tensors: Sequence[Tensor], buffers: Sequence[Tensor], is_first: bool) -> None:
        if self.transport is SharedMemoryTransport:
            if is_first:  # It is too slow for a program that replaces its weights in every step.
                look_for_exports(tensors)
            move_to_shared_memory(tensors)
            share_large_buffers(buffers)

    def release_parameters(self, tensors: Iterable[Tensor]) -> None:
        if self.transport is SharedMemoryTransport:
            make_private(tensors)

    def release(self) -> None:
        while self._leases:
            self._leases.pop().end()

    def start(self) -> list[Worker]:
        count, workers = len(self.devices) - 1, list[Worker]()
        needed = _IMPORT_BYTES + count * _WORKER_BYTES if self._forks else count * _IMPORT_BYTES
        require_memory(needed, f"for {count} workers", "Use fewer replicas.")
        server = self._lease().server if self._forks else None
        with ExitStack() as on_failure:
            for rank, device in enumerate(self.devices[1:], 1):
                start = server.fork if server else partial(start_by_exec, self._variables(device))
                workers.append(worker := local_worker(rank, partial(start, str(self.model_device))))
                on_failure.callback(worker.process.join)
                on_failure.callback(worker.kill)
            on_failure.pop_all()
        return workers

    def _lease(self) -> ForkServerLease:
        lease = ForkServerLease.for_environment(os.environ | self._variables(self.model_device))
        self.release()
        self._leases.append(lease)
        return lease

    def _variables(self, device: torch.device) -> dict[str, str]:
        variables = {"OMP_NUM_THREADS": str(self.threads(len(self.devices))[1])}
        if device != self.model_device:
            variables["CUDA_VISIBLE_DEVICES"] = swapped_gpus(self.model_device.index, device.index)
        return variables


def swapped_gpus(models: int, own: int) -> str:
    """Return the visible GPUs, in an order that gives a worker's own the number of the model's.

    So `self.device`, or any other way of naming the model's GPU, means each replica's own. The others stay visible,
    which NCCL needs to find the fast paths between them.
    """
    names = _visible_gpus()
    if max(models, own) >= len(names):
        raise RuntimeError(
            f"GPU {max(models, own)} cannot be named to a worker, since CUDA_VISIBLE_DEVICES has been shortened after "
            "CUDA started. Set it before torch first uses a GPU."
        )
    names[models], names[own] = names[own], names[models]
    return ",".join(names)


def _visible_gpus() -> list[str]:
    """Name the GPUs that this process has, if possible by their UUIDs.

    CUDA reads its variables only once, so the numbers in them may by now mean other GPUs. But ROCm takes no such names,
    and a MIG instance goes by another.
    """
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    gpus.init()
    count = min(gpus.device_count(), len(gpus.default_generators))  # The first may follow the changed variable.
    found = list(map(gpus.get_device_properties, range(count)))
    if torch.version.hip or "MIG-" in listed or any("MIG" in it.name for it in found):
        return listed.split(",") if listed else list(map(str, range(len(found))))
    return [f"GPU-{it.uuid}" for it in found]
