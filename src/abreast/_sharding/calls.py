"""Takes a call of a torch function apart into tensors and a hashable key, and swaps other tensors in."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .tensor import Sharded

AS_THEY_ARE = frozenset(
    [int, type(None), str, torch.dtype, torch.memory_format, torch.layout, torch.device, type(Ellipsis), range]
)
"""The types of the arguments that stand for themselves in a key."""
UNUSUAL = object()
"""In a key, it marks an argument that the key does not describe, such as a generator or a NumPy array."""


class Form(NamedTuple):
    """A form is a call with the class `Tensor` in the place of each tensor."""

    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]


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
        if (kind := type(value)) in AS_THEY_ARE:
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


def describe(
    values: Iterable[Any], key: list[Any], tensors: list[Tensor], key_for: Callable[[Tensor], Any] | None = None
) -> None:
    """Append to `key` all about `values` that a plan may depend on, and to `tensors` the tensors among them.

    `key_for` returns what is to stand for a tensor that is no `Sharded`, or `None` if its metadata is.
    """
    for value in values:
        if (kind := type(value)) in AS_THEY_ARE:
            key.append(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
            if (spec := value.spec if kind is Sharded else key_for and key_for(value)) is not None:  # type: ignore[attr-defined]
                key.append(spec)
            else:
                key += value.device, value.dtype, None if value.is_nested else value.shape
        elif kind is float:  # With its type, since 1 == 1.0. Zeros have signs, and a NaN equals nothing.
            key += float, value if 0 != value == value else repr(value)
        elif kind is bool or kind is torch.Size:
            key += kind, value
        elif kind is slice:
            key.append(slice)
            describe((value.start, value.stop, value.step), key, tensors, key_for)
        elif isinstance(value, list | tuple):
            key += list if isinstance(value, list) else tuple, len(value)
            describe(value, key, tensors, key_for)
        elif isinstance(value, int | float | complex | str | np.generic | Enum):
            key += kind, repr(value)
        else:
            key.append(UNUSUAL)


def operands_of(*arguments: Any) -> list[Tensor]:
    """Return the tensors in a call's arguments. A long list that starts with a number is taken for data."""
    tensors = []
    for value in arguments:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple) and not (len(value) > 32 and isinstance(value[0], int | float)):
            tensors += operands_of(*value)
        elif type(value) is dict:
            tensors += operands_of(*value.values())
        elif type(value) is slice:
            tensors += operands_of(value.start, value.stop, value.step)
    return tensors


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


def refilled(example: Any, tensors: Iterator[Tensor]) -> Any:
    """Return a result that is nested like `example`, with the next of `tensors` in the place of each of its own."""
    return map_result(lambda _: next(tensors), example)


def names_in(text: str) -> frozenset[str]:
    """Return the function names that a text lists, with spaces between them."""
    return frozenset(text.split())
