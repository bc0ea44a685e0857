"""This module tells which leaves can be sent to a replica, and mean the same there."""

import sys
from datetime import date, timedelta
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, EllipsisType, FunctionType, NoneType

import numpy as np
import torch
from torch import Tensor, nn

from .._integrations.transformers import is_encoding
from .._sharding.tensor import local_of
from .._torch.devices import GPU
from .tree import SCALARS

_ATOMS = (
    *(NoneType, bool, int, float, complex, str, bytes, range, EllipsisType, Enum, type),
    *(PurePath, date, timedelta),
    *(np.number, np.bool_, torch.dtype, torch.device, torch.memory_format, torch.layout),
)


class Mark(Enum):
    """A mark takes the place of a value in the record of what a call writes."""

    ABSENT = "absent"
    UNCHANGED = "unchanged"


def is_atom(value: object) -> bool:
    """Tell whether a value is immutable and hashable, and holds nothing that is not."""
    return isinstance(value, _ATOMS) or (isinstance(value, FunctionType | BuiltinFunctionType) and _is_global(value))


def is_running_script(module: str) -> bool:
    """Tell whether a module is the script, or is still being imported, so that a worker's import would run it again."""
    return module == "__main__" or getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)


def _is_global(function: FunctionType | BuiltinFunctionType) -> bool:
    module = function.__module__
    return not is_running_script(module) and getattr(sys.modules.get(module), function.__name__, None) is function


def is_ordinary(tensor: Tensor) -> bool:
    """Tell whether a tensor is no more than a strided view of a CPU's or GPU's memory."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.is_cpu or tensor.device.type == GPU)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


def is_portable(leaf: object, device: torch.device | None = None) -> bool:
    """Tell whether a leaf can be sent to a replica. With the model's `device`, a tensor must be there or on the CPU."""
    if type(leaf) in SCALARS:
        return True
    if isinstance(leaf := local_of(leaf), Tensor):
        return is_ordinary(leaf) and (leaf.is_cpu or device is None or leaf.device == device)
    if type(leaf) is np.ndarray:
        return not leaf.dtype.hasobject or all(map(is_atom, leaf.flat))
    return is_atom(leaf) or is_encoding(leaf)


def describe(leaf: object) -> str:
    """Return a phrase that says what keeps a leaf from being portable, such as "quantized"."""
    if not isinstance(leaf := local_of(leaf), Tensor) or type(leaf) not in (Tensor, nn.Parameter):
        return f"of type {type(leaf).__name__}"
    if is_ordinary(leaf) or leaf.device.type not in ("cpu", GPU):
        return f"on {leaf.device}"
    return "quantized" if leaf.is_quantized else "nested" if leaf.is_nested else f"of layout {leaf.layout}"
