"""Sending every `parallelize(model, count)` of a test to another link or place."""

import abreast
from abreast._caller import api
from abreast._workers.sites import LocalSite

NAMES = ("shared", "gloo", "ray")


def site_for(name, usual=api.site_for):
    def choose(devices, home):
        site = usual(devices, home)
        if name == "shared" or not isinstance(site, LocalSite) or len(site.devices) == 1:
            return site
        if name == "gloo":
            return LocalSite(site.devices, shares_memory=False)
        return usual(abreast.RayCluster(len(site.devices)), home)

    return choose
