"""The ends of the distributed transport meet at a rendezvous, and form the process groups that they transfer in."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ..._errors import summarize
from ..._torch.devices import made_current
from ..interface import LOOPBACK, Endpoint
from .backends import RENDEZVOUS_TIME, GlooGroup, Group, Store, dist, environment

_PROBE_SECONDS = 60.0

OpenGroup = Callable[[Store, int, int, torch.device], Group]


class Rendezvous(NamedTuple):
    """A rendezvous tells the workers where the caller's store is, and which back end to try."""

    host: str
    port: int
    fast_backend: OpenGroup | None


def listen_at(host: str) -> socket.socket:
    """Return a socket that listens on any free port."""
    return socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0], backlog=socket.SOMAXCONN)


class ProcessGroups:
    """These are one end's groups: that of everyone, and that of the replicas. Only `abort` is for other threads.

    If the caller runs no replica, parameters and gradients pass between it and replica 0 alone, so that its traffic
    does not grow with the replicas.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.complaint: str | None = None
        """How the fast back end has failed its test here."""
        self._endpoint = endpoint
        self._groups: dict[str, Group] = {}
        self._store: Store | None = None

    def host_rendezvous(self) -> Rendezvous:
        """In the caller, start the store. Given no socket, it would listen on every interface."""
        listener = listen_at(host := self._endpoint.host)
        port = listener.getsockname()[1]
        # libuv would keep two descriptors for good.
        options = {"wait_for_workers": False, "master_listen_fd": listener.detach(), "use_libuv": False}
        self._store = dist.TCPStore(host, port, None, True, RENDEZVOUS_TIME, **options)
        return Rendezvous(host, port, self._endpoint.fast_backend)

    def connect(self, rendezvous: Rendezvous) -> None:
        number, workers, caller_is_replica, _, host, _ = self._endpoint
        self._store = store = self._store or dist.TCPStore(*rendezvous[:2], None, False, RENDEZVOUS_TIME)
        interface = None if host == LOOPBACK else os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]

        def gloo(name: str, first: int) -> Group:
            return GlooGroup(dist.PrefixStore(name, store), number - first, workers + 1 - first, host, interface)

        groups = self._groups
        groups["everyone"] = gloo("everyone", 0)
        if caller_is_replica:
            groups["replicas"] = groups["everyone"]
        elif number:
            groups["replicas"] = gloo("replicas", 1)
        if "replicas" in groups and rendezvous.fast_backend and (fast := self._probe(rendezvous.fast_backend, store)):
            groups["unused"], groups["replicas"] = groups["replicas"], fast
            if caller_is_replica:
                groups["everyone"] = fast

    def _probe(self, open_group: OpenGroup, store: Store) -> Group | None:
        """Return the fast group if it passes every kind of transfer in every replica. Its usual fault is to hang."""
        gloo, opened, outcome = self._groups["replicas"], list[Group](), list[str | None]()
        device = self._endpoint.device

        def test() -> None:
            try:
                with made_current(device):
                    opened.append(open_group(dist.PrefixStore("fast", store), gloo.rank, gloo.size, device))
                    outcome.append(_wrong_transfer(opened[0], device))
            except Exception as error:
                outcome.append(summarize(error))

        # Local workers must not listen where another machine can reach them.
        with environment({"NCCL_SOCKET_IFNAME": "lo"} if self._endpoint.host == LOOPBACK else {}):
            (tester := threading.Thread(target=test, name="abreast probe", daemon=True)).start()
            tester.join(_PROBE_SECONDS)
        self.complaint = outcome[0] if outcome else f"it took more than {_PROBE_SECONDS:g} seconds"
        failures = torch.tensor([self.complaint is not None], dtype=torch.int64, device="cpu")
        gloo.reduce(failures)
        gloo.broadcast(failures)
        if not failures.item():
            return opened[0]
        for group in opened:
            threading.Thread(target=group.abort, name="abreast abort", daemon=True).start()
        return None

    def abort(self) -> None:
        groups, self._groups, self._store = self._groups, {}, None
        for group in set(groups.values()):
            with suppress(RuntimeError):
                group.abort()

    def send(self, tensor: Tensor, number: int) -> None:
        self._groups["everyone"].send(tensor, number)

    def receive(self, tensor: Tensor, number: int) -> None:
        self._groups["everyone"].receive(tensor, number)

    def broadcast(self, tensor: Tensor) -> None:
        """Copy the caller's tensor into every worker's."""
        everyone, replicas = self._groups["everyone"], self._groups.get("replicas")
        if replicas is None:
            return everyone.send(tensor, 1)
        if self._endpoint.number and not replicas.rank:
            everyone.receive(tensor, 0)
        return replicas.broadcast(tensor)

    def reduce(self, tensor: Tensor) -> None:
        """Leave the sum of all replicas' tensors in the caller's."""
        tensor = torch.view_as_real(tensor).flatten() if tensor.is_complex() else tensor
        everyone, replicas = self._groups["everyone"], self._groups.get("replicas")
        if replicas is None:
            return everyone.receive(tensor, 1)
        replicas.reduce(tensor)
        return everyone.send(tensor, 0) if self._endpoint.number and not replicas.rank else None


def _wrong_transfer(group: Group, device: torch.device) -> str | None:
    """Say which kind of transfer garbles its data, as they do on machines whose peer-to-peer access is broken."""
    pattern = torch.arange(1 << 18, dtype=torch.float64, device=device)
    down, up = pattern * (not group.rank), pattern.clone()
    group.broadcast(down)
    group.reduce(up)
    checks = {"broadcast": down.equal(pattern), "reduce": bool(group.rank) or up.equal(pattern * group.size)}
    if group.rank:
        group.receive(down.zero_(), 0)
        group.send(down, 0)
    for rank in () if group.rank else range(1, group.size):
        group.send(pattern, rank)
        group.receive(down.zero_(), rank)
        checks[f"send to replica {rank}"] = down.equal(pattern)
    return next((f"its {kind} gave wrong numbers" for kind, is_right in checks.items() if not is_right), None)
