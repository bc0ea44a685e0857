"""This module keeps the tracker on for layers that activation checkpointing runs again in the backward pass."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from .._errors import CannotSplit, users_line
from .._torch.private import replacing_saved_tensor_hooks, saved_tensor_hooks
from .tensor import CHECKPOINTING

if TYPE_CHECKING:
    from .tracker import Tracker

_OFFLOADING = "torch.autograd.graph"


@contextmanager
def recomputed_by(tracker: "Tracker") -> Iterator[None]:
    """Make a checkpoint recompute under `tracker`, if the calls in this context save tensors through its hooks.

    Non-reentrant checkpointing runs its layers again from within a saved-tensor hook, where nothing else would turn the
    tracker on. Hooks other than torch's own, for checkpointing and offloading, raise `CannotSplit`.
    """
    if (hooks := saved_tensor_hooks()) is None:
        yield
        return
    pack, unpack = hooks
    module = getattr(pack, "__module__", None)
    if module not in (CHECKPOINTING, _OFFLOADING):
        raise CannotSplit(
            f"at {users_line()}, saved-tensor hooks are on that would see only a share of the rows",
            "Apply them around the whole call, or call abreast.rowwise() on the function that applies them.",
        )
    if tracker.last_checkpoint is None or tracker.last_checkpoint() is not pack:
        tracker.last_checkpoint = weakref.ref(pack)
        tracker.provenance.hold(unpack)

    def unpack_tracked(packed: Any) -> Any:
        before, tracker.is_recomputing = tracker.is_recomputing, True
        try:
            with tracker.following():
                return unpack(packed)
        finally:
            tracker.is_recomputing = before

    is_checkpoint = module == CHECKPOINTING and not tracker.is_recomputing
    with replacing_saved_tensor_hooks(pack, unpack_tracked if is_checkpoint else unpack):
        yield
