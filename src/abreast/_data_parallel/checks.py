"""Checks the arguments of the drop-in's public API. Each error names the argument, and what to pass."""

import operator
from collections.abc import Iterable, Mapping, Sized
from numbers import Integral
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._torch.devices import accelerator, as_device

_A_DEVICE = "a GPU index, a torch.device or a name such as 'cpu'"
_DEVICES = "a list of devices, such as [0, 1] or ['cpu', 'cpu']"


def refuse(name: str, value: object, wanted: str) -> NoReturn:
    """Raise the error for an argument of the wrong type."""
    if isinstance(value, type):
        found = f"the class {value.__name__}, not an instance of it"
    else:
        found = repr(value) if isinstance(value, int | float | str | None) else f"of type {type(value).__name__}"
    raise TypeError(f"{name} is {found}. Pass {wanted}.")


def require_module(name: str, value: object) -> None:
    if not isinstance(value, nn.Module):
        refuse(name, value, "a torch.nn.Module")


def require_callable(name: str, value: object) -> None:
    if not callable(value) or (isinstance(value, type) and issubclass(value, nn.Module)):
        refuse(name, value, "a torch.nn.Module")


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        refuse(name, value, "a tensor")


def require_integer(name: str, value: Any, wanted: str = "the number of an axis, such as 0") -> None:
    try:
        operator.index(value)
    except TypeError:
        pass
    else:
        return
    refuse(name, value, wanted)


def require_keywords(name: str, value: object) -> None:
    if not isinstance(value, Mapping):
        refuse(name, value, "a dict of keyword arguments")


def require_sized(name: str, value: object, wanted: str) -> None:
    if isinstance(value, str) or not isinstance(value, Sized):
        refuse(name, value, wanted)


def listed(name: str, values: Any, wanted: str) -> list[Any]:
    """Return the items of any iterable but a string or a mapping."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        refuse(name, values, wanted)
    return list(values)


def listed_tensors(name: str, values: Any) -> list[Tensor]:
    tensors = listed(name, values, "a list of tensors")
    for index, tensor in enumerate(tensors):
        require_tensor(f"{name}[{index}]", tensor)
    return tensors


def require_device_name(name: str, value: object) -> None:
    """Check that `value` could name a device, whether or not this machine has it."""
    if isinstance(value, bool) or not isinstance(value, Integral | str | torch.device | None):
        refuse(name, value, _A_DEVICE)
    try:
        is_valid = bool(torch.device(value)) if isinstance(value, str) else True
    except RuntimeError:
        is_valid = False
    if not is_valid or (isinstance(value, Integral) and int(value) < -1):
        raise RuntimeError(f"{name} is {value!r}, which is not a device. Pass {_A_DEVICE}.")


def checked_device(name: str, value: Any) -> torch.device:
    """Return the device that `value` names, which this machine must have."""
    require_device_name(name, value)
    kind = torch.device(value).type if isinstance(value, str | torch.device) else None
    if kind == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"{name} is {value!r}, but torch finds no GPU. Name another device, such as 'cpu'.")
    device = as_device(value)
    if device.index and device.type == accelerator():
        count = torch.get_device_module(device).device_count()
        if device.index >= count:
            raise RuntimeError(f"{name} is {value!r}, but torch finds {count} GPUs. Pass an index below {count}.")
    return device


def device_names(name: str, values: Any) -> list[Any]:
    """Return a list of what could name devices, whether or not this machine has them."""
    names = listed(name, values, _DEVICES)
    for index, value in enumerate(names):
        require_device_name(f"{name}[{index}]", value)
    return names


def checked_devices(name: str, values: Any) -> list[torch.device]:
    """Return the devices that `values` name, all of which this machine must have."""
    return [checked_device(f"{name}[{index}]", value) for index, value in enumerate(listed(name, values, _DEVICES))]
