"""Backing off spares a model that keeps running whole the cost of a failed attempt on every call."""

from collections.abc import Hashable
from dataclasses import dataclass

from .._errors import CannotSplit

_FREE_ATTEMPTS = 3
_LONGEST_PAUSE = 64


@dataclass
class _Streak:
    """A streak counts the failures in a row of one kind of call."""

    obstacle: CannotSplit
    failures: int = 0
    pause: int = 0
    """How many more calls run whole without an attempt."""


class Backoff:
    """This remembers what has stopped each kind of call, and makes attempts rarer as they keep failing."""

    def __init__(self) -> None:
        self._streaks: dict[Hashable, _Streak] = {}

    def raise_if_pausing(self, kind: Hashable) -> None:
        if (streak := self._streaks.get(kind)) is not None and streak.pause:
            streak.pause -= 1
            raise streak.obstacle.without_traceback()

    def allows_another(self, kind: Hashable, obstacle: CannotSplit, has_learnt: bool) -> bool:
        """Take note of a failed attempt, and tell whether to make another at once."""
        is_doubtful = obstacle.lesson is not None and obstacle.lesson.is_doubtful
        is_allowed = has_learnt and not (is_doubtful and kind in self._streaks)
        if is_doubtful or not has_learnt:
            self._note_failure(kind, obstacle)
        return is_allowed

    def _note_failure(self, kind: Hashable, obstacle: CannotSplit) -> None:
        streak = self._streaks.setdefault(kind, _Streak(obstacle))
        streak.obstacle, streak.failures = obstacle.without_traceback(), streak.failures + 1
        if streak.failures >= _FREE_ATTEMPTS:
            streak.pause = min(1 << min(streak.failures - _FREE_ATTEMPTS, 10), _LONGEST_PAUSE)

    def note_success(self, kind: Hashable) -> None:
        self._streaks.pop(kind, None)

    def clear(self) -> None:
        self._streaks.clear()
