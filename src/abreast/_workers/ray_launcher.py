"""On a cluster, workers are Ray actors. Each dials the caller, and then serves as a local worker does.

Ray is imported only here, and only once a `RayCluster` is used.
"""

import secrets
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

import torch

from .._errors import WorkerError, summarize
from .._torch.devices import GPU
from .._transport.distributed.process_groups import listen_at
from .._transport.distributed.transport import DistributedTransport
from .._transport.interface import Endpoint
from .channel import Channel
from .launcher import Launcher, Worker
from .server import serve

_PLACEMENT_SECONDS = 45.0
"""Long enough for Ray to notice a lost node, and for the resources of stopped actors to come free."""

_START_SECONDS = 600.0
_DIAL_SECONDS = 30.0
_TOKEN_BYTES = 32
_AN_ADDRESS = "the head's host:port. The script must run on one of the nodes, not through Ray Client"
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


@dataclass(frozen=True)
class RayCluster:
    """Pass this as `devices` to run each replica in a Ray actor. The calling process then computes no rows.

    Args:
        replicas: How many.
        cpus_per_replica: What each reserves, and so its number of threads.
        gpus_per_replica: 0, 1, or the fraction of one GPU that each reserves.
        address: The cluster to connect to, unless this process is connected already. By default, the running one.
    """

    __module__ = "abreast"

    replicas: int
    _: KW_ONLY
    cpus_per_replica: float = 1
    gpus_per_replica: float = 0
    address: str | None = None

    def __post_init__(self) -> None:
        self._require("replicas", Integral, lambda it: it >= 1, "a count of at least 1")
        self._require("cpus_per_replica", Real, lambda it: 0 < it < float("inf"), "a positive number")
        self._require("gpus_per_replica", Real, lambda it: 0 <= it <= 1, "0, 1 or a fraction: a replica uses one GPU")
        if self.address is not None:
            self._require("address", str, lambda it: it != "local" and not it.startswith("ray://"), _AN_ADDRESS)

    def _require(self, name: str, kind: type, is_right: Callable[[Any], bool], advice: str) -> None:
        value = getattr(self, name)
        if (is_wrong_type := isinstance(value, bool) or not isinstance(value, kind)) or not is_right(value):
            raise (TypeError if is_wrong_type else ValueError)(f"RayCluster got {name}={value!r}. Pass {advice}.")


@dataclass
class RayLauncher(Launcher):
    """The launcher for a Ray cluster. Ray places, starts and stops the actors, and carries no tensors."""

    cluster: RayCluster
    model_device: torch.device

    def __post_init__(self) -> None:
        self.devices = (torch.device(f"{GPU}:0" if self.cluster.gpus_per_replica else "cpu"),) * self.cluster.replicas
        self.caller_has_rows, self.transport = False, DistributedTransport

    def endpoint(self) -> Endpoint:
        host = str(_connected_ray(self.cluster.address).util.get_node_ip_address())
        replicas, gpus_each = self.cluster.replicas, self.cluster.gpus_per_replica
        return Endpoint(0, replicas, False, self.model_device, host, gpus_each > 0, gpus_each == 1 and replicas > 1)

    def threads(self, replicas: int) -> tuple[int, int]:
        return 1, max(1, int(self.cluster.cpus_per_replica))

    def start(self) -> list[Worker]:
        ray, host = _connected_ray(self.cluster.address), self.endpoint().host
        group = _reserve(ray, self.cluster)
        try:
            actors = [_start_actor(ray, self.cluster, group, rank) for rank in range(self.cluster.replicas)]
            places = _look_around(ray, actors)
            tokens = [secrets.token_bytes(_TOKEN_BYTES) for _ in actors]
            with listen_at(host) as door:
                address = door.getsockname()[:2]
                tasks = [
                    actor.run.remote(_dial, address, token, self.devices[rank])
                    for rank, (actor, token) in enumerate(zip(actors, tokens, strict=True))
                ]
                connections = _admit(ray, door, tokens, tasks, [node for node, _ in places])
        except BaseException:
            ray.util.remove_placement_group(group)  # Which stops its actors.
            raise
        # They are up, since from here a stopped one could not be told from a slow one.
        return [
            Worker(rank, _channel_on(connections[rank]), _ActorProcess(ray, group, actor, task, pid), node, is_up=True)
            for rank, (actor, task, (node, pid)) in enumerate(zip(actors, tasks, places, strict=True))
        ]


def _connected_ray(address: str | None) -> Any:
    try:
        import ray
    except ImportError as error:
        raise ImportError("RayCluster needs Ray. Install abreast with its extra: pip install '.[ray]'.") from error
    if not ray.is_initialized():
        try:
            ray.init(address or "auto")  # Without an address, it would start a cluster of its own.
        except ConnectionError as error:
            raise ConnectionError(
                f"No Ray cluster was found{f' at {address}' if address else ''}. Start one with `ray start --head`, "
                "pass RayCluster its address, or call ray.init() first."
            ) from error
    if ray.util.client.ray.is_connected():
        raise RuntimeError(f"This process is connected through Ray Client. Pass ray.init() {_AN_ADDRESS}.")
    return ray


