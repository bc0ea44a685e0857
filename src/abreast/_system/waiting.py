"""Waits that can be given up."""

import time
from collections.abc import Callable

TICK = 0.05
"""Seconds between a waiting process's looks at whether to go on waiting."""

WaitCheck = Callable[[], None] | None
"""Called after every `TICK` of waiting. It raises to give up. A worker needs none: it ends with its caller."""


class Stopwatch:
    """Measures a wait, if it is read every `TICK`. A longer gap means that this process was suspended."""

    def __init__(self) -> None:
        self._seconds, self._last = 0.0, time.monotonic()

    def read(self) -> float:
        before, self._last = self._last, time.monotonic()
        self._seconds += min(self._last - before, 4 * TICK)
        return self._seconds
