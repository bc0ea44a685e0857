"""Tells whether the user's other threads have run, and so may have drawn random numbers."""

import errno
import sys
import threading
import time

_BYSTANDERS = (
    *("multiprocessing.queues", "multiprocessing.resource_sharer", "torch.utils.data", "torch._inductor"),
    *("IPython.", "ipykernel.", "google.colab.", "debugpy.", "pydevd", "_pydev", "ray._private"),
    *("tqdm.", "rich.", "tensorboard", "wandb.", "mlflow.", "logging."),
)
"""The modules whose threads only carry messages, show progress or log."""


class OtherThreads:
    """A record of how long each of the process's other Python threads has run so far.

    A thread that starts later is not counted. It works for this one, or for another that has run.
    """

    def __init__(self) -> None:
        own = threading.current_thread()
        others = (it for it in threading.enumerate() if it is not own and not it.name.startswith("abreast"))
        self._times = {it: _run_time(it) for it in others}

    def leave_out_current(self) -> None:
        """Called in one of those threads, this says that it works for the one which has made the record."""
        self._times.pop(threading.current_thread(), None)

    def have_run(self) -> bool:
        """Tell whether a thread that may be the user's has run since. Where that cannot be measured, it has."""
        times = self._times.copy().items()
        return any(not _is_bystander(it) and (before is None or before != _run_time(it)) for it, before in times)


def _is_bystander(thread: threading.Thread) -> bool:
    if type(thread) is threading._DummyThread:  # One of a C library's, such as autograd's for a GPU.
        return True
    code = getattr(thread, "_target", None) or type(thread)
    return str(getattr(code, "__module__", "")).startswith(_BYSTANDERS)


def _run_time(thread: threading.Thread) -> int | None:
    if sys.platform != "linux" or thread.native_id is None:
        return None
    try:  # This is the clock that `pthread_getcpuclockid` names. But that may crash if the thread has just ended.
        return time.clock_gettime_ns(~thread.native_id << 3 | 6)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Such as a signal handler's `TimeoutError`.
            raise
        return None
