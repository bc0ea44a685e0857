"""One process's end of the collective link.

Every process has a seat: the caller 0, the workers 1 and up. Transfers are queued, and each process must queue the
same ones in the same order as those whom they involve. If the caller runs no replica, parameters and gradients pass
between it and seat 1 alone, so its traffic does not grow with the replicas.
"""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._errors import summarize
from ..._system.waiting import WaitCheck
from ..._torch.devices import made_current
from .communication_thread import CommunicationThread
from .groups import MEETING_TIME, GlooGroup, Group, Store, dist, environment

LOOPBACK = "127.0.0.1"
_PROBE_SECONDS = 60.0
_CLOSING_SECONDS = 0.5

OpenGroup = Callable[[Store, int, int, torch.device], Group]
Bucket = tuple[torch.dtype, int]
"""With its number of elements."""


class Meeting(NamedTuple):
    """How the processes of a link find each other."""

    host: str
    port: int
    seats: int
    caller_is_replica: bool
    faster: OpenGroup | None
    """A back end that the replicas use among themselves, if it passes a test."""


def listen_at(host: str) -> socket.socket:
    """On any free port."""
    return socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0], backlog=socket.SOMAXCONN)


def host_meeting(host: str) -> tuple[Store, int]:
    """A store, and its port. Given no socket, it would listen on every interface."""
    listener = listen_at(host)
    port = listener.getsockname()[1]
    # libuv would keep two descriptors for good.
    options = {"wait_for_workers": False, "master_listen_fd": listener.detach(), "use_libuv": False}
    return dist.TCPStore(host, port, None, True, MEETING_TIME, **options), port


class Port:
    def __init__(self, seat: int, device: torch.device, host: str) -> None:
        self.seat = seat
        self.device = device
        self.host = host
        self.arenas: dict[int, Tensor] = {}
        """This process's copies of the parameters, as bytes."""
        self.complaint: str | None = None
        """How the faster back end has failed its test here."""
        self._groups: dict[str, Group] = {}
        self._store: Store | None = None
        self._thread = CommunicationThread(device, on_failure=self._abort)

    def wait(self, wait_check: WaitCheck = None) -> None:
        self._thread.wait(wait_check)

    def close(self) -> None:
        aborter = threading.Thread(target=self._abort, name="abreast abort", daemon=True)
        try:  # Aborting NCCL can hang, and the user may be waiting for an error.
            aborter.start()
            aborter.join(_CLOSING_SECONDS)
        except RuntimeError:  # The interpreter is exiting.
            self._abort()
        self._thread.stop(_CLOSING_SECONDS)
        self.arenas.clear()

    def _abort(self) -> None:
        groups, self._groups, self._store = self._groups, {}, None
        for group in set(groups.values()):
            with suppress(RuntimeError):
                group.abort()

    def connect(self, meeting: Meeting, store: Store | None = None) -> None:
        self._thread.submit(partial(self._connect, meeting, store))

    def _connect(self, meeting: Meeting, store: Store | None) -> None:
        self._store = store = store or dist.TCPStore(meeting.host, meeting.port, None, False, MEETING_TIME)
        interface = None if self.host == LOOPBACK else os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]

        def gloo(name: str, first_seat: int) -> Group:
            own = dist.PrefixStore(name, store)
            return GlooGroup(own, self.seat - first_seat, meeting.seats - first_seat, self.host, interface)

        groups = self._groups
        groups["everyone"] = gloo("everyone", 0)
        if meeting.caller_is_replica:
            groups["replicas"] = groups["everyone"]
        elif self.seat:
            groups["replicas"] = gloo("replicas", 1)
        if "replicas" in groups and meeting.faster and (faster := self._probe(meeting.faster, store)):
            groups["unused"], groups["replicas"] = groups["replicas"], faster
            if meeting.caller_is_replica:
                groups["everyone"] = faster

    def _probe(self, open_group: OpenGroup, store: Store) -> Group | None:
        """The faster group, if it has passed every kind of transfer in every replica. Its usual fault is to hang."""
        gloo, opened, outcome = self._groups["replicas"], list[Group](), list[str | None]()

        def test() -> None:
            try:
                with made_current(self.device):
                    opened.append(open_group(dist.PrefixStore("faster", store), gloo.rank, gloo.size, self.device))
                    outcome.append(_wrong_transfer(opened[0], self.device))
            except Exception as error:
                outcome.append(summarize(error))

        # Local workers must not listen where another machine can reach them.
        with environment({"NCCL_SOCKET_IFNAME": "lo"} if self.host == LOOPBACK else {}):
            (tester := threading.Thread(target=test, name="abreast probe", daemon=True)).start()
            tester.join(_PROBE_SECONDS)
        self.complaint = outcome[0] if outcome else f"it took more than {_PROBE_SECONDS:g} seconds"
        failures = torch.tensor([self.complaint is not None], dtype=torch.int64)
        gloo.reduce(failures)
        gloo.broadcast(failures)
        if not failures.item():
            return opened[0]
        for group in opened:
            threading.Thread(target=group.abort, name="abreast abort", daemon=True).start()
        return None

    def send(self, tensor: Tensor, seat: int) -> None:
        self._thread.submit(lambda: self._groups["everyone"].send(tensor, seat))

    def receive(self, tensor: Tensor, seat: int) -> None:
        self._thread.submit(lambda: self._groups["everyone"].receive(tensor, seat))

    def allot(self, arena: int, size: int) -> None:
        with torch.inference_mode(False):
            self.arenas[arena] = torch.empty(size, dtype=torch.uint8, device=self.device)

    def pass_down(self, stretches: Sequence[tuple[int, int, int]]) -> None:
        """Copy these stretches of arenas, each with its start and stop, from the caller to every worker."""
        for arena, start, stop in stretches:
            self._thread.submit(partial(self._pass_down, self.arenas[arena][start:stop]))

    def _pass_down(self, tensor: Tensor) -> None:
        everyone, replicas = self._groups["everyone"], self._groups.get("replicas")
        if replicas is None:
            return everyone.send(tensor, 1)
        if self.seat and not replicas.rank:
            everyone.receive(tensor, 0)
        return replicas.broadcast(tensor)

    def pass_up(self, tensor: Tensor) -> None:
        """Leave in the caller's tensor the sum of all replicas'."""
        self._thread.submit(partial(self._pass_up, tensor))

    def abstain(self, buckets: Sequence[Bucket]) -> None:
        """Take part in sums without adding anything."""
        for dtype, count in buckets:
            self._thread.submit(partial(self._pass_up_zeros, dtype, count))

    def _pass_up_zeros(self, dtype: torch.dtype, count: int) -> None:
        self._pass_up(torch.zeros(count, dtype=dtype, device=self.device))

    def _pass_up(self, tensor: Tensor) -> None:
        tensor = torch.view_as_real(tensor).flatten() if tensor.is_complex() else tensor
        everyone, replicas = self._groups["everyone"], self._groups.get("replicas")
        if replicas is None:
            return everyone.receive(tensor, 1)
        replicas.reduce(tensor)
        return everyone.send(tensor, 0) if self.seat and not replicas.rank else None


def _wrong_transfer(group: Group, device: torch.device) -> str | None:
    """Which kind of transfer garbles its data, as they do on machines whose peer-to-peer access is broken."""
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
