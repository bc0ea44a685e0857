import gc
import os
import random
import signal
from collections import defaultdict

import pytest
import torch
from hypothesis import settings

from abreast._torch import devices
from benchmarks.loopback_ray import loopback_ray
from tests import launchers, simulator, support

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # trl's trainers would report their use.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Or the compiler would leave processes behind.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true", help="run only the tests for simulated devices")
    parser.addoption("--replicas-on", choices=launchers.NAMES, default="shared", help="shared memory, gloo or Ray")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
    # In pyproject.toml, this filter would import abreast before the simulator is installed.
    config.addinivalue_line("filterwarnings", "error::abreast.NotSplitWarning")
    if config.option.simulated and devices.GPU != "sim":
        raise pytest.UsageError("abreast was imported before the simulator. Use: python -m tests.simulator -m pytest")
    config.option.simulated = devices.GPU == "sim"  # Also under `python -m tests.simulator -m pytest`.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make most of a million objects, which every full collection would take half a second to walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The simulated devices would be every test's accelerator, so they get a run of their own."""

    def belongs(item):
        if (only := item.get_closest_marker("only_on")) and config.option.replicas_on not in only.args:
            return False
        if not config.option.simulated:
            return not item.get_closest_marker("simulated")
        if "gpus" in item.fixturenames and item.path.parent.name in ("gpus", "simulator"):
            return not item.get_closest_marker("not_simulated")
        takes_devices = "devices" in item.fixturenames and item.path.parent.name == "data_parallel"
        return item.get_closest_marker("simulated") or (takes_devices and not item.get_closest_marker("not_simulated"))

    items[:] = filter(belongs, items)
    for item in left_to_test_all(items, config.option.simulated):
        item.add_marker("slow")


def left_to_test_all(items, is_simulated):
    """The cases with two replicas that also run with three, and those that a `sampled` test does not draw."""
    tables = defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow") or (item.get_closest_marker("gpu") and not is_simulated):
            continue
        if "replicas" in item.fixturenames and item.callspec.params["replicas"] == 2:
            yield item
        elif mark := item.get_closest_marker("sampled"):
            tables[item.path, item.originalname, *mark.args].append(item)
    for (_, name, count), cases in tables.items():
        yield from random.Random(name).sample(cases, max(0, len(cases) - count))


def pytest_generate_tests(metafunc):
    """A test that takes `gpus` gets lists of indices: one GPU twice, two in reverse, and all that there are.

    If it is marked `mainly_on_all_gpus`, the first two are slow tests.
    """
    is_given = any("gpus" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "gpus" in metafunc.fixturenames and not is_given:
        everything = list(range(max(3, devices.gpus.device_count())))
        marks = [pytest.mark.slow] if metafunc.definition.get_closest_marker("mainly_on_all_gpus") else []
        lesser = [launchers.on_gpus(it, *marks) for it in ([0, 0], [1, 0])]
        metafunc.parametrize("gpus", [*lesser, launchers.on_gpus(everything)])


@pytest.fixture(autouse=True)
def no_violations(request):
    """A test on the simulator starts with idle devices, and must leave no race behind in any process."""
    for index in range(devices.gpus.device_count()) if request.config.option.simulated else ():
        devices.gpus.synchronize(index)
    yield
    if request.config.option.simulated:
        assert simulator.take_violations() == []


@pytest.fixture(autouse=True)
def seeded_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(autouse=True)
def same_environment():
    """Libraries leave variables behind, for which later tests would each need a new fork server."""
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())


@pytest.fixture(scope="session")
def replicas_on(request):
    return request.config.option.replicas_on


@pytest.fixture(scope="session")
def cluster(replicas_on):
    if replicas_on != "ray":
        yield None
        return
    with loopback_ray(cpus_per_node=8) as cluster:
        import ray

        os.environ["RAY_ADDRESS"] = cluster.address  # For scripts.
        ray.init(log_to_driver=False)
        yield cluster


@pytest.fixture(scope="session")
def spare_pools(cluster):
    pools = support.SparePools()
    yield pools
    pools.close()


@pytest.fixture(autouse=True)
def workers(request, replicas_on, spare_pools, monkeypatch):
    """Lends the test workers that have imported torch already, and checks that it leaves no others behind."""
    monkeypatch.setattr("abreast._api.launcher_for", launchers.launcher_for(replicas_on))
    if not request.node.get_closest_marker("own_workers"):
        monkeypatch.setattr("abreast._controller.replicas.Team", spare_pools.lend)
        monkeypatch.setattr("abreast._workers.fork_client.ForkServerLease.for_environment", spare_pools.lease)
    yield
    spare_pools.take_back()
    if replicas_on != "ray" and spare_pools.strays():
        gc.collect()
        support.wait_until(lambda: not spare_pools.strays(), seconds=5)


@pytest.fixture(params=[2, 3])
def replicas(request):
    return request.param
