"""At the beginning and the end of a tracked pass, the replicas make sure that they have done the same."""

import gc
import marshal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batch.placements import Sharding
from .._batch.tree import map_tensors
from .._errors import CannotSplit, Disagreement, WorkerError, is_out_of_memory
from .._model.scopes import plain_values
from .._sharding.collectives import Communicator
from .._sharding.placement import dense_strides
from .._sharding.provenance import ModelTensors
from .._sharding.tensor import Sharded
from .._sharding.tracker import Tracker
from .._torch.compilers import stance
from .._torch.private import swap_tensors
from .messages import Tracking

_SUSPECT = "_abreast_suspect"
_NEVER_SUSPECT = (CannotSplit, WorkerError)
_OF_MISSING_NAMES = (AttributeError, ImportError, NameError)
"""What a worker raises when the caller has changed a module at run time."""


@contextmanager
def forward_pass(communicator: Communicator, tracking: Tracking, model: ModelTensors) -> Iterator[Tracker]:
    """Yield the tracker for a forward pass. If that fails, undo its edits, and mark an error that may be ours."""
    if tracking.imported is not None:
        _require_same_imports(tracking.imported)
    tracker = Tracker(communicator, tracking.rows, model, tracking.own_dropout)
    tracker.other_batch_sizes = tracking.other_batch_sizes
    try:
        # Compiled code cannot take sharded tensors. `compiled.py` and `rowwise` give it plain ones.
        with stance("force_eager"):
            yield tracker
    except BaseException as error:
        tracker.provenance.undo_edits()
        if isinstance(error, Exception) and not (isinstance(error, _NEVER_SUSPECT) or is_out_of_memory(error)):
            if not tracker.has_failed_on_share:
                tracker.raise_obstacle()  # TorchScript, for one, wraps it in an error of its own.
            # Replica 0 takes the plain model's path, so an error in a worker alone is that worker's own.
            if tracker.has_failed_on_share or not tracker.rank or isinstance(error, _OF_MISSING_NAMES):
                vars(error)[_SUSPECT] = tracker.rank
        raise
    tracker.provenance.keep_edits()
    tracker.other_batch_sizes, communicator.on_exchange = (), None


def suspect_replica(error: BaseException) -> int | None:
    """If the plain model might not have raised `error`, return the replica that has, and take the mark off."""
    rank: int | None = vars(error).pop(_SUSPECT, None)
    return rank


def _require_same_imports(imported: dict[tuple[str, str], str]) -> None:
    own = plain_values(imported)
    for (module, path), value in imported.items():
        if own.get((module, path), value) != value:
            raise CannotSplit(
                f"{module}.{path} has been changed at run time, and the replicas have imported it afresh",
                "Keep what varies in an attribute of the model, or pass it as an argument.",
            )


class Summary(NamedTuple):
    """A summary is what the replicas compare of some results, and what the caller needs to gather them."""

    digest: int
    """A hash of how the tensors among some values were computed."""
    shardings: dict[int, Sharding]


def summarize(tracker: Tracker, values: Sequence[Any], start: int = 0) -> Summary:
    parts, shardings = [len(values)], {}
    for index, value in enumerate(values, start):
        if isinstance(value, Tensor):
            parts += index, tracker.fingerprint_of(value)
        if type(value) is Sharded:
            spec, shape = value.spec, tuple(value.shape)
            parts.append(spec.digest)
            shardings[index] = Sharding(spec.placement, shape, dense_strides(shape, spec.strides), len(tracker.shares))
    return Summary(hash(tuple(parts)), shardings)


def agree(tracker: Tracker, digest: int, is_remote: bool = False) -> list[Tensor]:
    """Raise unless all replicas have the same `digest` and have had the same effects, and return the survivors."""
    tracker.raise_obstacle()
    while tracker.checks:
        tracker.checks.pop()()
    communicator, provenance = tracker.communicator, tracker.provenance
    communicator.fingerprint = hash((digest, provenance.effects))
    # Tensors may also survive in garbage, such as the frames of an exception that was caught.
    for generation in (0, 2):
        if survivors := provenance.survivors():
            del survivors
            gc.collect(generation)
            survivors = provenance.survivors()
        own = marshal.dumps(hash(tuple(map(tracker.fingerprint_of, survivors))))
        is_agreed = len(set(communicator.exchange(communicator.next_tag("end"), own, is_counted=False))) == 1
        if is_agreed and not (is_remote and survivors):
            provenance.end_pass()
            return survivors
    if is_agreed:
        raise CannotSplit(
            "forward() leaves a tensor in an imported module, where it would stay on the cluster",
            "Return it, or store it on a module.",
        )
    raise Disagreement


def end_backward(tracker: Tracker, stored: list[Any]) -> list[Any]:
    """Make whole the gradients that the user's code has kept: those in `stored`, which is returned, and any others."""
    tracker.provenance.hold(stored)
    with torch.no_grad():
        for survivor in agree(tracker, len(stored)):
            if type(survivor) is Sharded:
                swap_tensors(survivor, tracker.whole(survivor))
        whole: list[Any] = map_tensors(lambda tensor: tracker.whole(tensor).detach(), stored)
    return whole
