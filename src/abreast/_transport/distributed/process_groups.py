"""The ends of the distributed transport meet at a rendezvous, and form the process groups that they transfer in."""

import os
import socket
import threading
from contextlib import suppress
from typing import NamedTuple

import torch

from ..._errors import summarize
from ..._torch.devices import made_current
from ..interface import LOOPBACK, Endpoint
from .backends import RENDEZVOUS_TIME, GlooGroup, Group, NcclGroup, Store, dist, environment

_PROBE_SECONDS = 60.0


class Rendezvous(NamedTuple):
    """A rendezvous tells the workers where the caller's store is, and whether to try NCCL."""

    host: str
    port: int
    tries_nccl: bool


def listen_at(host: str) -> socket.socket:
    """Return a socket that listens on any free port."""
    return socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0], backlog=socket.SOMAXCONN)


class ProcessGroups:
    """These are one end's groups. Only `abort` is for other threads.

    If the caller runs no replica, parameters and gradients pass between it and replica 0 alone, so that its traffic
    does not grow with the replicas.
    """

    everyone: Group
    replicas: Group
    """A caller that runs no replica lacks it. In one that does, it is `everyone`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.complaint: str | None = None
        """How NCCL has failed its test here."""
        self.nccl: NcclGroup | None = None
        """The group of the replicas, if it is NCCL's."""
        self._endpoint = endpoint
        self._open: list[Group] = []
        self._probed: list[NcclGroup] = []
        """NCCL's group, while it is being tested."""
        self._store: Store | None = None

    def host_rendezvous(self) -> Rendezvous:
        """In the caller, start the store. Given no socket, it would listen on every interface."""
        listener = listen_at(host := self._endpoint.host)
        port = listener.getsockname()[1]
        # libuv would keep two descriptors for good.
        options = {"wait_for_workers": False, "master_listen_fd": listener.detach(), "use_libuv": False}
        self._store = dist.TCPStore(host, port, None, True, RENDEZVOUS_TIME, **options)
        return Rendezvous(host, port, self._endpoint.tries_nccl)

    def connect(self, rendezvous: Rendezvous) -> None:
        number, workers, caller_is_replica, _, host, *_ = self._endpoint
        self._store = store = self._store or dist.TCPStore(*rendezvous[:2], None, False, RENDEZVOUS_TIME)
        interface = None if host == LOOPBACK else os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]

        def gloo(name: str, first: int) -> Group:
            group = GlooGroup(dist.PrefixStore(name, store), number - first, workers + 1 - first, host, interface)
            self._open.append(group)
            return group

        self.everyone = gloo("everyone", 0)
        if not (caller_is_replica or number):
            return
        self.replicas = self.everyone if caller_is_replica else gloo("replicas", 1)
        if rendezvous.tries_nccl and (nccl := self._probe(store)):
            self._open.insert(0, nccl)
            self.nccl = self.replicas = nccl
            if caller_is_replica:
                self.everyone = nccl

    def _probe(self, store: Store) -> NcclGroup | None:
        """Return NCCL's group if it passes every kind of transfer in every replica. Its usual fault is to hang."""
        gloo, opened, outcome = self.replicas, self._probed, list[str | None]()
        device = self._endpoint.device

        def test() -> None:
            try:
                with made_current(device, torch.Stream(device)):  # A transfer that hangs must not block the user's.
                    opened.append(NcclGroup(dist.PrefixStore("nccl", store), gloo.rank, gloo.size))
                    opened[0].connect(device)
                    outcome.append(_wrong_transfer(opened[0], device))
            except Exception as error:
                outcome.append(summarize(error))

        # Local workers must not listen where another machine can reach them.
        with environment({"NCCL_SOCKET_IFNAME": "lo"} if self._endpoint.host == LOOPBACK else {}):
            (tester := threading.Thread(target=test, name="abreast probe", daemon=True)).start()
            tester.join(_PROBE_SECONDS)
        self.complaint = outcome[0] if outcome else f"it took more than {_PROBE_SECONDS:g} seconds"
        failures = torch.tensor([self.complaint is not None], dtype=torch.int64, device="cpu")
        gloo.reduce(failures, gloo.size)
        gloo.broadcast(failures)
        if not failures.item():
            return opened.pop()
        while opened:
            threading.Thread(target=opened.pop().abort, name="abreast abort", daemon=True).start()
        return None

    def abort(self) -> None:
        groups, self._open, self._store = [*self._probed, *self._open], [], None
        for group in groups:
            with suppress(RuntimeError):
                group.abort()

    def close(self) -> None:
        """Let go of the groups, whose sockets close once no transfer holds them."""
        self.nccl, self._probed = None, []
        for name in ("everyone", "replicas"):
            vars(self).pop(name, None)


def _wrong_transfer(group: NcclGroup, device: torch.device) -> str | None:
    """Say which kind of transfer garbles its data, as they do on machines whose peer-to-peer access is broken.

    NCCL opens the connections for each kind when it is first used, which this also gets done.
    """
    size, others = group.size, range(1, group.size)
    pattern = torch.arange(1 << 16, dtype=torch.float64, device=device)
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
    return next((f"its {kind} gave wrong numbers" for kind, is_right in checks.items() if not is_right), None)
