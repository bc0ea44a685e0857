"""Starting each contestant's processes, and giving them turns. This process never imports torch."""

import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import psutil

from .processes import end_within, family_of, processor_times, total_pss

PATIENCE = 600
"""Seconds to wait for a contestant's answer."""
REQUEST_BYTES = 8
"""Requests have one length, so that each rank takes exactly one from a pipe that they share."""


class ContestantError(Exception):
    """A contestant's process has ended before it answered."""


class NoAnswerError(ContestantError):
    """A contestant has not answered in time."""


class Answer(NamedTuple):
    """What one process says about its turn."""

    seconds: float = 0.0
    seconds_for_all_cores: float = 0.0
    """With `one_thread`, the last step's processor time for what abreast's caller would run on all cores."""
    gpu_bytes: int = 0
    """The most that this process had allocated on its GPU."""
    replicas: int = 0
    """The number of abreast's replicas that ran the last call."""


class Entry(NamedTuple):
    kind: str
    allocator: bool = False
    one_core: bool = False
    one_thread: bool = False
    """Whether each process has one thread and is measured by processor time, so that they may outnumber the cores."""
    ranks_by: str = "fork"
    """How DDP's ranks start: by "fork" from rank 0, which is quickest, by "exec" or by "torchrun"."""
    backend: str | None = None
    """With this, the model is compiled."""
    syncs_batch_norm: bool = False
    parks_threads: bool = True
    checkout: Path | None = None
    """Where another version of abreast is."""


ENTRIES = {
    "abreast": Entry("abreast"),
    "devices=None": Entry("automatic"),
    "distributed transport": Entry("distributed"),
    "no parking": Entry("abreast", parks_threads=False),
    "Ray": Entry("ray"),
    "drop-in": Entry("drop-in"),
    "DataParallel": Entry("data-parallel"),
    "DDP": Entry("ddp"),
    "DDP + SyncBatchNorm": Entry("ddp", syncs_batch_norm=True),
    "plain": Entry("plain"),
    "DDP + allocator": Entry("ddp", allocator=True),
    "plain + allocator": Entry("plain", allocator=True),
    "limit": Entry("plain", allocator=True, one_core=True),
    "DDP by torchrun": Entry("ddp", ranks_by="torchrun"),
    "DDP by exec": Entry("ddp", ranks_by="exec"),
    "abreast, one thread each": Entry("abreast", one_thread=True),
    "DDP, crowded": Entry("ddp", allocator=True, one_thread=True),
    "plain, one thread": Entry("plain", allocator=True, one_thread=True),
    "compiled abreast": Entry("abreast", backend="inductor"),
    "abreast, backend eager": Entry("abreast", backend="eager"),
    "compiled DDP": Entry("ddp", backend="inductor", ranks_by="exec"),
    "compiled plain": Entry("plain", backend="inductor"),
}


class Contestant:
    """Entering starts its processes, and returns once they have all taken their first step, unless `is_cold`.

    `rows` replaces the size of the workload's batch, and `log` takes what the processes print.
    """

    def __init__(
        self,
        name: str,
        workload: str,
        cores: int,
        inference: bool = False,
        gpus: Sequence[int] = (),
        is_cold: bool = False,
        rows: int = 0,
        log: BinaryIO | None = None,
    ) -> None:
        self._name, self._entry, self._cores = name, ENTRIES[name], len(gpus) or cores
        threads = 1 if self._entry.kind == "ddp" or self._entry.one_core or self._entry.one_thread else cores
        self._ranks_by = None if self._entry.kind != "ddp" else "exec" if gpus else self._entry.ranks_by
        self._ranks_a_process = self._cores if self._ranks_by in ("fork", "torchrun") else 1
        self._log = log
        self.deadline = math.inf
        """No wait for an answer, or for the processes to end, goes beyond this reading of `time.monotonic`."""
        self.last_answer = Answer()
        """With several ranks, it is the first process's."""
        self._arguments = ["-m", "benchmarks.player", self._entry.kind, workload, f"--threads={threads}"]
        self._arguments += ["--allocator"] * self._entry.allocator + ["--inference"] * inference + ["--cold"] * is_cold
        self._arguments += [f"--backend={self._entry.backend or ''}"] + ["--crowded"] * self._entry.one_thread
        self._arguments += [f"--replicas={self._cores}"] + ["--fork"] * (self._ranks_by == "fork")
        self._arguments += ["--sync-batch-norm"] * self._entry.syncs_batch_norm
        self._arguments += [f"--rows={rows}", "--gpus", *map(str, gpus)]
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
                stderr=self._log,
                bufsize=0,
            )
        )

    def __exit__(self, *_: object) -> None:
        family = self._family()
        for process in self._processes:
            process.stdin.close()
        end_within(min(20, self.deadline - time.monotonic()), family)
        self._folder.cleanup()

    def ask(self, steps: int) -> None:
        for process in self._processes:
            with suppress(BrokenPipeError):  # `answer` reports a process that has ended.
                process.stdin.write(b"%*d" % (REQUEST_BYTES, steps) * self._ranks_a_process)

    def has_answered(self, within: float) -> bool:
        return bool(select.select([self._processes[0].stdout], [], [], within)[0])

    def answer(self) -> float:
        """Seconds a step: the slowest rank's, or for the limit, one core's divided by the number of cores."""
        answers = {process.stdout: list[Answer]() for process in self._processes}
        deadline = min(self.deadline, time.monotonic() + PATIENCE)
        # All pipes are watched at once, since the other ranks would wait for one that has failed.
        while awaited := [pipe for pipe, given in answers.items() if len(given) < self._ranks_a_process]:
            if not (ready := select.select(awaited, [], [], max(0, deadline - time.monotonic()))[0]):
                self._print_stacks()
                raise NoAnswerError(f"The contestant {self._name!r} has not answered in time.")
            if not (line := ready[0].readline()):
                raise ContestantError(f"The contestant {self._name!r} has failed.")
            answers[ready[0]].append(Answer(*json.loads(line)))
        self.last_answer = answers[self._processes[0].stdout][0]
        slowest = max(answer.seconds for given in answers.values() for answer in given)
        return slowest / (self._cores if self._entry.one_core else 1)

    def _print_stacks(self) -> None:
        for process in self._processes:
            process.send_signal(signal.SIGUSR1)
        time.sleep(0.1)  # For the processes to print, before they are killed.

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
