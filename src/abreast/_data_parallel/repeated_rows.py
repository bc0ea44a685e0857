"""Notices when every replica is given a whole batch, which would come back once from each.

Only tensors are split. Whether another object is a batch or a table that every replica needs cannot be told from the
object, so this looks at the rest of the call: at whether anything else was split, and at the rows of the outputs.
"""

import warnings
from collections import deque
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from .._batch.leaves import is_atom
from .._batch.tree import flatten, is_container, leaf_paths, open_branch
from .._errors import users_stack_level
from .._integrations.tensordict import is_tensordict
from .._integrations.torch_geometric import is_graph_batch
from .._system.interrupts import run_interruptibly
from .gathering import tensors_in

_SEARCHED = 256
"""At most so many things inside one object are looked at, since a trainer, say, leads to the whole program."""
_NEVER_A_BATCH = (nn.Module, FunctionType, MethodType, ModuleType)


class ShareArguments(NamedTuple):
    """The arguments of one replica's call. The field names start the key paths in messages."""

    args: Any
    kwargs: Any


class UncutBatch(NamedTuple):
    """An argument that every replica is given whole, and that may be the batch."""

    path: str
    kind: type
    sizes: set[int]
    """The numbers of rows that it may have."""
    is_certain: bool
    """Whether the value is the batch whatever the replicas return."""


def uncut_batches(calls: Sequence[ShareArguments], dim: int) -> list[UncutBatch]:
    """Return the arguments that may have rows, and that were not cut."""
    unsplit = [
        found
        for name, first, last in zip(ShareArguments._fields, calls[0], calls[-1], strict=True)
        for found in _unsplit_members(first, last, name, set())
    ]
    if len(calls) < 2 or not unsplit:
        return []
    batches, rows = [], sum(max(share, default=0) for share in _rows_of_shares(calls, dim))
    for path, value in unsplit:
        sizes = run_interruptibly(_sizes_in, value, dim)
        if isinstance(value, tuple | list) and rows:  # Short lists are common, so it must be the batch's length.
            sizes &= {rows}
        if sizes:
            is_certain = not rows or is_graph_batch(value) or (is_tensordict(value) and rows in value.batch_size)
            batches.append(UncutBatch(path, type(value), sizes, is_certain))
    return batches


def repeated_batch(
    batches: Sequence[UncutBatch], calls: Sequence[ShareArguments], outputs: Sequence[Any], dim: int
) -> UncutBatch | None:
    """Return the one of these arguments from which every replica seems to have computed its output."""
    if not batches:
        return None
    returned = [_rows_of(tensors_in(output), dim) for output in outputs]
    # These numbers of rows come back from every replica, and its own share does not explain them.
    unexplained = set.intersection(*returned) - set.intersection(*_rows_of_shares(calls, dim)) - {0, 1}
    return next((it for it in batches if it.is_certain or it.sizes & unexplained), None)


def warn_of_repeated_rows(calls: Sequence[ShareArguments], outputs: Sequence[Any]) -> None:
    """Warn if the replicas seem to have computed their outputs from the same rows."""
    if calls and (batch := repeated_batch(uncut_batches(calls, 0), calls, outputs, 0)):
        warnings.warn(
            f"{batch.path} is of type {batch.kind.__name__}, which scatter() cannot cut. All {len(calls)} replicas "
            f"were given the whole of it, so its rows come back {len(calls)} times. Pass the batch as tensors, "
            "alone or in a tuple, dict or dataclass, or use abreast.parallelize(model).",
            stacklevel=users_stack_level(),
        )


def _rows_of_shares(calls: Sequence[ShareArguments], dim: int) -> list[set[int]]:
    return [_rows_of(flatten(call, is_container)[0], dim) for call in calls]


def _unsplit_members(first: Any, last: Any, path: str, met: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield the objects and lists that two replicas' containers have in common, each with its key path."""
    if id(first) in met or type(first) is not type(last) or not is_container(first):
        return
    met.add(id(first))
    members, branch = open_branch(first)
    for one, other, place in zip(members, open_branch(last)[0], leaf_paths(branch, path), strict=False):
        if isinstance(one, Tensor) or is_atom(one):
            continue
        if one is other or _is_the_same_list(one, other):
            yield place, one
        else:
            yield from _unsplit_members(one, other, place, met)


def _is_the_same_list(one: Any, other: Any) -> bool:
    if type(one) not in (list, tuple) or type(other) is not type(one) or len(one) != len(other):
        return False
    if type(one) is tuple and all(isinstance(item, int) for item in one):  # That is a shape.
        return False
    if len(one) < 2 or isinstance(one[0], Tensor):
        return False
    # Each share has its own copy of the containers, so it is what they hold that counts.
    ones, others = flatten(one, is_container)[0], flatten(other, is_container)[0]
    pairs = zip(ones, others, strict=True)
    return len(ones) == len(others) > 0 and all(a is b and not isinstance(a, Tensor) for a, b in pairs)


def _rows_of(leaves: Sequence[Any], dim: int) -> set[int]:
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    return {tensor.shape[dim] for tensor in tensors if -tensor.ndim <= dim < tensor.ndim and not tensor.is_nested}


def _sizes_in(value: object, dim: int) -> set[int]:
    """Return the numbers of rows that the arrays and collections in an object have."""
    sizes: set[int] = set()
    unopened = deque([value])
    for _ in range(_SEARCHED):
        if not unopened:
            break
        item = unopened.popleft()
        if is_atom(item) or isinstance(item, _NEVER_A_BATCH):
            continue
        with suppress(Exception):  # A foreign object may refuse to be measured or opened.
            if isinstance(item, Tensor | np.ndarray):
                sizes.add(item.shape[dim])
                continue
            members: Any = item if type(item) in (list, tuple) else open_branch(item)[0]
            unopened.extend(islice(members, _SEARCHED))
            if isinstance(item, Sized) and not isinstance(item, dict) and len(item) > 1:
                sizes.add(len(item))
    return sizes
