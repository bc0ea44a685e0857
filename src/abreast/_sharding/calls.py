"""These helpers take a call of a torch function apart into tensors and a hashable key, and swap other tensors in."""

import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from .tensor import Sharded

_AS_THEY_ARE = frozenset(
    [int, type(None), str, torch.dtype, torch.memory_format, torch.layout, type(Ellipsis), range, bytes]
)


class Call(NamedTuple):
    """A call holds a torch function and the arguments that the model's code passed to it."""

    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    """The tensors among the arguments, in order, including those inside lists and tuples."""

    @property
    def device(self) -> torch.device:
        """The device that computes the call. A number or an index on the host may come before a GPU's tensor."""
        devices = [tensor.device for tensor in self.tensors]
        return next((device for device in devices if device.type != "cpu"), devices[0])

    def arguments(self, tensors: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and keyword arguments, with `tensors` in the place of the call's own."""
        remaining = iter(tensors)
        args = _replaced(self.args, remaining)
        if not self.kwargs:
            return args, {}
        return args, dict(zip(self.kwargs, _replaced(self.kwargs.values(), remaining), strict=True))

    def on(self, tensors: Iterable[Any]) -> Any:
        """Call the function on `tensors` in the place of its own."""
        args, kwargs = self.arguments(tensors)
        return self.func(*args, **kwargs)


def _replaced(values: Iterable[Any], tensors: Iterator[Any]) -> list[Any]:
    result = []
    for value in values:
        if (kind := type(value)) in _AS_THEY_ARE:
            result.append(value)
        elif isinstance(value, Tensor):
            result.append(next(tensors))
        elif isinstance(value, list | tuple) and kind is not torch.Size:
            items = _replaced(value, tensors)
            result.append(items if isinstance(value, list) else tuple(items))
        elif kind is slice:
            result.append(slice(*_replaced((value.start, value.stop, value.step), tensors)))
        else:
            result.append(value)
    return result


def describe(values: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> list[Any]:
    """Return `values` with local tensors for the sharded ones.

    On the way, append to `key` all that a rule may depend on, and to `tensors` the tensors among `values`. The key's
    `repr` is the same in every process in which the call is the same.
    """
    own = []
    for value in values:
        if (kind := type(value)) is Sharded:
            key.append(value.spec)
            tensors.append(value)
            value = value.local
        elif kind is Parameter:
            key += Tensor, value.dtype, value.shape
            tensors.append(value)
        elif kind in _AS_THEY_ARE:
            key.append(value)
        elif kind is float:
            key += float, value + 0.0  # With its type, since 1 == 1.0. And -0.0 == 0.0 prints in another way.
        elif kind is bool or kind is torch.Size:
            key += kind, value
        elif isinstance(value, Tensor):
            key += Tensor, value.dtype, None if value.is_nested else value.shape
            tensors.append(value)
        elif kind is slice:
            key.append(slice)
            describe((value.start, value.stop, value.step), key, tensors)
        elif isinstance(value, list):
            key += list, len(value)
            value = describe(value, key, tensors)
        elif isinstance(value, tuple):
            key += tuple, len(value)
            value = tuple(describe(value, key, tensors))
        else:
            key.append(_token(value))
        own.append(value)
    return own


def _token(value: Any) -> Any:
    """Return a hashable summary of an unusual argument, which is the same in every process."""
    if isinstance(value, torch.device):
        return torch.device, value.type
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return np.ndarray, value.shape, value.dtype.str, zlib.crc32(value.tobytes())
    if isinstance(value, int | float | complex | str | np.generic | Enum):
        return type(value).__name__, repr(value)
    if hasattr(value, "__index__") and not isinstance(value, type):
        return operator.index(value)
    return "object", getattr(value, "__name__", type(value).__name__)


def tensors_in(result: Any) -> list[Tensor]:
    """Return the tensors in a function's result."""
    if isinstance(result, Tensor):
        return [result]
    if isinstance(result, list | tuple) and result and not isinstance(result[0], int | float):
        return [tensor for item in result for tensor in tensors_in(item)]
    return []


def map_result(change: Callable[[Tensor], Any], result: Any) -> Any:
    """Return a function's result with `change` applied to each tensor, in the same kind of container."""
    if isinstance(result, Tensor):
        return change(result)
    if isinstance(result, list | tuple):
        return type(result)([map_result(change, item) for item in result])
    return result


def name_hash(function: object) -> int:
    """Return a hash of a function's name that is the same in every process. A scripted one is a method in some."""
    is_scripted = isinstance(function, torch.jit.ScriptFunction | torch.ScriptMethod)
    return 0 if is_scripted else zlib.crc32(repr(_token(function)).encode())


def names_in(text: str) -> frozenset[str]:
    """Return the function names that a text lists, with spaces between them."""
    return frozenset(text.split())
