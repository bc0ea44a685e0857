"""A local worker is a process that ends with the caller, however the caller ends."""

import json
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

import psutil

from .channel import Channel
from .launcher import Process, Worker

_PACKAGE_PARENT, _BOOT = Path(__file__).parents[2], Path(__file__).with_name("boot.py")
KERNEL_SECONDS = 30.0
"""How long the kernel may take to start a process, or to be rid of a killed one."""


def local_worker(rank: int, start: Callable[[socket.socket], Process]) -> Worker:
    """Start a worker on this machine. It is never forked from the caller, which can hang once OpenMP has run."""
    ours, theirs = socket.socketpair()
    try:
        with theirs:
            return Worker(rank, Channel(ours), start(theirs))
    except BaseException:
        ours.close()  # Which ends a worker that starts after all.
        raise


class ChildProcess:
    """A `Process` started by exec, in a process group of its own, which the terminal's Ctrl-C does not reach."""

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


def command_for(role: str, arguments: list[object], parent: int, path: list[str]) -> list[str]:
    """Return the command that starts a "fork server" or a "worker"."""
    briefing = json.dumps([role, arguments, parent, path])
    return [sys.executable, "-P", "-u", *["-O"] * sys.flags.optimize, str(_BOOT), briefing]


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
