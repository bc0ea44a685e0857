"""Refusing work that there is no memory for. The kernel would agree to it, and then kill a process."""

import psutil

from .cgroups import memory_headrooms


def available_memory() -> int:
    """In bytes, on the machine and within its container's limit."""
    return min([psutil.virtual_memory().available, *memory_headrooms()])


def require_memory(needed: int, purpose: str, way_out: str) -> None:
    if needed > (available := available_memory()):
        raise MemoryError(
            f"abreast needs {needed / 1e6:,.0f} MB more {purpose}, but only {available / 1e6:,.0f} MB are available. "
            f"{way_out}"
        )
