"""Long-lived threads, and the tasks that they run.

A replica keeps its thread from call to call, and with it cuDNN's tuned plans and the libraries' handles, which are
per thread.
"""

import concurrent.futures
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

_TICK = 0.05
_STALLED_TICKS = 10
_FUTURES = os.path.dirname(concurrent.futures.__file__)


class Task:
    """Work that is done once, when the task that it comes `after` has succeeded."""

    def __init__(self, work: Callable[[], Any], after: "Task | None") -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self.cut_in = False
        """Whether it started out of turn, because the earlier task seemed to be waiting for it."""
        self._work: Callable[[], Any] | None = work
        self._after = after
        self._has_succeeded = False
        self._thread: int | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        if self._after is not None:
            self.cut_in = not self._after.wait()
            if not (self.cut_in or self._after._has_succeeded):
                self.cancel()
        work, self._work = self._work, None
        if work is not None:
            self._thread = threading.get_ident()
            try:
                self.result = work()
                self._has_succeeded = True
            except BaseException as error:
                self.error = error

    def finish(self) -> None:
        self._unfinished.release()

    def cancel(self) -> None:
        """Do not start the work, if it has not started yet."""
        self._work = None

    def wait(self) -> bool:
        """Returns `True` once the task has finished, or `False` once it has stalled, waiting for another thread."""
        stalled = 0
        while not self._unfinished.acquire(timeout=_TICK):
            stalled = stalled + 1 if self._is_waiting() else 0
            if stalled == _STALLED_TICKS:
                return False
        self._unfinished.release()
        return True

    def _is_waiting(self) -> bool:
        """Barriers, events and queues all wait on a condition. So does a future, but never for a replica."""
        frame = sys._current_frames().get(self._thread or 0)
        if frame is None or frame.f_code is not threading.Condition.wait.__code__:
            return False
        while frame.f_back is not None and frame.f_code.co_filename == threading.__file__:
            frame = frame.f_back
        return not frame.f_code.co_filename.startswith(_FUTURES)


_idle: defaultdict[int, list[SimpleQueue[Task]]] = defaultdict(list)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def start(task: Task, rank: int) -> None:
    """Run `task` on the thread of replica `rank`. If that is busy, as in a nested call, another one is started."""
    try:
        inbox = _idle[rank].pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox, rank), name=f"abreast DataParallel {rank}", daemon=True).start()
    inbox.put(task)


def _serve(inbox: SimpleQueue[Task], rank: int) -> None:
    while True:
        task = inbox.get()
        task.run()
        _idle[rank].append(inbox)  # Before the caller can go on, and ask for a thread again.
        task.finish()
        del task
