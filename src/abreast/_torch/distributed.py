"""torch's private names for process groups that are not registered."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor


def gloo_backend(store: Any, rank: int, size: int, host: str, interface: str | None, timeout: timedelta) -> Any:
    """Return a Gloo backend that listens only at `host`, or on `interface`.

    The public constructor would take the machine's host name.
    """
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(interface=interface) if interface else gloo.create_device(hostname=host)]
    options._timeout, options._threads = timeout, 1
    return gloo(store, rank, size, options)


def nccl_backend(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Return an NCCL backend with torch's default options, which are those that DDP runs on."""
    nccl: Any = torch.distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    return nccl(store, rank, size, options)


def coalesced(backend: Any, transfer: Callable[..., Any], tensors: Sequence[tuple[Tensor, int]]) -> Any:
    """Send or receive tensors, each with its peer, as one operation of the backend's own communicator."""
    backend._start_coalescing()
    try:
        for tensor, rank in tensors:
            transfer([tensor], rank, 0)
    finally:
        work = backend._end_coalescing()
    return work


def all_gather_into(backend: Any, flat: Tensor, own: Tensor) -> Any:
    return backend._allgather_base(flat, own, torch._C._distributed_c10d.AllgatherOptions())
