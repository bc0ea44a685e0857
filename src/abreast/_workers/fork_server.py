"""A fork server spends its life here. It forks workers, and tells the caller how each has ended.

It has only imported torch, so it has none of the threads of OpenMP, autograd or CUDA, which a forked process would wait
for in vain. It checks that, and if it has a thread after all, its forks start afresh by exec.
"""

import gc
import importlib
import os
import pickle
import select
import signal
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from .._errors import summarize
from .process import command_for, describe_exit, kill_group
from .server import serve_locally

_LONGEST_MESSAGE = 1 << 18


class ForkRequest(NamedTuple):
    """A request to a fork server for a worker. It comes with the worker's socket, and the caller's standard streams."""

    ticket: int
    device: str
    path: list[str]
    directory: str | None
    streams: list[int]


class ForkReport(NamedTuple):
    """A fork server sends this when it has forked a worker, and again when that has ended."""

    ticket: int
    pid: int | None
    ending: str | None


def work(device: str, connection: int) -> None:
    """Be a worker, in a process that has been importing with the collector off."""
    gc.freeze()  # A collection would write to every object, and so copy all the pages that are shared.
    gc.enable()
    serve_locally(device, connection)


class ForkServer:
    """The fork server's end of its socket to the caller."""

    def __init__(self, connection: int, end_with: Callable[[int], None]) -> None:
        """`end_with(pid)` has the calling process end when its parent does."""
        self._end_with = end_with
        while (free := os.open(os.devnull, os.O_RDWR)) <= 2:  # Or a worker's socket could land on a closed stream.
            os.set_inheritable(free, True)
        os.close(free)
        os.set_inheritable(connection, False)
        self._caller = socket.socket(fileno=connection)
        self._caller.setblocking(True)
        self._tickets: dict[int, int] = {}
        """The ticket of each living worker, by its pid."""
        self._is_clean = _is_safe_to_fork()
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # Only with a handler does it reach the pipe.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def run(self) -> None:
        events = select.poll()
        events.register(self._caller, select.POLLIN)
        events.register(self._woken, select.POLLIN)
        with suppress(ConnectionError):
            while True:
                ready = dict(events.poll())
                if self._woken in ready:
                    os.read(self._woken, 4096)
                    self._reap()
                if self._caller.fileno() in ready:
                    self._take_request()

    def _take_request(self) -> None:
        message, descriptors, _, _ = socket.recv_fds(self._caller, _LONGEST_MESSAGE, 3)
        if not message:
            raise ConnectionResetError
        request = pickle.loads(message)
        sys.path[:] = request.path
        self._caller.send(pickle.dumps(self._fork(request, descriptors)))
        for descriptor in descriptors:
            os.close(descriptor)

    def _fork(self, request: ForkRequest, descriptors: list[int]) -> ForkReport:
        hang_up, server = select.poll(), os.getpid()
        hang_up.register(descriptors[0], select.POLLHUP)
        if hang_up.poll(0):
            return ForkReport(request.ticket, None, "was no longer needed")
        try:
            pid = os.fork()
        except OSError as error:
            way_out = "Use fewer replicas, or raise the limit on processes (ulimit -u)"
            return ForkReport(request.ticket, None, f"could not be started ({summarize(error)}). {way_out}")
        if not pid:
            self._become_worker(request, descriptors, server)
        with suppress(OSError):  # The worker does it too, so that it is done before either goes on.
            os.setpgid(pid, pid)
        self._tickets[pid] = request.ticket
        return ForkReport(request.ticket, pid, None)

    def _become_worker(self, request: ForkRequest, descriptors: list[int], server: int) -> NoReturn:
        try:
            self._end_with(server)
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            connection, *streams = descriptors
            for theirs, number in zip(streams, request.streams, strict=True):
                os.dup2(theirs, number)
            for descriptor in (self._caller.detach(), self._woken, self._wake, *streams):
                os.close(descriptor)
            if request.directory is not None:
                with suppress(OSError):
                    os.chdir(request.directory)
            if not self._is_clean:
                command = command_for("worker", [request.device, connection], server, request.path)
                os.execv(command[0], command)
            importlib.invalidate_caches()
            np.random.seed()  # `random` does so by itself.
            torch.default_generator.seed()
            work(request.device, connection)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        """Report the workers that have ended."""
        for pid in list(self._tickets):
            with suppress(ChildProcessError):
                has_ended, status = os.waitpid(pid, os.WNOHANG)
                if has_ended:
                    kill_group(pid)
                    ending = describe_exit(os.waitstatus_to_exitcode(status))
                    self._caller.send(pickle.dumps(ForkReport(self._tickets.pop(pid), pid, ending)))


def _is_safe_to_fork() -> bool:
    """Tell whether this process has no threads but those that end before a fork, as OpenBLAS's do."""
    with suppress(OSError):
        if len(os.listdir("/proc/self/task")) > 1:
            with warnings.catch_warnings(action="ignore"):
                if not (trial := os.fork()):
                    os._exit(0)
            os.waitpid(trial, 0)
            time.sleep(0.02)  # A thread that has been joined is listed for a moment longer.
        return len(os.listdir("/proc/self/task")) == 1 and not torch.cuda.is_initialized()
    return False
