"""Sending every `parallelize(model, count)` of a test to another link or place."""

import abreast
from abreast import _api
from abreast._workers.local_launcher import LocalLauncher

NAMES = ("shared", "gloo", "ray")


def launcher_for(name, usual=_api.launcher_for):
    def choose(devices, home):
        site = usual(devices, home)
        if name == "shared" or not isinstance(site, LocalLauncher) or len(site.devices) == 1:
            return site
        if name == "gloo":
            return LocalLauncher(site.devices, shares_memory=False)
        return usual(abreast.RayCluster(len(site.devices)), home)

    return choose
