"""Three nodes, each in a network namespace of its own, joined by a bridge with no route out."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.loopback_ray import quiet_environment

pytestmark = pytest.mark.only_on("ray")

# The outermost namespaces are the head's. All processes, links and mounts end with them.
SEALED = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
NODES = """
mount -t tmpfs none /run
ip link set lo up; ip link add bridge type bridge; ip address add 10.9.0.1/24 dev bridge; ip link set bridge up
small="--object-store-memory=80000000 --disable-usage-stats --include-log-monitor=false"
ray start --head --node-ip-address=10.9.0.1 --port=6379 --num-cpus=0 --include-dashboard=false $small >&2
for n in 2 3; do
    ip netns add node$n
    ip link add to$n type veth peer name eth0 netns node$n; ip link set to$n master bridge up
    ip -n node$n address add 10.9.0.$n/24 dev eth0; ip -n node$n link set eth0 up; ip -n node$n link set lo up
    ip netns exec node$n ray start --address=10.9.0.1:6379 --node-ip-address=10.9.0.$n --num-cpus=1 $small >&2
done
exec python script.py
"""
SCRIPT = """
import copy, subprocess, warnings
import ray, torch, abreast
warnings.simplefilter("error", abreast.NotSplitWarning)
torch.set_default_dtype(torch.float64)

def cut(_):
    if ray.util.get_node_ip_address() == "10.9.0.3":
        subprocess.run("ip link set eth0 down".split(), check=True)

def cutting(hidden):
    (hidden := hidden.clone()).register_hook(cut)
    return hidden

class Net(torch.nn.Sequential):
    def forward(self, x, cuts=False):
        hidden = self[0](x)
        return self[1](abreast.rowwise(cutting)(hidden) if cuts else hidden)

def step():
    x = torch.randn(12, 4).cumsum(0)
    for net in (plain, model):
        net.zero_grad()
        net(x).sin().sum().backward()
    assert all(torch.allclose(a.grad, b.grad, 1e-9, 1e-11) for a, b in zip(model.parameters(), plain.parameters()))
    print(abreast.status(model).last_shares)

ray.init("10.9.0.1:6379", _node_ip_address="10.9.0.1", log_to_driver=False)
plain = Net(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
model = abreast.parallelize(copy.deepcopy(plain), abreast.RayCluster(2), timeout=4)
step()
model.zero_grad()
try:
    model(torch.randn(12, 4), cuts=True).sum().backward()
except abreast.WorkerError as error:
    print("at 10.9.0.3" in str(error), model[0].weight.grad)
subprocess.run("ip -n node3 link set eth0 up".split(), check=True)
step()
"""


@pytest.mark.slow
def test_a_link_that_is_cut_in_the_middle_of_a_step(tmp_path):
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.run([*SEALED, "true"]).returncode:
        pytest.skip("This machine allows no network namespaces.")
    (tmp_path / "script.py").write_text(SCRIPT)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        loopback_only = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME", "RAY_ADDRESS")
        environment = {name: value for name, value in os.environ.items() if name not in loopback_only}
        environment |= quiet_environment(home) | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        result = subprocess.run(
            [*SEALED, "sh", "-ec", NODES], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=170
        )
    assert result.stdout.splitlines() == ["(6, 6)", "True None", "(6, 6)"], result.stderr
