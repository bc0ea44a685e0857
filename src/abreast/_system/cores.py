"""This module counts the cores that this process may really use."""

import math
import os

from .cgroups import cpu_quotas


def usable_cores() -> int:
    """Return the number of cores in this process's affinity mask, capped by its container's CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, cpu_quotas())])
