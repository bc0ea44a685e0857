"""Naming the phases of a step, for `torch.profiler` and for `abreast.profile`. Unless one is on, that costs nothing."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

from torch.profiler import record_function

from .private import is_profiling

Phase = Literal["forward", "backward", "job", "watching", "compute", "waiting", "transfer", "joining"]
Timeline = list[tuple[float, Phase | None]]
"""Each moment at which a process entered a phase, or left the outermost. A machine's processes share the clock."""


class _Recording(threading.local):
    lanes: dict[int | None, Timeline] | None = None
    """This thread's under `None`, and the workers' by rank."""


_recording = _Recording()
_UNWATCHED = nullcontext()


def phase(name: Phase) -> AbstractContextManager[None]:
    return _UNWATCHED if _recording.lanes is None and not is_profiling() else _watched(name)


@contextmanager
def _watched(name: Phase) -> Iterator[None]:
    lane: Timeline = [] if _recording.lanes is None else _recording.lanes[None]
    outer = lane[-1][1] if lane else None
    lane.append((time.perf_counter(), name))
    try:
        with record_function(f"abreast::{name}") if is_profiling() else _UNWATCHED:
            yield
    finally:
        lane.append((time.perf_counter(), outer))


@contextmanager
def recorded() -> Iterator[dict[int | None, Timeline]]:
    _recording.lanes = {None: []}
    try:
        yield _recording.lanes
    finally:
        _recording.lanes = None


def is_recorded() -> bool:
    return _recording.lanes is not None


def record_workers(rank: int, lane: Timeline) -> None:
    if _recording.lanes is not None:
        _recording.lanes.setdefault(rank, []).extend(lane)
