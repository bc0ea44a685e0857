"""Reading the `devices` argument."""

from collections.abc import Sequence
from numbers import Integral

import torch

from ._machine.cores import usable_cores

Devices = int | Sequence[int | str | torch.device] | None

_CPU = torch.device("cpu")
_FORMS = "Pass None for one replica a core, a count such as 2, or a list such as ['cpu', 'cpu']."


def resolve(devices: Devices) -> tuple[torch.device, ...]:
    """One device for each replica."""
    if devices is None:
        return (_CPU,) * usable_cores()
    if isinstance(devices, Integral) and not isinstance(devices, bool):
        resolved = (_CPU,) * int(devices)
    elif isinstance(devices, Sequence) and not isinstance(devices, str | bytes):
        resolved = tuple(map(_one_device, devices))
    else:
        raise TypeError(f"devices={devices!r} is neither a count nor a list of devices. {_FORMS}")
    if not resolved:
        raise ValueError(f"devices={devices!r} leaves no replica to run the model. {_FORMS}")
    return resolved


def _one_device(name: int | str | torch.device) -> torch.device:
    try:
        is_cpu = not isinstance(name, int) and torch.device(name).type == "cpu"
    except (RuntimeError, TypeError):
        raise ValueError(f"devices holds {name!r}, which is not a device. {_FORMS}") from None
    if not is_cpu:
        shown = f"{name!r}, a GPU index" if isinstance(name, int) else repr(name)
        raise ValueError(f"devices holds {shown}, but parallelize() runs on CPU cores only. {_FORMS}")
    return _CPU
