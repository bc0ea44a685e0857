"""Tells what kind of value a leaf of a nested value is."""

import sys
from datetime import date, timedelta
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, EllipsisType, FunctionType, NoneType

import numpy as np
import torch
from torch import Tensor, nn

from .._torch.devices import GPU
from .._torch.storage import is_plain

_ATOMS = (
    *(NoneType, bool, int, float, complex, str, bytes, range, EllipsisType, Enum, type),
    *(PurePath, date, timedelta),
    *(np.number, np.bool_, torch.dtype, torch.device, torch.memory_format, torch.layout),
)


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
    return type(tensor) in (Tensor, nn.Parameter) and tensor.device.type in ("cpu", GPU) and is_plain(tensor)


def describe(leaf: object) -> str:
    """Return a phrase that says what keeps a leaf from being an ordinary tensor, such as "quantized"."""
    if not isinstance(leaf, Tensor) or type(leaf) not in (Tensor, nn.Parameter):
        return f"of type {type(leaf).__name__}"
    if is_ordinary(leaf) or leaf.device.type not in ("cpu", GPU):
        return f"on {leaf.device}"
    return "quantized" if leaf.is_quantized else "nested" if leaf.is_nested else f"of layout {leaf.layout}"