def _reserve(ray: Any, cluster: RayCluster) -> Any:
    bundle = {"CPU": cluster.cpus_per_replica} | ({"GPU": cluster.gpus_per_replica} if cluster.gpus_per_replica else {})

    def shown(resources: dict[str, float]) -> str:
        return " and ".join(f"{resources.get(name, 0):g} {name}" for name in bundle)

    need = f"RayCluster needs {cluster.replicas} times {shown(bundle)}"
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(min(int(node.get(name, 0) / amount + 1e-9) for name, amount in bundle.items()) for node in nodes)
    if room < cluster.replicas:
        raise WorkerError(
            f"{need}, but the cluster's nodes have room for {room} ({shown(ray.cluster_resources())} in all). Ask for "
            "less, or add nodes. An autoscaler does so on ray.autoscaler.sdk.request_resources()."
        )
    group = ray.util.placement_group([bundle] * cluster.replicas, strategy="PACK")
    try:
        if not ray.wait([group.ready()], timeout=_PLACEMENT_SECONDS)[0]:
            raise WorkerError(
                f"{need}, but after {_PLACEMENT_SECONDS:g} seconds only {shown(ray.available_resources())} are free. "
                "Ask for less, or stop what holds the rest: abreast.release() frees another model's."
            )
    except BaseException:
        ray.util.remove_placement_group(group)
        raise
    return group


def _start_actor(ray: Any, cluster: RayCluster, group: Any, rank: int) -> Any:
    class Actor:
        """A local class, so that it travels by value to a node that may lack abreast."""

        def run(self, function: Callable[..., Any], *args: Any) -> Any:
            return function(*args)

    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, rank)
    options = {"num_cpus": cluster.cpus_per_replica, "num_gpus": cluster.gpus_per_replica}
    return ray.remote(scheduling_strategy=strategy, **options)(Actor).remote()


def _look_around(ray: Any, actors: Sequence[Any]) -> list[tuple[str, int]]:
    """Return each actor's node and pid. Raise if a node's packages will not do."""

    def look() -> tuple[str, int, dict[str, str]]:  # By value too.
        import importlib
        import os
        import socket

        import ray

        found = {}
        for package in ("torch", "abreast"):
            try:
                found[package] = str(importlib.import_module(package).__version__).partition("+")[0]
            except Exception as error:
                found[package] = f"none ({type(error).__name__}: {error})"
        return f"node {socket.gethostname()} at {ray.util.get_node_ip_address()}", os.getpid(), found

    try:
        sights = ray.get([actor.run.remote(look) for actor in actors], timeout=_START_SECONDS)
    except ray.exceptions.RayError as error:
        raise WorkerError(f"Ray could not start the replicas ({summarize(error)}). Try the call again.") from error
    ours = look()[2]
    for rank, (node, _, theirs) in enumerate(sights):
        for package in [package for package in ours if theirs[package] != ours[package]]:
            raise (ImportError if theirs[package].startswith("none") else RuntimeError)(
                f"This process has {package} {ours[package]}, but replica {rank} on {node} has {theirs[package]}. "
                "Install the same version on every node."
            )
    return [(node, pid) for node, pid, _ in sights]


def _admit(
    ray: Any, door: socket.socket, tokens: list[bytes], tasks: Sequence[Any], nodes: Sequence[str]
) -> dict[int, socket.socket]:
    """Return each actor's connection. Frames hold pickles, so each must show a token that went through Ray."""
    connections: dict[int, socket.socket] = {}
    door.settimeout(0.2)
    deadline = time.monotonic() + 2 * _DIAL_SECONDS
    while missing := [rank for rank in range(len(tokens)) if rank not in connections]:
        with suppress(TimeoutError, ConnectionError):
            connection = door.accept()[0]
            connection.settimeout(2.0)
            token = connection.recv(_TOKEN_BYTES, socket.MSG_WAITALL)
            connections |= {rank: connection for rank in missing if secrets.compare_digest(token, tokens[rank])}
            continue
        failed = [rank for rank in missing if ray.wait([tasks[rank]], timeout=0)[0]]
        if failed or time.monotonic() > deadline:
            rank = (failed or missing)[0]
            raise WorkerError(
                f"replica {rank} on {nodes[rank]} did not reach this process at {door.getsockname()[0]}: it "
                f"{_ending_of(ray, tasks[rank], 0) or 'timed out'}. The nodes must reach each other on any port."
            )
    return connections


def _dial(address: tuple[str, int], token: bytes, device: torch.device) -> None:
    """In an actor, connect to the caller, and serve it for the rest of the actor's life."""
    import ray

    torch.empty(1, device=device)  # Waking a GPU takes seconds, which are start-up only until we dial.
    connection = socket.create_connection(address, _DIAL_SECONDS)
    connection.sendall(token)
    serve(_channel_on(connection), device, ray.util.get_node_ip_address())


def _channel_on(connection: socket.socket) -> Channel:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)  # A cut link closes nothing by itself.
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Channel(connection)


def _ending_of(ray: Any, task: Any, seconds: float) -> str | None:
    if not ray.is_initialized():  # Any other call would start a new Ray.
        return "was stopped by ray.shutdown()"
    try:
        if not ray.wait([task], timeout=seconds)[0]:
            return None
        ray.get(task)
    except Exception as error:
        return f"was lost ({type(error).__name__}: {str(error).strip().splitlines()[-1][:300].rstrip('.')})"
    return "lost its connection"


@dataclass
class _ActorProcess:
    """The `Process` of a Ray actor, with its placement group and the task in which it serves the caller."""

    ray: Any
    group: Any
    actor: Any
    task: Any
    pid: int

    def is_stopped(self) -> bool:
        return False  # For all that can be told from here.

    def how_it_ended(self, seconds: float) -> str | None:
        return _ending_of(self.ray, self.task, seconds)

    def kill(self) -> None:
        if self.ray.is_initialized():
            with suppress(Exception):  # It belonged to an earlier connection.
                self.ray.kill(self.actor)

    def join(self) -> None:
        if self.ray.is_initialized():
            with suppress(Exception):
                self.ray.util.remove_placement_group(self.group)
