"""Finds out what the report runs on. It asks other processes, since a GPU's driver can hang."""

import json
import platform
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..processes import end_within, family_of, processor
from . import ROOT


class Machine(NamedTuple):
    cores: int
    torch: str = "unknown"
    nccl: str = "unknown"
    gpu_type: str = "cuda"
    gpu_names: tuple[str, ...] = ()
    gpu_bytes: int = 0
    """The memory of the smallest GPU."""

    @property
    def is_simulated(self) -> bool:
        return self.gpu_type != "cuda"


def output_of(command: list[str], deadline: float, log: Path) -> str:
    """Return what a command prints, or nothing if it is missing, fails or is late. Then `log` says why."""
    with tempfile.TemporaryFile("w+") as output, log.open("a") as errors:
        try:
            process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        except OSError as error:
            print(error, file=errors)
            return ""
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        if process.returncode is None:
            end_within(0, family_of(process.pid))
            print("TimeoutError: it gave no answer in time", file=errors)
        output.seek(0)
        return output.read().strip() if process.returncode == 0 else ""


def find_machine(deadline: float, log: Path) -> Machine | None:
    """Return the machine as torch and abreast see it, or `None` if they fail or hang."""
    output = output_of([sys.executable, "-m", "benchmarks.programs.machine"], deadline, log)
    return Machine(**json.loads(output.splitlines()[-1])) if output else None


def headline(machine: Machine, deadline: float, log: Path) -> str:
    """Return the line that names the hardware, the driver, torch, NCCL and the commit."""
    commit = output_of(["git", "describe", "--always", "--dirty"], deadline, log)
    drivers = output_of(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"], deadline, log).split()
    gpus = " and ".join(f"{count} x {name}" for name, count in Counter(machine.gpu_names).items()) or "No GPU"
    return (
        f"{gpus}{' (simulated, so its times mean nothing)' * machine.is_simulated}, "
        f"{machine.cores} cores of {processor()}, driver {drivers[0] if drivers else 'not found'}, "
        f"torch {machine.torch}, NCCL {machine.nccl}, Python {platform.python_version()}, commit {commit or 'unknown'}"
    )
