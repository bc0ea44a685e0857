"""This module sorts calls into kinds, and makes the example that stands for all calls of a kind.

Sizes are rounded down to a power of two, so a run has few kinds even if its shapes differ on every call. The example
has those rounded sizes, so that it does not matter which call of the kind came first.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from itertools import islice
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._batch.leaves import is_ordinary
from .._batch.tree import flatten, is_branch, open_branch, unflatten

_DEEPEST, _MOST_MEMBERS = 4, 16
"""A glance at the arguments goes no further, so that it is cheap whatever they hold."""
_LONGEST_GROUP = 4
_FEW_FEATURES = 8
"""A last axis that is shorter than this holds something like a box's corners."""


class Sizes:
    """This is a glance at one call's arguments."""

    __slots__ = ("features", "indices", "shapes")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.shapes: list[tuple[int, ...]] = []
        """The shapes of its tensors and arrays, and the lengths of its lists of rows."""
        self.features = self.indices = 0
        """The most floating-point elements in one argument, and the most of any other type."""
        self._add(args, _DEEPEST, 1)
        if kwargs:
            self._add(kwargs.values(), _DEEPEST, 1)

    def _add(self, values: Iterable[Any], depth: int, copies: int) -> None:
        for value in values:
            if isinstance(value, Tensor):
                if value.is_nested:
                    continue
                shape, is_float = value.shape, value.dtype.is_floating_point
            elif value is None or isinstance(value, int | float | str) or not depth:
                continue
            elif isinstance(value, np.ndarray):
                shape, is_float = torch.Size(value.shape), value.dtype.kind == "f"
            elif _has_rows(value):
                self.shapes.append((len(value),))
                self.indices = max(self.indices, copies * len(value))
                self._add(value[:1], depth - 1, copies * len(value))
                continue
            else:
                self._add(islice(_members_of(value), _MOST_MEMBERS), depth - 1, copies)
                continue
            self.shapes.append(shape)
            if is_float:
                self.features = max(self.features, copies * prod(shape))
            else:
                self.indices = max(self.indices, copies * prod(shape))


def _members_of(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, list | tuple):
        return value
    return open_branch(value)[0] if is_branch(value) else ()


def _has_rows(value: Any) -> bool:
    """Tell whether a value seems to be a list with one item a row, for all of which the first can stand."""
    if not ((type(value) is list and value) or (type(value) is tuple and len(value) > _LONGEST_GROUP)):
        return False
    first, last = value[0], value[-1]
    return type(first) is type(last) and (not isinstance(first, Tensor) or first.ndim == last.ndim)


def rounded(size: int, known: Collection[int] = ()) -> int:
    """Round a size down to a power of two, unless it is among the `known` sizes of the model's weights."""
    return size if size < 2 or size in known else 1 << (size.bit_length() - 1)


def rounded_shape(shape: tuple[int, ...], known: Collection[int]) -> tuple[int, ...]:
    sizes = [rounded(size, known) for size in shape]
    if len(shape) > 1 and shape[-1] < _FEW_FEATURES:
        sizes[-1] = shape[-1]
    return tuple(sizes)


def options_of(values: Iterable[Any]) -> Hashable:
    """Return a key for the arguments that may select a path or count steps: flags, numbers and single words."""
    return tuple([_option(value) for value in values])


def _option(value: Any) -> object:
    cls = type(value)
    if cls is int:
        return cls, rounded(value) if value >= 0 else -1
    if cls is bool or (cls is str and value.replace("_", "").isalpha()):
        return value
    return cls


def examples(
    args: tuple[Any, ...], kwargs: dict[str, Any], known: Collection[int], rows: int
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Yield arguments that are the same for all calls of this kind, but for floating-point values and flags.

    The first have every size rounded. The second are for a model that takes no other sizes, and differ only in `rows`.
    Whole numbers in tensors become 1, which is valid as a token, a label, a length and an index.
    """
    leaves = flatten((args, kwargs), lambda it: is_branch(it) and not isinstance(it, PackedSequence))[0]
    if any(isinstance(it, PackedSequence) or (isinstance(it, Tensor) and not is_ordinary(it)) for it in leaves):
        return

    def only_rows(shape: tuple[int, ...]) -> tuple[int, ...]:
        at = shape.index(rows) if rows in shape else None
        return tuple([rounded(size, known) if axis == at else size for axis, size in enumerate(shape)])

    for resize, repeats in ((lambda shape: rounded_shape(shape, known), True), (only_rows, False)):
        values = [*args, *kwargs.values()]
        values = [
            rounded(it, known if it == rows else ()) if type(it) is int and (repeats or it == rows) else it
            for it in values
        ]
        resized = _resized_members(values, resize, repeats)
        yield tuple(resized[: len(args)]), dict(zip(kwargs, resized[len(args) :], strict=True))


_Resize = Callable[[tuple[int, ...]], tuple[int, ...]]


def _resized_members(values: list[Any], resize: _Resize, repeats: bool) -> list[Any]:
    leaves, tree_spec = flatten(values, lambda it: it is values or (is_branch(it) and not _has_rows(it)))
    resized: list[Any] = unflatten([_resized(leaf, resize, repeats) for leaf in leaves], tree_spec)
    return resized


def _resized(leaf: Any, resize: _Resize, repeats: bool) -> Any:
    if _has_rows(leaf):
        (length,) = resize((len(leaf),))
        if not repeats:
            return type(leaf)(_resized_members(list(leaf[:length]), resize, repeats))
        return type(leaf)(([1] if type(leaf[0]) is int else _resized_members([leaf[0]], resize, repeats)) * length)
    if not isinstance(leaf, Tensor | np.ndarray) or not leaf.ndim:
        return leaf
    corner = tuple([slice(size) for size in resize(tuple(leaf.shape))])
    if isinstance(leaf, np.ndarray):
        return np.ones_like(leaf[corner]) if leaf.dtype.kind in "iu" else leaf[corner]
    if leaf.is_floating_point() or leaf.is_complex() or leaf.dtype == torch.bool:
        return leaf.detach()[corner].clone().requires_grad_(leaf.requires_grad)
    return torch.ones_like(leaf[corner])
