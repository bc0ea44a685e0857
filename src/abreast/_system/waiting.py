"""The pieces for waits that can be given up."""

import time
from collections.abc import Callable
from functools import cache

from .limits import usable_cores

_cores = cache(usable_cores)

TICK = 0.05
"""A waiting process checks whether to go on waiting at intervals of this many seconds."""

WaitCheck = Callable[[], None] | None
"""A wait calls this after every `TICK`, and gives up if it raises. A worker needs none: it ends with its caller."""


def spin_seconds(processes: int) -> float:
    """Return how long one of so many local processes should poll for another, before it goes to sleep.

    Replicas mostly arrive within milliseconds of each other, and waking a core takes time. But a process that spins
    without a core of its own only holds up the one that it waits for.
    """
    return 0.005 if processes <= _cores() else 0.0


class Stopwatch:
    """A stopwatch times a wait, and must be read every `TICK`. It takes a longer gap to mean a suspended process."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seconds, self._last = 0.0, time.monotonic()

    def read(self) -> float:
        """Return the seconds waited so far, without the time for which this process was suspended."""
        before, self._last = self._last, time.monotonic()
        self._seconds += min(self._last - before, 4 * TICK)
        return self._seconds
