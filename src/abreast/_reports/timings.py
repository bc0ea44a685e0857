"""The measurements of `profile`."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from .._torch.phases import Timeline

ACCOUNTS = ("compute", "waiting", "transfer", "joining")


class Span(NamedTuple):
    """A span is a stretch of time that a replica has spent on one thing."""

    start: float
    stop: float
    """In seconds from the start of the step."""
    account: str


class Timing(NamedTuple):
    """A step with some number of replicas. With 1, it is the plain model's."""

    replicas: int
    seconds: float
    speed_up: float
    memory: int
    """In bytes, of all processes. For a model on a GPU, what this process has reserved there."""
    lanes: tuple[tuple[Span, ...], ...] = ()
    """For each replica, what it did during one typical step."""

    @property
    def where(self) -> dict[str, float]:
        """The fraction of the replicas' time that went into "compute", "waiting", "transfer" and "joining"."""
        spans = [span for lane in self.lanes for span in lane] or [Span(0, 1, "compute")]
        total = sum(stop - start for start, stop, _ in spans)
        return {name: sum(stop - start for start, stop, it in spans if it == name) / total for name in ACCOUNTS}


def spans_of(lanes: Mapping[int | None, Timeline], start: float, stop: float) -> tuple[tuple[Span, ...], ...]:
    """Return each replica's spans. Outside of abreast's phases, the caller computes and a worker waits."""
    workers = sorted(rank for rank in lanes if rank is not None)
    return _spans(lanes[None], start, stop, "compute"), *(_spans(lanes[it], start, stop, "waiting") for it in workers)


def _spans(lane: Timeline, start: float, stop: float, otherwise: str) -> tuple[Span, ...]:
    within = [(min(max(moment, start), stop), name) for moment, name in lane]  # A worker may finish after the caller.
    moments: Sequence[tuple[float, str | None]] = [(start, None), *within, (stop, None)]
    return tuple(
        Span(begin - start, end - start, otherwise if name is None else name if name in ACCOUNTS else "joining")
        for (begin, name), (end, _) in pairwise(moments)
    )
