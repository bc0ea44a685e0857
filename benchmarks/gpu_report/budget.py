"""Divides the report's time among its jobs. Moments are readings of `time.monotonic`."""

import time
from typing import NamedTuple

LEAST_SECONDS = 25
"""A job needs this long to start its processes and measure anything. With less time, fewer jobs run."""


class Slot(NamedTuple):
    """The time that one job is given."""

    start: float
    end: float
    limit: float
    """A job whose processes are slow to start may go on until then, at the cost of the later jobs."""


def next_slot(share: float, deadline: float) -> Slot | None:
    """Return a slot with this share of the time until `deadline`, or `None` if too little is left for any job."""
    now = time.monotonic()
    if deadline - now < LEAST_SECONDS:
        return None
    seconds = max(LEAST_SECONDS, share * (deadline - now))
    return Slot(now, now + seconds, min(deadline, now + 2 * seconds))
