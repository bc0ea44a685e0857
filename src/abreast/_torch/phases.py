"""Labels the phases of a step for `torch.profiler` and `abreast.profile`, at no cost while both are off."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

from torch.profiler import record_function

from .modes import is_profiling

Phase = Literal["forward", "backward", "compute", "waiting", "transfer"]
Timeline = list[tuple[float, Phase | None]]
"""A timeline lists when a process entered each phase, or left the outermost. A machine's processes use one clock."""


class _Recording(threading.local):
    """A recording holds the timelines that this thread collects for `abreast.profile`."""

    timelines: dict[int | None, Timeline] | None = None
    """While recording, this thread's timeline is under `None`, and each worker's under its rank."""


_recording = _Recording()
_UNTIMED = nullcontext()


def phase(name: Phase) -> AbstractContextManager[None]:
    """Return a context whose time a running profiler counts toward the phase `name`."""
    return _UNTIMED if _recording.timelines is None and not is_profiling() else _timed(name)


@contextmanager
def _timed(name: Phase) -> Iterator[None]:
    timeline: Timeline = [] if _recording.timelines is None else _recording.timelines[None]
    outer = timeline[-1][1] if timeline else None
    timeline.append((time.perf_counter(), name))
    try:
        with record_function(f"abreast::{name}") if is_profiling() else _UNTIMED:
            yield
    finally:
        timeline.append((time.perf_counter(), outer))


@contextmanager
def recorded() -> Iterator[dict[int | None, Timeline]]:
    """Record phases within this context. Yields this thread's timeline under `None`, and the workers' by rank."""
    _recording.timelines = {None: []}
    try:
        yield _recording.timelines
    finally:
        _recording.timelines = None


def is_recorded() -> bool:
    return _recording.timelines is not None


def record_worker_timeline(rank: int, timeline: Timeline) -> None:
    """Append what a worker has recorded to its timeline, if this thread is recording."""
    if _recording.timelines is not None:
        _recording.timelines.setdefault(rank, []).extend(timeline)
