"""Reads what a family of processes takes of the machine, and ends it."""

import platform
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil


def processor() -> str:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return names[0].partition(":")[2].strip() if names else platform.machine()


def family_of(*pids: int) -> list[psutil.Process]:
    """Return these processes, each followed by all its descendants."""
    family = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            family += [parent := psutil.Process(pid), *parent.children(recursive=True)]
    return family


def end_within(seconds: float, family: Iterable[psutil.Process]) -> None:
    """Kill the processes that do not end in time. One that is stuck in a driver is waited for only a second more."""
    stragglers = psutil.wait_procs(family, timeout=max(0, seconds))[1]
    for straggler in stragglers:
        with suppress(psutil.NoSuchProcess):
            straggler.kill()
    psutil.wait_procs(stragglers, timeout=1)


def processor_times(family: Iterable[psutil.Process]) -> dict[int, float]:
    """Return the seconds of each process, with all its threads. Unlike /proc's ticks, the clock has nanoseconds."""
    times = {}
    for process in family:
        with suppress(OSError):
            times[process.pid] = time.clock_gettime(~process.pid << 3 | 2)  # As in clock_getcpuclockid(3).
    return times


def total_pss(family: Iterable[psutil.Process]) -> int:
    """Return the bytes of the family's proportional set size, in which a shared page counts once.

    The kernel would divide the pages of torch's libraries with every other process that uses torch. So files count
    with the most that one member has resident, and the figure does not depend on what else is running.
    """
    own = files = 0
    for process in family:
        with suppress(OSError):
            text = "".join(Path(f"/proc/{process.pid}/{name}").read_text() for name in ("smaps_rollup", "status"))
            sizes = {name: int(size) << 10 for name, size in re.findall(r"^(\w+):\s+(\d+) kB", text, re.MULTILINE)}
            own += sizes["Pss_Anon"] + sizes["Pss_Shmem"]
            files = max(files, sizes.get("RssFile", 0))
    return own + files
