"""A fork server is a process that has imported torch and run nothing, from which the caller has workers forked.

They start in milliseconds, and share the memory of its imports. All models whose workers would be started alike share
one fork server, which ends with the last lease on it. The kernel ends it with the caller, and its workers with it.
"""

import itertools
import os
import pickle
import socket
import sys
import threading
import time
from array import array
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from .._system.lifetimes import finalize
from .._system.waiting import TICK
from .fork_server import ForkReport, ForkRequest
from .process import KERNEL_SECONDS, ChildProcess, import_path, is_stopped, kill_group

_IMPORT_SECONDS = 600.0
"""A fork server that has not forked a worker after so long is taken to hang."""

_servers: dict[Hashable, "ForkClient"] = {}


class ForkServerLease:
    """A lease keeps a fork server running until it is ended or dropped."""

    def __init__(self, server: "ForkClient") -> None:
        self.server = server
        server.count_leases(+1)
        self.end = finalize(self, partial(server.count_leases, -1))

    @classmethod
    def for_environment(cls, environment: Mapping[str, str]) -> "ForkServerLease":
        """Lease a fork server that is like a process started now with `environment`. Start one if there is none."""
        key = _inheritance(environment)
        if (server := _servers.get(key)) is not None:
            lease = cls(server)  # First, or the collector could end its last lease just after the check.
            if server.is_usable():
                return lease
            lease.end()
        _servers[key] = server = ForkClient(key, environment)
        return cls(server)


