"""While replica 0 runs, the caller lends its other cores to the workers.

This goes to the OpenMP runtime directly, for two reasons. `torch.set_num_threads` empties oneDNN's cache of prepared
convolutions, and sets the count of every thread that starts meanwhile. And after the user's loss or optimizer,
GNU OpenMP's threads wait for more work by spinning, for milliseconds, on the very cores that the workers need. How
long is fixed when the runtime loads, before abreast has any say. So they are *parked*: given a semaphore to sleep on.
`ABREAST_PARK_THREADS=0` turns that off, and `docs/performance.md` has what it gains.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

_PF_FORKNOEXEC = 0x40


@cache
def _gnu_openmp() -> ctypes.PyDLL | None:
    """Return the libraries that torch is linked with, if its OpenMP is GNU's. Intel's and LLVM's only imitate that."""
    libraries = ctypes.PyDLL(torch._C.__file__)
    is_imitation = any(hasattr(scope, "__kmpc_fork_call") for scope in (libraries, ctypes.PyDLL(None)))
    return libraries if hasattr(libraries, "GOMP_parallel_start") and not is_imitation else None


@contextmanager
def limited_to(threads: int) -> Iterator[None]:
    """Let the calling thread's torch operations use `threads` threads, and keep the others off the cores."""
    before, runtime = torch.get_num_threads(), _gnu_openmp()
    if threads == before:
        yield
        return
    _set_count(runtime, threads)
    try:
        if runtime is not None and threads == 1 and _may_park(os.getpid()):
            with _parked(runtime, before - 1):
                yield
        else:  # The first parallel operation dismisses the surplus by itself.
            yield
    finally:
        _set_count(runtime, before)


def use_one() -> None:
    """Give the calling thread no helpers, if that can be done without touching any other thread."""
    torch.get_num_threads()  # Or torch would set the count at this thread's first operation.
    if (runtime := _gnu_openmp()) is not None:
        runtime.omp_set_num_threads(1)


@cache
def _may_park(pid: int) -> bool:
    """In a forked process, OpenMP may count on threads that stayed in the parent, and waiting for them would hang."""
    status = Path(f"/proc/{pid}/stat")
    if os.environ.get("ABREAST_PARK_THREADS") == "0" or not status.exists():
        return False
    return not int(status.read_bytes().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC


def _set_count(runtime: ctypes.PyDLL | None, threads: int) -> None:
    if runtime is not None and hasattr(runtime, "MKL_Set_Num_Threads_Local"):
        runtime.omp_set_num_threads(threads)
        runtime.MKL_Set_Num_Threads_Local(threads)
    else:
        torch.set_num_threads(threads)


@contextmanager
def _parked(runtime: ctypes.PyDLL, helpers: int) -> Iterator[None]:
    """Give the helper threads work: a parallel region in which each sleeps on a semaphore."""
    semaphore = (ctypes.c_int64 * 8)()
    runtime.sem_init(semaphore, 0, 0)
    try:
        # Unlike `GOMP_parallel`, this returns at once in the calling thread, and runs the function in the others.
        runtime.GOMP_parallel_start(runtime.sem_wait, semaphore, helpers + 1)
        yield
    finally:
        for _ in range(helpers):
            runtime.sem_post(semaphore)
        runtime.GOMP_parallel_end()
