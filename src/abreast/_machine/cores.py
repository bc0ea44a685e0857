"""How many cores this process may really use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """The cores in this process's affinity mask, capped by its container's CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = cpu_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return min([allowed, *map(math.ceil, quotas)])


def cpu_quotas(membership: Path, mount: Path) -> Iterator[float]:
    """The quota, in cores, of each control group above this process that sets one. Reads both cgroup versions."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            # A missing file is a level that is not mounted here, and "max" is no number: neither sets a quota.
            with suppress(OSError, ValueError):
                if not controllers:
                    quota, period = (mount / level / "cpu.max").read_text().split()
                elif "cpu" in controllers.split(","):
                    quota = (mount / "cpu" / level / "cpu.cfs_quota_us").read_text()
                    period = (mount / "cpu" / level / "cpu.cfs_period_us").read_text()
                else:
                    break
                if int(quota) > 0:
                    yield int(quota) / int(period)