def _inheritance(environment: Mapping[str, str]) -> Hashable:
    """Return what a process takes over from the caller, and a fork server cannot take over later.

    Any variable may have been read by an import, except the one that pytest sets anew for each test.
    """
    import resource  # Windows lacks it.

    variables = frozenset(item for item in environment.items() if item[0] != "PYTEST_CURRENT_TEST")
    limits = tuple(resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_"))
    scheduling = frozenset(os.sched_getaffinity(0)), os.getpriority(os.PRIO_PROCESS, 0)
    return os.getpid(), os.geteuid(), os.getegid(), sys.executable, variables, limits, scheduling


class ForkClient:
    """The caller's handle on a fork server. Requests do not wait for it, so it imports while the caller works."""

    def __init__(self, key: Hashable, environment: Mapping[str, str]) -> None:
        self._key = key
        self._owner = os.getpid()
        self._leases = 0
        self._lock = threading.RLock()
        self._is_closed = False
        self._tickets = itertools.count()
        self._forks: dict[int, ForkedProcess] = {}
        """The processes that have been asked for and have not ended, by their tickets."""
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)  # Whole messages, from any thread.
        self._socket.setblocking(True)
        self.listener = threading.Thread(target=self._listen, name="abreast fork server's reports", daemon=True)
        try:
            with theirs:
                self.process = ChildProcess("fork server", [], theirs, environment, self._hang_up)
            self.listener.start()
        except BaseException:
            self._socket.close()  # Which ends a fork server that starts after all.
            raise

    def is_usable(self) -> bool:
        if self._is_closed or self.process.how_it_ended(0):
            return False
        return not any(fork.is_overdue() for fork in self._forks.copy().values())

    def fork(self, device: str, connection: socket.socket) -> "ForkedProcess":
        directory, streams = None, []
        with suppress(OSError):
            directory = os.getcwd()
        for number in (1, 2):
            with suppress(OSError):
                streams += [number] * os.get_inheritable(number)
        ticket = next(self._tickets)
        self._forks[ticket] = fork = ForkedProcess(self)
        try:
            request = ForkRequest(ticket, device, import_path(), directory, streams)
            self._send(request, [connection.fileno(), *streams])
        except BaseException:
            self._forks.pop(ticket, None)
            fork.kill()
            fork.join()
            raise
        if self._is_closed:
            self._end_forks()
        return fork

    def count_leases(self, change: int) -> None:
        if os.getpid() != self._owner:  # A forked child has copies of the leases, but the fork server is its parent's.
            return
        with self._lock:
            self._leases += change
            if self._leases:
                return
            self._is_closed = True
        if _servers.get(self._key) is self:
            _servers.pop(self._key, None)
        self.process.kill()
        self.process.join()
        self._hang_up()
        if threading.current_thread() is not self.listener:  # The collector may run a finalizer in any thread.
            self.listener.join(KERNEL_SECONDS)

    def _send(self, request: ForkRequest, descriptors: Sequence[int] = ()) -> None:
        """Send a request, unless the fork server has ended, which its forks are told of."""
        message, give_up = [pickle.dumps(request)], time.monotonic() + _IMPORT_SECONDS
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
        while not self._is_closed:
            self.process.resume()
            try:
                self._socket.sendmsg(message, rights, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                return
            except BlockingIOError:
                if time.monotonic() > give_up:
                    self.process.kill()
                time.sleep(TICK)
            except ConnectionError:
                self._is_closed = True

    def _listen(self) -> None:
        with suppress(OSError):
            while message := self._socket.recv(4096):
                report: ForkReport = pickle.loads(message)
                if fork := (self._forks.pop if report.ending else self._forks.get)(report.ticket, None):
                    fork.note(report.pid, report.ending)
        self._is_closed = True
        self._end_forks()
        self._socket.close()

    def _end_forks(self) -> None:
        ending = self.process.how_it_ended(0.5) or "lost its connection"
        self.process.kill()
        with suppress(KeyError):
            while True:
                _, fork = self._forks.popitem()
                fork.kill()  # The kernel has seen to the worker, but not to its children.
                fork.note(None, f"ended with the process that it is forked from, which {ending}")

    def _hang_up(self) -> None:
        """End the listener. A forked child of the caller may be holding the fork server's end of the socket open."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class ForkedProcess:
    """A `Process` forked by a fork server, which reports its pid and its end. It holds a lease until joined."""

    def __init__(self, server: ForkClient) -> None:
        self._server = server
        self._lease = ForkServerLease(server)
        self._due = time.monotonic() + _IMPORT_SECONDS
        self._pid: int | None = None
        self._ending: str | None = None
        self._is_killed = False
        self._has_started, self._has_ended = threading.Event(), threading.Event()

    @property
    def pid(self) -> int:
        """The worker's pid, or the fork server's for a worker that never came to be."""
        if self._pid is None and not self._is_killed:
            self._wait(self._has_started, self._due - time.monotonic())
        return self._pid or self._server.process.pid

    def is_stopped(self) -> bool:
        return self._pid is not None and is_stopped(self._pid)

    def is_overdue(self) -> bool:
        return self._pid is None and time.monotonic() > self._due

    def note(self, pid: int | None, ending: str | None) -> None:
        self._pid, self._ending = pid or self._pid, ending
        if self._is_killed:
            self.kill()
        self._has_started.set()
        if ending:
            self._has_ended.set()

    def how_it_ended(self, seconds: float) -> str | None:
        if seconds or self._pid is None:
            self._wait(self._has_ended, seconds)
        return self._ending

    def kill(self) -> None:
        self._is_killed = True
        if self._pid is not None and self._ending is None:
            kill_group(self._pid)

    def join(self) -> None:
        """One that is yet to be forked is not waited for. The fork server skips it, or it is killed when reported."""
        if self._pid is not None:
            self._wait(self._has_ended, KERNEL_SECONDS)
        self._lease.end()

    def _wait(self, event: threading.Event, seconds: float) -> None:
        """Wait for a report, and see to it that the fork server is not stopped meanwhile."""
        give_up, server = time.monotonic() + seconds, self._server
        if not server.listener.is_alive() or threading.current_thread() is server.listener:
            return
        while not event.is_set():
            server.process.resume()
            if (left := give_up - time.monotonic()) <= 0:
                return
            event.wait(min(left, TICK))
