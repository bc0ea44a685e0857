"""A local worker is a process that ends with the caller, however the caller ends."""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import psutil
import torch

from .boot import command_for
from .channel import Channel

_PACKAGE_PARENT = Path(__file__).parents[2]
KERNEL_SECONDS = 30.0
"""How long the kernel may take to start a process, or to be rid of a killed one."""


class Process(Protocol):
    """This is a process that was started by exec or forked from a template. Its own children end with it."""

    @property
    def pid(self) -> int: ...

    def is_stopped(self) -> bool: ...

    def how_it_ended(self, seconds: float) -> str | None:
        """Describe its end, or return `None` if it still lives after so long."""

    def kill(self) -> None: ...

    def join(self) -> None: ...


class WorkerProcess:
    """This is the `RemoteWorker` on the caller's machine.

    It is never forked from the caller, since forking after OpenMP or autograd has run can hang.
    """

    node: str | None = None

    def __init__(self, rank: int, device: torch.device, start: Callable[[str, socket.socket], Process]) -> None:
        self.rank = rank
        self.is_up = False
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        try:
            with theirs:
                self._process = start(str(device), theirs)
        except BaseException:
            ours.close()  # Which ends a worker that starts after all.
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    def is_alive(self) -> bool:
        return self._process.how_it_ended(0) is None

    def is_stopped(self) -> bool:
        return self._process.is_stopped()

    def how_it_ended(self, seconds: float) -> str | None:
        return self._process.how_it_ended(seconds)

    def kill(self) -> None:
        """A worker holds nothing that needs saving, so there is no gentler way."""
        self._process.kill()
        self.channel.close()

    def join(self) -> None:
        self._process.join()


class ChildProcess:
    """This `Process` is started by exec, in a process group of its own, which the terminal's Ctrl-C does not reach."""

    def __init__(
        self,
        role: str,
        arguments: list[object],
        connection: socket.socket,
        environment: Mapping[str, str],
        on_exit: Callable[[], None] = lambda: None,
    ) -> None:
        """The number of the process's end of `connection` is added to its arguments."""
        started: queue.SimpleQueue[subprocess.Popen[bytes] | Exception] = queue.SimpleQueue()
        theirs = connection.dup()  # The thread's own, since an interrupt may have ours closed before it is used.
        command = command_for(role, [*arguments, theirs.fileno()], os.getpid(), import_path())
        self._keeper = threading.Thread(
            target=_keep, args=(command, environment, theirs, started, on_exit), name=f"abreast {role}", daemon=True
        )
        self._keeper.start()
        outcome = started.get(timeout=KERNEL_SECONDS)
        if isinstance(outcome, Exception):
            raise outcome
        self._process = outcome
        self.pid = outcome.pid

    def how_it_ended(self, seconds: float) -> str | None:
        if seconds and threading.current_thread() is not self._keeper:
            self._keeper.join(seconds)
        return None if (code := self._process.returncode) is None else describe_exit(code)

    def is_stopped(self) -> bool:
        return is_stopped(self.pid)

    def resume(self) -> None:
        """Continue it, if it has been stopped."""
        self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()

    def join(self) -> None:
        self.how_it_ended(KERNEL_SECONDS)


def start_by_exec(variables: dict[str, str], device: str, connection: socket.socket) -> ChildProcess:
    """Start a worker that imports torch by itself, with these environment variables on top of the caller's."""
    return ChildProcess("worker", [device], connection, os.environ | variables)


def import_path() -> list[str]:
    return [*map(str, sys.path), str(_PACKAGE_PARENT)]


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else "a signal"
    hint = ", which is also how the kernel ends a process when memory runs out" if name == "SIGKILL" else ""
    return f"was killed by {name} (signal {-code}){hint}"


def is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def kill_group(leader: int) -> None:
    """Kill a process and whatever it has started, such as a compiler's processes."""
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def _keep(
    command: list[str],
    environment: Mapping[str, str],
    connection: socket.socket,
    started: queue.SimpleQueue[subprocess.Popen[bytes] | Exception],
    on_exit: Callable[[], None],
) -> None:
    """Start a process and wait for its end.

    The kernel kills it when the thread that started it ends, so that must be a thread which outlives it.
    """
    try:
        with connection:
            process = subprocess.Popen(
                command, env=environment, pass_fds=[connection.fileno()], stdin=subprocess.DEVNULL, process_group=0
            )
    except Exception as error:
        started.put(error)
    else:
        started.put(process)
        process.wait()
        kill_group(process.pid)
        on_exit()
