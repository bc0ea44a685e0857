"""A model's replicas serve one pass at a time, and only the process that has started them."""

import os
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .._errors import CannotSplit


class CallLock:
    """This lock gives a thread the right to use the replicas. A forked child never takes it: it may have been held."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._lock = threading.RLock()

    def held(self) -> AbstractContextManager[Any]:
        if os.getpid() != self.pid:
            raise CannotSplit(
                "it was called in a forked child of the process that owns its workers",
                "Call abreast.release(model) in the child, and parallelize it again if you wish.",
            )
        return self._lock

    def held_unless_forked(self) -> AbstractContextManager[Any]:
        return self._lock if os.getpid() == self.pid else nullcontext()
