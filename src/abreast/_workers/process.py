"""A local worker is a process that ends with the caller, however the caller ends."""

import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from .channel import Channel

_BOOT = Path(__file__).with_name("boot.py")
_PACKAGE_PARENT = Path(__file__).parents[2]
_KERNEL_SECONDS = 30.0
"""How long the kernel may take to start a process, or to be rid of a killed one."""


class WorkerProcess:
    """This `RemoteWorker` is started by exec, since forking after OpenMP or autograd has run can hang."""

    node: str | None = None

    def __init__(self, rank: int, variables: dict[str, str], device: torch.device) -> None:
        self.rank = rank
        self.is_up = False
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        descriptors = [theirs.fileno()]
        path = [*map(str, sys.path), str(_PACKAGE_PARENT)]
        briefing = json.dumps([os.getpid(), [rank, str(device), *descriptors], path])
        command = [sys.executable, "-P", "-u", *["-O"] * sys.flags.optimize, str(_BOOT), briefing]
        environment = os.environ | variables

        started: queue.SimpleQueue[subprocess.Popen[bytes] | Exception] = queue.SimpleQueue()
        self._keeper = threading.Thread(
            target=_keep,
            args=(command, environment, theirs, descriptors, started),
            name=f"abreast replica {rank}",
            daemon=True,
        )
        try:
            self._keeper.start()
            outcome = started.get(timeout=_KERNEL_SECONDS)
            if isinstance(outcome, Exception):
                raise outcome
        except BaseException:
            ours.close()  # Which ends a worker that starts after all.
            raise
        self._process = outcome
        self.pid = outcome.pid

    def is_alive(self) -> bool:
        return self._process.returncode is None

    def is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def how_it_ended(self, seconds: float) -> str | None:
        self._keeper.join(seconds)
        code = self._process.returncode
        if code is None:
            return None
        if code >= 0:
            return f"exited with code {code}"
        name = signal.Signals(-code).name if -code in set(signal.Signals) else "a signal"
        hint = ", which is also how the kernel ends a process when memory runs out" if name == "SIGKILL" else ""
        return f"was killed by {name} (signal {-code}){hint}"

    def kill(self) -> None:
        """A worker holds nothing that needs saving, so there is no gentler way."""
        self._process.kill()
        self.channel.close()

    def join(self) -> None:
        if threading.current_thread() is not self._keeper:
            self._keeper.join(_KERNEL_SECONDS)


def _keep(
    command: list[str],
    environment: dict[str, str],
    connection: socket.socket,
    descriptors: list[int],
    started: queue.SimpleQueue[subprocess.Popen[bytes] | Exception],
) -> None:
    """Start a worker and wait for its end.

    The kernel kills a worker when the thread that started it ends, so that must be a thread which outlives it.
    """
    try:
        # In a process group of its own, which the terminal's Ctrl-C does not reach.
        with connection:
            process = subprocess.Popen(
                command, env=environment, pass_fds=descriptors, stdin=subprocess.DEVNULL, process_group=0
            )
    except Exception as error:
        started.put(error)
    else:
        started.put(process)
        process.wait()
        with suppress(OSError):  # Whatever it has started, such as a compiler's processes.
            os.killpg(process.pid, signal.SIGKILL)
