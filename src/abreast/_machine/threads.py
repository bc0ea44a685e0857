"""Lending the caller's cores to the workers while replica 0 runs.

After the user's loss or optimizer, GNU OpenMP's threads wait for more work by spinning, for up to ten milliseconds,
on the very cores that the workers need. How long is fixed when the runtime loads, before abreast has any say. So we
give them work: a parallel region in which each sleeps on a semaphore until the pass is over.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch


@contextmanager
def limited_to(threads: int) -> Iterator[None]:
    """Let the calling thread's torch operations use `threads` threads, and keep the others off the cores."""
    before = torch.get_num_threads()
    if threads == before:
        yield
        return
    torch.set_num_threads(threads)
    try:
        # A region has no threads to offer the operations inside it. With more than one, the first operation
        # dismisses the surplus by itself.
        with _asleep(before - 1 if threads == 1 else 0):
            yield
    finally:
        torch.set_num_threads(before)


@cache
def _gnu_openmp() -> ctypes.PyDLL | None:
    """The runtime that torch is linked with, if it is GNU's. Intel's and LLVM's only imitate its entry points."""
    library = ctypes.PyDLL(torch._C.__file__)
    needed = all(hasattr(library, name) for name in ("GOMP_parallel_start", "sem_init"))
    return library if needed and not hasattr(ctypes.PyDLL(None), "__kmpc_fork_call") else None


@contextmanager
def _asleep(helpers: int) -> Iterator[None]:
    runtime = _gnu_openmp()
    if runtime is None or not helpers:
        yield
        return
    semaphore = (ctypes.c_int64 * 8)()
    runtime.sem_init(semaphore, 0, 0)
    # Unlike `GOMP_parallel`, this returns at once in the calling thread, and runs the function in the others.
    runtime.GOMP_parallel_start(runtime.sem_wait, semaphore, helpers + 1)
    try:
        yield
    finally:
        for _ in range(helpers):
            runtime.sem_post(semaphore)
        runtime.GOMP_parallel_end()
