"""One worker process on this machine."""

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

from .._transport.shared_memory.segment import Segment
from .channel import Channel
from .posts import Mailboxes

_BOOT = Path(__file__).with_name("boot.py")
_PACKAGE_PARENT = Path(__file__).parents[2]
_KERNEL_SECONDS = 30.0
"""How long the kernel may take to start a process, or to be rid of a killed one."""


class WorkerProcess:
    """Started by exec, since forking after OpenMP or autograd has run can hang. It does not wait for the start."""

    node: str | None = None

    def __init__(self, rank: int, variables: dict[str, str], device: torch.device | None) -> None:
        """`device` is where it computes if it is to use the collective link, and `None` for shared memory."""
        self.rank = rank
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        self.mailboxes = None if device else Mailboxes(Segment(), Segment())
        descriptors = [theirs.fileno(), *(box.descriptor for box in reversed(self.mailboxes or ()))]
        path = [*map(str, sys.path), str(_PACKAGE_PARENT)]
        briefing = json.dumps([os.getpid(), [rank, str(device or "cpu"), *descriptors], path])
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
