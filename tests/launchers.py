"""Every `parallelize(model, count)` of a test can be sent over another transport, or to Ray."""

import pytest

import abreast
from abreast import _api
from abreast._torch.devices import GPU, gpus
from abreast._transport.distributed.transport import DistributedTransport
from abreast._workers.local_launcher import LocalLauncher

NAMES = ("shared", "gloo", "ray")


def launcher_for(name, usual=_api.launcher_for):
    def choose(devices, model_device):
        launcher = usual(devices, model_device)
        if name == "shared" or not isinstance(launcher, LocalLauncher) or len(launcher.devices) == 1:
            return launcher
        if name == "gloo":
            return LocalLauncher(launcher.devices, DistributedTransport)
        return usual(abreast.RayCluster(len(launcher.devices)), model_device)

    return choose


def on_gpus(indices, *marks):
    """Return a list of GPU indices as a test's parameter, which is skipped on a machine that lacks one of them."""
    lacking = pytest.mark.skipif(gpus.device_count() <= max(indices), reason=f"needs {max(indices) + 1} GPU(s)")
    marks += () if GPU == "sim" else (pytest.mark.gpu, lacking)
    return pytest.param(indices, marks=marks, id="-".join(map(str, indices)))
