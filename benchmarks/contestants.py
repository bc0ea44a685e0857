"""Starting each contestant's processes, and giving them turns. This process never imports torch."""

import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil

PATIENCE = 600
"""Seconds to wait for a contestant's answer."""


class Entry(NamedTuple):
    kind: str
    allocator: bool = False
    one_core: bool = False
    torchrun: bool = False
    compiled: bool = False
    parks_threads: bool = True
    checkout: Path | None = None
    """Where another version of abreast is."""


ENTRIES = {
    "abreast": Entry("abreast"),
    "distributed transport": Entry("distributed"),
    "no overlap": Entry("distributed-in-turn"),
    "no parking": Entry("abreast", parks_threads=False),
    "Ray": Entry("ray"),
    "drop-in": Entry("drop-in"),
    "DataParallel": Entry("data-parallel"),
    "DDP": Entry("ddp"),
    "plain": Entry("plain"),
    "DDP + allocator": Entry("ddp", allocator=True),
    "plain + allocator": Entry("plain", allocator=True),
    "limit": Entry("plain", allocator=True, one_core=True),
    "DDP by torchrun": Entry("ddp", torchrun=True),
    "compiled abreast": Entry("abreast", compiled=True),
    "compiled DDP": Entry("ddp", compiled=True),
    "compiled plain": Entry("plain", compiled=True),
}


class Contestant:
    """Entering starts its processes, and returns once they have all taken their first step, unless `is_cold`."""

    def __init__(
        self,
        name: str,
        workload: str,
        cores: int,
        inference: bool = False,
        gpus: Sequence[int] = (),
        is_cold: bool = False,
    ) -> None:
        self._name, self._entry, self._cores = name, ENTRIES[name], len(gpus) or cores
        threads = 1 if self._entry.kind == "ddp" or self._entry.one_core else cores
        self._arguments = ["-m", "benchmarks.player", self._entry.kind, workload, f"--threads={threads}"]
        self._arguments += ["--allocator"] * self._entry.allocator + ["--inference"] * inference + ["--cold"] * is_cold
        self._arguments += ["--compiled"] * self._entry.compiled
        self._arguments += ["--gpus", *map(str, gpus)]
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory()
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        try:
            if self._entry.torchrun:
                launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={self._cores}"]
                self._start(
                    [*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *self._arguments], loopback
                )
            elif self._entry.kind == "ddp":
                for rank in range(self._cores):
                    place = {"RANK": str(rank), "WORLD_SIZE": str(self._cores)}
                    self._start([*self._arguments, f"--rendezvous=file://{self._folder.name}/store"], loopback | place)
            else:
                checkout = self._entry.checkout
                variables = {"ABREAST_PARK_THREADS": str(int(self._entry.parks_threads))}
                self._start(self._arguments, variables | ({"PYTHONPATH": str(checkout / "src")} if checkout else {}))
            for _ in range(self._cores if self._entry.torchrun else 1):
                self.answer()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start(self, arguments: list[str], variables: dict[str, str]) -> None:
        self._processes.append(
            subprocess.Popen(
                [sys.executable, *arguments],
                cwd=Path(__file__).parents[1],
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
            )
        )

    def __exit__(self, *_: object) -> None:
        family = self._family()
        for process in self._processes:
            process.stdin.close()
        for straggler in psutil.wait_procs(family, timeout=20)[1]:
            straggler.kill()
        self._folder.cleanup()

    def ask(self, steps: int) -> None:
        for process in self._processes:
            process.stdin.write(b"%d\n" % steps)

    def has_answered(self, within: float) -> bool:
        return bool(select.select([self._processes[0].stdout], [], [], within)[0])

    def answer(self) -> float:
        """Seconds a step: the slowest rank's, or for the limit, one core's divided by the number of cores."""
        times = []
        for process in self._processes:
            line = process.stdout.readline() if select.select([process.stdout], [], [], PATIENCE)[0] else b""
            if not line:
                raise SystemExit(f"The contestant {self._name!r} has failed or hangs.")
            times.append(float(line))
        return max(times) / (self._cores if self._entry.one_core else 1)

    def time(self, steps: int) -> float:
        self.ask(steps)
        return self.answer()

    def wait_until_idle(self) -> None:
        """Wait until no process has computed for half a second, as when the workers have imported torch."""
        before = None
        for _ in range(2 * PATIENCE):
            if before == (before := [process.cpu_times().user for process in self._family()]):
                return
            time.sleep(0.5)
        raise SystemExit(f"The contestant {self._name!r} never comes to rest.")

    def memory(self) -> int:
        """The proportional set size of all its processes, in which a shared page counts once."""
        return sum(process.memory_full_info().pss for process in self._family())

    def _family(self) -> list[psutil.Process]:
        family = []
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                family += [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
        return family


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
