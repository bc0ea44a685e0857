"""A sharded tensor wraps one replica's local tensor, and its spec describes the whole tensor that it stands for."""

import math
import sys
import threading
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import torch
from torch import Tensor

from .._errors import CannotSplit, users_line
from .._torch.private import forbid_data_pointer, make_wrapper, without_function_modes
from .placement import Placement, dense_strides, in_layout

if TYPE_CHECKING:
    from .tracker import Tracker

CHECKPOINTING = "torch.utils.checkpoint"


class Spec:
    """A spec holds a sharded tensor's placement, and its metadata in the plain model. Equal specs are one object."""

    __slots__ = ("__weakref__", "device", "digest", "dtype", "placement", "shape", "strides", "wrapper")
    _interned: ClassVar["weakref.WeakValueDictionary[Any, Spec]"] = weakref.WeakValueDictionary()

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    placement: Placement
    digest: int
    """A hash that is the same in every replica, whatever its device."""
    wrapper: tuple[Any, ...]
    """The arguments with which torch makes a sharded tensor of this spec."""

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], like: Any, placement: Placement) -> "Spec":
        """Return the spec that has the dtype and device of `like`, a tensor or another spec."""
        key = tuple(shape), tuple(strides), like.dtype, placement, like.device
        if (spec := cls._interned.get(key)) is None:
            spec = cls()
            spec.shape, spec.strides, spec.dtype, spec.placement, spec.device = torch.Size(shape), *key[1:]
            spec.digest = zlib.crc32(repr((key[:3], placement.axis, hash(placement.partition))).encode())
            spec.wrapper = Sharded, key[0], spec.strides, None, None, spec.dtype, torch.strided, spec.device
            cls._interned[key] = spec
        return spec

    def __repr__(self) -> str:
        return f"Spec({self.digest})"

    def meta(self) -> Tensor:
        """Return a meta tensor, on which a view function gives the shape and strides that the plain model would get."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    def empty(self) -> Tensor:
        """Return new memory for the whole tensor."""
        strides = dense_strides(self.shape, self.strides)
        return torch.empty_strided(self.shape, strides, dtype=self.dtype, device=self.device)


class _Current(threading.local):
    """Each thread has its own current tracker, or none."""

    tracker: "Tracker | None" = None


current = _Current()
"""`current.tracker` follows this thread's tensors while a replica runs tracked code."""


@contextmanager
def tracking_by(tracker: "Tracker | None") -> Iterator[None]:
    """Make `tracker` this thread's current one. With `None`, even an active tracker lets every call pass."""
    before, current.tracker = current.tracker, tracker
    try:
        yield
    finally:
        current.tracker = before


class Sharded(Tensor):
    """A sharded tensor is a wrapper without memory that reports the whole batch's shape.

    It holds this replica's part as a plain tensor, `local`. Autograd never sees the wrapper. It records the operations
    on the local tensor, so a backward pass costs nothing extra. The properties here only let the commonest metadata
    queries skip the tracker.
    """

    local: Tensor
    spec: Spec
    fingerprint: int = 0
    """A hash of the calls that led to this tensor. See `Provenance`."""

    @staticmethod
    def of(local: Tensor, spec: Spec) -> "Sharded":
        """Wrap a local tensor whose layout already agrees with `spec`."""
        tensor: Sharded = make_wrapper(*spec.wrapper)
        forbid_data_pointer(tensor)  # A C extension then gets an error, and not a null pointer.
        tensor.local, tensor.spec = local, spec
        return tensor

    @staticmethod
    def around(local: Tensor, shape: Sequence[int], placement: Placement, like: Sequence[int] = ()) -> "Sharded":
        """Wrap a local tensor of any layout as part of a dense one that is contiguous, or ordered as `like`."""
        strides = dense_strides(shape, like or [0] * len(shape))
        return Sharded.of(in_layout(local, strides), Spec.of(shape, strides, local, placement))

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The tracker is a mode and comes first. But a mode is off while it handles a call, so the operations with
        # which a rule computes its result arrive here.
        if (tracker := current.tracker) is None:
            raise RuntimeError(
                "This tensor holds only one replica's rows, and is used in another thread than the one that runs "
                "forward(), or after a call that did not finish. Return it from forward(), or store it on a module."
            )
        return tracker.run(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is not torch.ops.aten.detach.default or current.tracker is None:
            escape(f"code that abreast cannot see into, such as TorchScript or a C extension, which called {func}")
        return current.tracker.detached_in_cpp(args[0])

    def __repr__(self) -> str:  # type: ignore[override]
        # No gather, since a replica may print when the others do not.
        with without_function_modes():
            return f"Sharded(shape={tuple(self.spec.shape)}, local={self.local!r})"

    def __format__(self, format_spec: str) -> str:
        return repr(self) if self.spec.shape else format(self.item(), format_spec)

    def detach(self) -> Tensor:
        # An outer checkpoint detaches an inner one's inputs, and counts on autograd to attach them again. Autograd
        # cannot do that for a wrapper, so they stay attached.
        if current.tracker is not None and current.tracker.is_recomputing and is_called_by_checkpoint():
            return self
        return super().detach()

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


def calling_frame() -> FrameType:
    """Return the innermost frame that is not abreast's own."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(it for it in frames if it.f_back is None or not it.f_globals.get("__name__", "").startswith("abreast."))


def is_called_by_checkpoint() -> bool:
    return calling_frame().f_globals.get("__name__") == CHECKPOINTING


def escape(destination: str) -> NoReturn:
    """Abandon the split call, because a sharded tensor has gone where its rows can be neither followed nor gathered."""
    obstacle = CannotSplit(
        f"at {users_line()}, a share of the rows reaches {destination}",
        "If the function that is called there treats each row by itself, call abreast.rowwise(function) in its place, "
        "or abreast.rowwise(module) on the layer that calls it.",
    )
    if current.tracker is not None:
        current.tracker.refuse(obstacle)
    raise obstacle
