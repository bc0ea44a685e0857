"""`scatter` and `scatter_kwargs` split the rows of nested arguments among devices."""

from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._batch.tree import TreeSpec, flatten, is_container, leaf_paths, unflatten
from .._torch.devices import Device
from .broadcasting import broadcast
from .checks import checked_devices, refuse, require_integer, require_keywords
from .repeated_rows import ShareArguments
from .transfers import chunk_sizes_for, deliver


def scatter(inputs: Any, target_gpus: Iterable[Device], dim: int = 0) -> Any:
    """Return a share of `inputs` for each device that gets rows: in a tuple for a tensor, and otherwise in a list.

    Tensors are split along `dim` as by `Tensor.chunk`, in any nesting of tuples, lists, mappings and dataclasses. One
    with no axes, or with one row where the first tensor has more, is copied to every device. All other objects are
    passed to every share as they are.
    """
    require_integer("dim", dim)
    shares = _shares(inputs, "inputs", checked_devices("target_gpus", target_gpus), dim)
    return tuple(shares) if isinstance(inputs, Tensor) else shares


def scatter_kwargs(
    inputs: Sequence[Any], kwargs: dict[str, Any] | None, target_gpus: Iterable[Device], dim: int = 0
) -> tuple[tuple[Any, ...], tuple[dict[str, Any], ...]]:
    """Scatter the arguments of a call, and return each share's positional ones and each share's keyword ones.

    Both results are empty if there are no arguments.
    """
    if inputs is not None and not is_container(inputs):
        refuse("inputs", inputs, "a tuple of positional arguments, such as (x,)")
    if kwargs is not None:
        require_keywords("kwargs", kwargs)
    require_integer("dim", dim)
    devices = checked_devices("target_gpus", target_gpus)
    if not inputs and not kwargs:
        return (), ()
    shares = _shares(ShareArguments(inputs or (), kwargs), "", devices, dim)
    return tuple([share.args for share in shares]), tuple([share.kwargs or {} for share in shares])


def _is_opened(value: Any) -> bool:
    """Tell whether each share gets its own copy of this container. Programs rely on others reaching `forward` as is."""
    if is_dataclass(type(value)):
        return any(isinstance(leaf, Tensor) for leaf in flatten(value, is_container)[0])
    return is_container(value) and len(value) > 0 and not isinstance(value, PackedSequence)


def _shares(value: Any, name: str, devices: list[torch.device], dim: int) -> list[Any]:
    if not devices:
        raise RuntimeError("Expected at least one device to scatter to, but the list is empty.")
    leaves, tree_spec = flatten(value, _is_opened)
    if len(devices) == 1:
        return [unflatten([_whole(leaf, devices[0]) for leaf in leaves], tree_spec)]

    sizes = _ShareSizes(leaves, tree_spec, name, dim, len(devices))
    devices = devices[: sizes.shares]
    columns: list[Sequence[Any]] = []
    for index, leaf in enumerate(leaves):
        if index in sizes.chunks:
            pieces = zip(leaf.split_with_sizes(sizes.chunks[index], dim), devices, strict=True)
            # Views would share one version counter, so one replica's edit in place would fail another's backward pass.
            columns.append([deliver(piece, device, copy=True) for piece, device in pieces])
        elif isinstance(leaf, Tensor):
            columns.append([copy for (copy,) in broadcast([leaf], devices, torch.is_grad_enabled())[1:]])
        else:
            columns.append([leaf] * len(devices))
    return [unflatten([column[share] for column in columns], tree_spec) for share in range(len(devices))]


def _whole(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, PackedSequence):
        return leaf.to(device)  # type: ignore[arg-type]
    return deliver(leaf, device, copy=False) if isinstance(leaf, Tensor) else leaf


class _ShareSizes:
    """Works out how many shares there are, and how many rows of each split leaf go to each."""

    def __init__(self, leaves: list[Any], tree_spec: TreeSpec, name: str, dim: int, devices: int) -> None:
        self._tree_spec, self._name = tree_spec, name
        rows = {index: size for index, leaf in enumerate(leaves) if (size := self._rows(index, leaf, dim)) is not None}
        first = next((index for index, size in rows.items() if size), None)
        self.shares = devices if first is None else len(chunk_sizes_for(rows[first], devices))
        self.chunks = {i: chunk_sizes_for(n, devices if n else self.shares) for i, n in rows.items() if n != 1}
        for index, sizes in self.chunks.items():
            if first is not None and len(sizes) != self.shares:
                raise ValueError(
                    f"{self._path(first)} has {rows[first]} rows on dim {dim} and makes {self.shares} shares, but "
                    f"{self._path(index)} has {rows[index]} and makes {len(sizes)}, so rows would be lost. Give them "
                    "the same batch size, or make a tensor that every replica needs whole a buffer of the module."
                )

    def _rows(self, index: int, leaf: Any, dim: int) -> int | None:
        if isinstance(leaf, PackedSequence):
            raise TypeError(
                f"{self._path(index)} is a PackedSequence, whose rows are interleaved. Pass the padded batch and its "
                "lengths, and pack them inside forward()."
            )
        if not isinstance(leaf, Tensor) or not leaf.ndim:
            return None
        if leaf.layout != torch.strided:
            raise RuntimeError(f"{self._path(index)} is of layout {leaf.layout}, which cannot be cut. Pass it dense.")
        if not -leaf.ndim <= dim < leaf.ndim:
            raise IndexError(
                f"{self._path(index)} has shape {tuple(leaf.shape)}, so it cannot be cut along dim {dim}. "
                "Give every tensor its batch on that axis."
            )
        return leaf.shape[dim]

    def _path(self, index: int) -> str:
        return leaf_paths(self._tree_spec, self._name)[index].lstrip(".")
