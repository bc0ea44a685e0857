"""A real Ray with a head and two worker nodes that talks to nothing but this machine. The tests use it too."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}
NODE = {"object_store_memory": 80 << 20, "include_log_monitor": False}


def quiet_environment(home: str) -> dict[str, str]:
    """Unless a file in `HOME` names a provider, Ray's head asks the cloud providers' metadata addresses for one."""
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return _QUIET | {"HOME": home, "RAY_TMPDIR": home}


@contextmanager
def loopback_ray(cpus_per_node: int) -> Iterator[Any]:
    """Yields the `ray.cluster_utils.Cluster`, to which this process is not yet connected."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        mock.patch.dict(os.environ, quiet_environment(home) | _ON_LOOPBACK),
    ):
        import ray  # Only now, since it reads the environment.
        from ray.cluster_utils import Cluster

        if ray.util.get_node_ip_address() != "127.0.0.1":
            raise RuntimeError("Ray was imported before it could be confined to loopback.")
        cluster = Cluster(initialize_head=True, head_node_args=NODE | {"num_cpus": 0, "include_dashboard": False})
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=cpus_per_node, **NODE)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
