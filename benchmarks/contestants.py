"""Starting each contestant's processes, and giving them turns. This process never imports torch."""

import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from .processes import family_of, processor_times, total_pss

PATIENCE = 600
"""Seconds to wait for a contestant's answer."""
REQUEST_BYTES = 8
"""Requests have one length, so that each rank takes exactly one from a pipe that they share."""


class Entry(NamedTuple):
    kind: str
    allocator: bool = False
    one_core: bool = False
    one_thread: bool = False
    """Whether each process has one thread and is measured by processor time, so that they may outnumber the cores."""
    ranks_by: str = "fork"
    """How DDP's ranks start: by "fork" from rank 0, which is quickest, by "exec" or by "torchrun"."""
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
    "DDP by torchrun": Entry("ddp", ranks_by="torchrun"),
    "DDP by exec": Entry("ddp", ranks_by="exec"),
    "abreast, one thread each": Entry("abreast", one_thread=True),
    "DDP, crowded": Entry("ddp", allocator=True, one_thread=True),
    "plain, one thread": Entry("plain", allocator=True, one_thread=True),
    "compiled abreast": Entry("abreast", compiled=True),
    "compiled DDP": Entry("ddp", compiled=True, ranks_by="exec"),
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
        threads = 1 if self._entry.kind == "ddp" or self._entry.one_core or self._entry.one_thread else cores
        self._ranks_by = None if self._entry.kind != "ddp" else "exec" if gpus else self._entry.ranks_by
        self._ranks_a_process = self._cores if self._ranks_by in ("fork", "torchrun") else 1
        self.seconds_for_all_cores = 0.0
        """With `one_thread`, the last step's processor time for what abreast's caller would run on all cores."""
        self._arguments = ["-m", "benchmarks.player", self._entry.kind, workload, f"--threads={threads}"]
        self._arguments += ["--allocator"] * self._entry.allocator + ["--inference"] * inference + ["--cold"] * is_cold
        self._arguments += ["--compiled"] * self._entry.compiled + ["--crowded"] * self._entry.one_thread
        self._arguments += [f"--replicas={self._cores}"] + ["--fork"] * (self._ranks_by == "fork")
        self._arguments += ["--gpus", *map(str, gpus)]
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory()
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        try:
            if self._ranks_by == "torchrun":
                launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={self._cores}"]
                self._start(
                    [*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *self._arguments], loopback
                )
            elif self._ranks_by:
                for rank in range(self._cores // self._ranks_a_process):
                    place = {"RANK": str(rank), "WORLD_SIZE": str(self._cores)}
                    self._start([*self._arguments, f"--rendezvous=file://{self._folder.name}/store"], loopback | place)
            else:
                checkout = self._entry.checkout
                variables = {"ABREAST_PARK_THREADS": str(int(self._entry.parks_threads))}
                self._start(self._arguments, variables | ({"PYTHONPATH": str(checkout / "src")} if checkout else {}))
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
            process.stdin.write(b"%*d" % (REQUEST_BYTES, steps) * self._ranks_a_process)

    def has_answered(self, within: float) -> bool:
        return bool(select.select([self._processes[0].stdout], [], [], within)[0])

    def answer(self) -> float:
        """Seconds a step: the slowest rank's, or for the limit, one core's divided by the number of cores."""
        times = []
        for process in self._processes * self._ranks_a_process:
            line = process.stdout.readline() if select.select([process.stdout], [], [], PATIENCE)[0] else b""
            if not line:
                raise SystemExit(f"The contestant {self._name!r} has failed or hangs.")
            seconds, self.seconds_for_all_cores = map(float, line.split())
            times.append(seconds)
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
        return total_pss(self._family())

    def processor_times(self) -> dict[int, float]:
        """Return the seconds that each of its processes has used. The caller comes first."""
        return processor_times(self._family())

    def _family(self) -> list[psutil.Process]:
        return family_of(*(process.pid for process in self._processes))


def start_all(contestants: Iterable[Contestant], stack: ExitStack) -> None:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as starters:
        list(starters.map(stack.enter_context, contestants))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
