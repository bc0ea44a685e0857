"""The ends of the distributed transport meet at a rendezvous, and form the process groups that they transfer in."""

import atexit
import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch

from ..._errors import summarize
from ..._torch.devices import made_current
from ..interface import LOOPBACK, Endpoint
from .backends import RENDEZVOUS_TIME, GlooGroup, Group, NcclGroup, Store, dist, environment
from .probe import garbled_transfer

_PROBE_SECONDS = 60.0
_EXIT_SECONDS = 30.0

_aborters: list[threading.Thread] = []


class Rendezvous(NamedTuple):
    """A rendezvous tells the workers where the caller's store is, and how to try NCCL."""

    host: str
    port: int
    nccl_seconds: float
    """How long NCCL may take to pass its test, or 0 if it is not to be tried."""


def listen_at(host: str) -> socket.socket:
    """Return a socket that listens on any free port."""
    return socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0], backlog=socket.SOMAXCONN)


class ProcessGroups:
    """One end's groups. Only `abort` is for other threads.

    If the caller has no rows, parameters and gradients pass between it and the first worker alone, so that its traffic
    does not grow with the replicas.
    """

    everyone: Group
    """The group of all ends, which is always gloo's."""
    replicas: Group
    """The group of the ends that have rows. It is NCCL's if that works, and a caller without rows lacks it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.complaint: str | None = None
        """How NCCL has failed its test here."""
        self.nccl: NcclGroup | None = None
        self._endpoint = endpoint
        self._open: list[Group] = []
        self._store: Store | None = None

    def host_rendezvous(self) -> Rendezvous:
        """In the caller, start the store. Given no socket, it would listen on every interface."""
        listener = listen_at(host := self._endpoint.host)
        port = listener.getsockname()[1]
        # libuv would keep two descriptors for good.
        options = {"wait_for_workers": False, "master_listen_fd": listener.detach(), "use_libuv": False}
        self._store = dist.TCPStore(host, port, None, True, RENDEZVOUS_TIME, **options)
        return Rendezvous(host, port, _PROBE_SECONDS if self._endpoint.tries_nccl else 0)

    def connect(self, rendezvous: Rendezvous) -> None:
        number, workers, caller_has_rows, _, host, *_ = self._endpoint
        self._store = store = self._store or dist.TCPStore(*rendezvous[:2], None, False, RENDEZVOUS_TIME)
        interface = None if host == LOOPBACK else os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]

        def gloo(name: str, first: int) -> Group:
            group = GlooGroup(dist.PrefixStore(name, store), number - first, workers + 1 - first, host, interface)
            self._open.append(group)
            return group

        self.everyone = gloo("everyone", 0)
        if not (caller_has_rows or number):
            return
        self.replicas = self.everyone if caller_has_rows else gloo("replicas", 1)
        if rendezvous.nccl_seconds and (nccl := self._probe(store, rendezvous.nccl_seconds)):
            self.replicas = self.nccl = nccl

    def _probe(self, store: Store, seconds: float) -> NcclGroup | None:
        """Open NCCL's group, and return it if it works in every replica. Its usual fault is to hang."""
        gloo, device, outcome = self.replicas, self._endpoint.device, list[str | None]()
        opened, is_over = list[NcclGroup](), threading.Event()

        def test() -> None:
            try:
                with made_current(device, torch.Stream(device)):  # A transfer that hangs must not block the user's.
                    opened.append(group := NcclGroup(dist.PrefixStore("nccl", store), gloo.rank, gloo.size))
                    self._open.append(group)
                    if not is_over.is_set():
                        group.connect(device)
                        wrong = garbled_transfer(group, device)
                        outcome.append(wrong and f"its {wrong} gave wrong numbers")
            except Exception as error:
                outcome.append(summarize(error))

        # Without peer-to-peer access, NCCL's newer kind of host memory fails with CUDA's error 217.
        variables = {"NCCL_CUMEM_HOST_ENABLE": os.environ.get("NCCL_CUMEM_HOST_ENABLE", "0")}
        if self._endpoint.host == LOOPBACK:  # Local workers must not listen where another machine can reach them.
            variables["NCCL_SOCKET_IFNAME"] = "lo"
        with environment(variables):
            (tester := threading.Thread(target=test, name="abreast probe", daemon=True)).start()
            tester.join(seconds)
            is_over.set()
        self.complaint = outcome[0] if outcome else f"it took more than {seconds:g} seconds"
        failures = torch.tensor([self.complaint is not None], dtype=torch.int64, device="cpu")
        gloo.reduce(failures, gloo.size)
        gloo.broadcast(failures)
        if not failures.item():
            return opened[0]
        self._open = [it for it in self._open if it not in opened]
        _abort_at_once(opened)
        return None

    def abort(self, seconds: float = 0.0) -> None:
        """End every wait for a transfer, and wait so long for that to be done."""
        groups, self._open, self._store = self._open, [], None
        _abort_at_once(groups, seconds)

    def close(self) -> None:
        """Let go of the groups, whose sockets close once no transfer holds them."""
        self.nccl = None
        for name in ("everyone", "replicas"):
            vars(self).pop(name, None)


def _abort_at_once(groups: Sequence[Group], seconds: float = 0.0) -> None:
    """Abort each group in a thread of its own. NCCL's abort can hang, also until another group has been aborted."""

    def abort(group: Group) -> None:
        with suppress(RuntimeError):
            group.abort()

    _aborters[:] = filter(threading.Thread.is_alive, _aborters)
    _wait_for_aborts_at_exit()
    for group in groups:
        try:
            (aborter := threading.Thread(target=abort, args=(group,), name="abreast abort", daemon=True)).start()
            _aborters.append(aborter)
        except RuntimeError:  # The interpreter is exiting.
            abort(group)
    _wait_for_aborts(seconds if threading.main_thread().is_alive() else _EXIT_SECONDS)


def _wait_for_aborts(seconds: float) -> None:
    give_up = time.monotonic() + seconds
    for aborter in [*_aborters]:
        aborter.join(max(give_up - time.monotonic(), 0))


@cache
def _wait_for_aborts_at_exit() -> None:
    """A thread that comes back from C++ while the interpreter is being torn down ends the process with SIGABRT."""
    atexit.register(_wait_for_aborts, _EXIT_SECONDS)
