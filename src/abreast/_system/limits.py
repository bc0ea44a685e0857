"""The cores and the memory that this process may use, within its container's limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Return the number of cores in this process's affinity mask, capped by its container's CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, cpu_quotas())])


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


# Both versions of Linux's control groups are read below.
# A missing file is a level that is not mounted here, and "max" is no number. Neither sets a limit.


def cpu_quotas(membership: Path = _MEMBERSHIP, mount: Path = _MOUNT) -> Iterator[float]:
    """Yield the CPU quota, in cores, of each group above this process that sets one."""
    for folder, is_unified in _groups("cpu", membership, mount):
        with suppress(OSError, ValueError):
            if is_unified:
                quota, period = (folder / "cpu.max").read_text().split()
            else:
                quota, period = ((folder / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period"))
            if int(quota) > 0:
                yield int(quota) / int(period)


def memory_headrooms(membership: Path = _MEMBERSHIP, mount: Path = _MOUNT) -> Iterator[int]:
    """Yield the bytes left below each limit above this process. Cached files count as free, since they make way."""
    for folder, is_unified in _groups("memory", membership, mount):
        with suppress(OSError, ValueError):
            names, prefix = (("max", "current"), "") if is_unified else (("limit_in_bytes", "usage_in_bytes"), "total_")
            limit, usage = (int((folder / f"memory.{name}").read_text()) for name in names)
            cached = 0
            with suppress(OSError):
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            yield max(0, limit - usage + cached)


def _groups(controller: str, membership: Path, mount: Path) -> Iterator[tuple[Path, bool]]:
    """Yield the folder of this process's group and of each above it, and whether it is of version 2."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group, root = Path(name.lstrip("/")), mount / controller if controllers else mount
            for level in (group, *group.parents):
                yield root / level, not controllers
