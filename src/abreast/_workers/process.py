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

from .._links.segment import Segment
from .channel import Channel
from .wire import Wire

_BOOT = Path(__file__).with_name("boot.py")
_PACKAGE_PARENT = Path(__file__).parents[2]
_KERNEL_SECONDS = 30.0
"""How long the kernel may take to start a process, or to be rid of a killed one."""


class WorkerProcess:
    """Started by exec, since forking after OpenMP or autograd has run can hang. It does not wait for the start."""

    def __init__(self, rank: int, threads: int) -> None:
        self.rank = rank
        ours, theirs = socket.socketpair()
        self.wire = Wire(Channel(ours), Segment(), Segment(), in_worker=False)
        descriptors = [theirs.fileno(), self.wire.outbox.descriptor, self.wire.inbox.descriptor]
        path = [*map(str, sys.path), str(_PACKAGE_PARENT)]
        options = ["-P", "-u", *["-O"] * sys.flags.optimize]
        command = [sys.executable, *options, str(_BOOT), json.dumps([os.getpid(), [*descriptors, rank], path])]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}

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

    def how_it_ended(self) -> str:
        self._keeper.join(1.0)  # Its socket closes a moment before it can be reaped.
        code = self._process.returncode
        if code is None:
            return "closed its connection"
        if code >= 0:
            return f"exited with code {code}"
        name = signal.Signals(-code).name if -code in set(signal.Signals) else "a signal"
        hint = ", which is also how the kernel ends a process when memory runs out" if name == "SIGKILL" else ""
        return f"was killed by {name} (signal {-code}){hint}"

    def kill(self) -> None:
        """A worker holds nothing that needs saving, so there is no gentler way."""
        self._process.kill()
        self.wire.channel.close()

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
