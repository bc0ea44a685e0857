"""The ends of the distributed transport meet at a rendezvous, and form the process groups that they transfer in."""

import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ..._errors import summarize
from ..._torch.devices import made_current
from ..interface import LOOPBACK, Endpoint
from .backends import RENDEZVOUS_TIME, GlooGroup, Group, NcclGroup, Store, dist, environment

_PROBE_SECONDS = 60.0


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
    """These are one end's groups. Only `abort` is for other threads.

    If the caller has no rows, parameters and gradients pass between it and the first worker alone, so that its traffic
    does not grow with the replicas.
    """

    everyone: Group
    """It is always gloo's."""
    replicas: Group
    """Those that have rows. It is NCCL's if that works, and a caller without rows lacks it."""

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
                        wrong = _garbled_transfers(group, torch.arange(1 << 16, dtype=torch.float64, device=device))
                        outcome.append(f"its {wrong[0]} gave wrong numbers" if wrong else None)
            except Exception as error:
                outcome.append(summarize(error))

        # Local workers must not listen where another machine can reach them.
        with environment({"NCCL_SOCKET_IFNAME": "lo"} if self._endpoint.host == LOOPBACK else {}):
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

    aborters, give_up = [], time.monotonic() + seconds
    for group in groups:
        try:
            (aborter := threading.Thread(target=abort, args=(group,), name="abreast abort", daemon=True)).start()
            aborters.append(aborter)
        except RuntimeError:  # The interpreter is exiting.
            abort(group)
    for aborter in aborters:
        aborter.join(max(give_up - time.monotonic(), 0))


def _garbled_transfers(group: NcclGroup, pattern: Tensor) -> list[str]:
    """Return the kinds of transfer that garble their data, as they do on machines whose peer-to-peer access is broken.

    NCCL opens the connections for each kind when it is first used, which this also gets done.
    """
    size, others = group.size, range(1, group.size)
    down, up, total = pattern * (not group.rank), pattern.clone(), pattern.clone()
    table, echoes = pattern.new_zeros(2, size, len(pattern))
    group.broadcast(down)
    group.reduce(up, size)
    group.all_reduce(total, size)
    group.all_gather(table, pattern)
    if group.rank:
        group.receive([(echoes[0], 0)])
        group.send([(echoes[0], 0)])
    else:
        group.send([(pattern, rank) for rank in others])
        group.receive([(echoes[rank], rank) for rank in others])
    checks = {
        "broadcast": down.equal(pattern),
        "reduce": bool(group.rank) or up.equal(pattern * size),
        "all-reduce": total.equal(pattern * size),
        "all-gather": table.equal(pattern.expand_as(table)),
        **{f"send to replica {rank}": bool(group.rank) or echoes[rank].equal(pattern) for rank in others},
    }
    return [kind for kind, is_right in checks.items() if not is_right]
