"""This module refuses work that there is no memory for. The kernel would agree to it, and then kill a process."""

import psutil

from .cgroups import memory_headrooms


def available_memory() -> int:
    """Return the number of bytes that are available both on the machine and within the container's limit."""
    return min([psutil.virtual_memory().available, *memory_headrooms()])


def require_memory(needed: int, purpose: str, way_out: str) -> None:
    """Raise `MemoryError` unless `needed` bytes are available. `purpose` and `way_out` go into the message."""
    if needed > (available := available_memory()):
        raise MemoryError(
            f"abreast needs {needed / 1e6:,.0f} MB more {purpose}, but only {available / 1e6:,.0f} MB are available. "
            f"{way_out}"
        )
