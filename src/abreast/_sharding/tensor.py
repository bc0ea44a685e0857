"""A sharded tensor wraps one replica's local tensor, and its spec describes the whole tensor that it stands for."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._torch.modes import without_function_modes
from .._torch.storage import dense_strides
from .._torch.tensors import make_wrapper
from .placement import Placement, in_layout


class Spec:
    """A spec holds a sharded tensor's placement, and its metadata in the plain model. Equal specs are one object."""

    __slots__ = ("__weakref__", "device", "digest", "dtype", "placement", "shape", "strides", "wrapper")
    _interned: ClassVar[dict[Any, "weakref.ref[Spec]"]] = {}

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    placement: Placement
    digest: int
    """A hash that is the same in every replica, whatever its device."""
    wrapper: tuple[Any, ...]
    """The arguments after the class with which torch makes a wrapper of this spec."""

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], like: Any, placement: Placement) -> "Spec":
        """Return the spec that has the dtype and device of `like`, a tensor or another spec."""
        key = tuple(shape), tuple(strides), like.dtype, placement, like.device
        if (known := cls._interned.get(key)) is None or (spec := known()) is None:
            spec = cls()
            spec.shape, spec.strides, spec.dtype, spec.placement, spec.device = torch.Size(shape), *key[1:]
            spec.digest = hash((key[0], -1 if placement.axis is None else placement.axis, placement.partition))
            spec.wrapper = key[0], spec.strides, None, None, spec.dtype, torch.strided, spec.device
            cls._interned[key] = weakref.ref(spec, partial(cls._interned.pop, key))
        return spec

    def __repr__(self) -> str:
        return f"Spec({tuple(self.shape)}, {self.dtype}, axis={self.placement.axis})"

    def meta(self) -> Tensor:
        """Return a meta tensor, on which a view function gives the shape and strides that the plain model would get."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    def empty(self) -> Tensor:
        """Return new memory for the whole tensor."""
        strides = dense_strides(self.shape, self.strides)
        return torch.empty_strided(self.shape, strides, dtype=self.dtype, device=self.device)


class _Current(threading.local):
    """Each thread has its own current tracker, or none."""

    tracker: Any = None


current = _Current()
"""`current.tracker` runs the calls that a rule makes on sharded tensors in this thread."""


class Sharded(Tensor):
    """A sharded tensor is a wrapper without memory that reports the whole batch's shape.

    It holds this replica's part as a plain tensor, `local`, on which autograd runs as usual. Only rules see these
    wrappers: the user's code has proxies. The properties here let the commonest metadata queries skip the tracker.
    """

    local: Tensor
    spec: Spec

    @staticmethod
    def of(local: Tensor, spec: Spec) -> "Sharded":
        """Wrap a local tensor whose layout already agrees with `spec`."""
        tensor: Sharded = make_wrapper(Sharded, *spec.wrapper)
        tensor.local, tensor.spec = local, spec
        return tensor

    @staticmethod
    def around(local: Tensor, shape: Sequence[int], placement: Placement, like: Sequence[int] = ()) -> "Sharded":
        """Wrap a local tensor of any layout as part of a dense one that is contiguous, or ordered as `like`."""
        strides = dense_strides(shape, like or [0] * len(shape))
        return Sharded.of(in_layout(local, strides), Spec.of(shape, strides, local, placement))

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracker = current.tracker
        assert tracker is not None
        return tracker.run(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"A sharding rule has passed a sharded tensor to {func} behind the tracker's back.")

    def __repr__(self) -> str:  # type: ignore[override]
        with without_function_modes():
            return f"Sharded(shape={tuple(self.spec.shape)}, local={self.local!r})"

    def __len__(self) -> int:
        return self.spec.shape[0] if self.spec.shape else len(self.spec.meta())

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.spec.shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.spec.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.spec.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.spec.device

    def dim(self) -> int:
        return len(self.spec.shape)

    def numel(self) -> int:
        return math.prod(self.spec.shape)

    def size(self, dim: Any = None) -> Any:
        return self.spec.shape if dim is None else self.spec.shape[dim]


def local_of(tensor: Any) -> Any:
    """Return the local tensor of a sharded tensor, and any other value as it is."""
    return tensor.local if type(tensor) is Sharded else tensor
