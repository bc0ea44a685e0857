"""Parses the arguments that name devices, and makes a device current."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any

import torch

from .._system.limits import usable_cores

Device = int | str | torch.device
Devices = int | Sequence[Device] | None

GPU = os.environ.get("ABREAST_GPU_TYPE", "cuda")
"""The device type of GPUs. The variable is for the tests, since torch lets no simulated device be named cuda."""

gpus: Any = getattr(torch, GPU)

_CPU = torch.device("cpu")
_FORMS = "Pass None for all that there are, a count such as 2, or a list such as ['cpu', 'cpu'] or [0, 1]."


def resolve(devices: Devices, home: torch.device) -> tuple[torch.device, ...]:
    """Return one device for each replica of a model that is on `home`, with `home` first."""
    if devices is None or (isinstance(devices, Integral) and not isinstance(devices, bool)):
        resolved = _so_many(devices if devices is None else max(0, int(devices)), home)
    elif isinstance(devices, Sequence) and not isinstance(devices, str | bytes):
        resolved = list(map(_one_device, devices))
    else:
        raise TypeError(f"devices={devices!r} is neither a count nor a list of devices. {_FORMS}")
    if not resolved:
        raise ValueError(f"devices={devices!r} leaves no replica to run the model. {_FORMS}")
    if len({device.type for device in resolved}) > 1:
        raise ValueError(f"devices={devices!r} mixes the CPU with GPUs. List only one kind.")
    if home not in resolved:
        raise ValueError(
            f"The model is on {home}, which is not among devices={devices!r}. Call model.to('{resolved[0]}') first."
        )
    resolved.remove(home)
    return home, *resolved


def _so_many(count: int | None, home: torch.device) -> list[torch.device]:
    if home.type == "cpu":
        return [_CPU] * (usable_cores() if count is None else count)
    found = sorted((torch.device(GPU, index) for index in range(gpus.device_count())), key=home.__ne__)
    if count is not None and count > len(found):
        raise ValueError(f"devices={count}, but torch finds {len(found)} GPUs. To use one twice, list it: [0, 0].")
    return found[:count]


def _one_device(name: Device) -> torch.device:
    try:
        is_index = isinstance(name, Integral) and not isinstance(name, bool)
        device = torch.device(GPU, int(name)) if isinstance(name, Integral) and is_index else torch.device(name)
    except (RuntimeError, TypeError):
        raise ValueError(f"devices holds {name!r}, which is not a device. {_FORMS}") from None
    if device.type not in ("cpu", GPU):
        raise ValueError(f"devices holds {name!r}, but parallelize() runs on CPU cores and CUDA GPUs only. {_FORMS}")
    if device.type == GPU and (device.index or 0) >= (count := gpus.device_count()):
        shown = f"{name!r}, a GPU index" if is_index else repr(name)
        raise ValueError(f"devices holds {shown}, but torch finds {count or 'no'} GPUs. {_FORMS}")
    return as_device(device)


def accelerator() -> str | None:
    """Return the type of device that a bare index stands for, or `None` if this machine has no accelerator."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return None if found is None else found.type


def as_device(name: Device | None) -> torch.device:
    """Return a device in the form in which tensors report it. `None` is the current one, and -1 the CPU."""
    if name is None:
        name = accelerator() or _CPU
    elif isinstance(name, Integral) and not isinstance(name, bool):
        if int(name) == -1:
            return _CPU
        if (kind := accelerator()) is None:
            raise RuntimeError(f"Device {name} is a GPU index, but torch finds no GPU. Name a device, such as 'cpu'.")
        name = f"{kind}:{name}"
    if not isinstance(name, str | torch.device):
        raise TypeError(f"{name!r} is not a device. Pass a GPU index, a torch.device or a name such as 'cpu'.")
    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is None:
        current = getattr(torch.get_device_module(device), "current_device", lambda: 0)
        return torch.device(device.type, current())
    return device


def as_devices(names: Iterable[Device]) -> list[torch.device]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{names!r} is not a list of devices. Pass one such as [0, 1] or ['cpu', 'cpu'].")
    return list(map(as_device, names))


def shortest_name(device: torch.device) -> int | torch.device:
    """Return a GPU's bare index, which is how torch's `DataParallel` names it, or else the device."""
    return device.index if device.type == accelerator() else device


def _is_gpu(device: torch.device) -> bool:
    return device.type != "cpu" and device.type == accelerator()  # Asking for that wakes the GPU's driver.


def has_streams(device: torch.device) -> bool:
    return _is_gpu(device) and hasattr(torch.get_device_module(device), "Stream")


@contextmanager
def made_current(device: torch.device, stream: torch.Stream | None = None) -> Iterator[None]:
    """Make a GPU this thread's current one, and `stream` its current stream. Other devices have no such notion."""
    with ExitStack() as stack:
        if _is_gpu(device):
            stack.enter_context(torch.accelerator.device_index(device.index))
        if stream is not None:
            stack.callback(torch.accelerator.set_stream, torch.accelerator.current_stream(device))
            torch.accelerator.set_stream(stream)
        yield


class StreamChain:
    """A chain has a GPU's streams run in the order in which the host has used them, as a worker's one stream does.

    The user's own waits between streams cannot cover the copies that abreast makes on one and reads on another.
    """

    def __init__(self, device: torch.device) -> None:
        self._index, self._last = device.index, torch.accelerator.current_stream(device)

    def add_current(self) -> bool:
        """Have the current stream follow the last, and tell whether it is another."""
        if (stream := torch.accelerator.current_stream(self._index)) == self._last:
            return False
        stream.wait_stream(self._last)
        self._last = stream
        return True
